"""CTranslate2, with every thread on one batch at a time, and rows given without padding."""

import json
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks.cache import converted
from benchmarks.engines import THREADS, cpu_features, model_type
from benchmarks.engines.base import BatchedEncoder, MeanEmbedder, Rows

_SENTENCES_AT_ONCE = 64


def prepare(folder: Path, dtype: str) -> Path:
    return converted(f"ctranslate2-{ctranslate2.__version__}/{folder.name}-{dtype}", _convert, folder, dtype)


def instructions() -> str:
    return f"its choice of {' '.join(cpu_features())}"


def _convert(folder: Path, dtype: str, path: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"] if model_type(folder) == "whisper" else []
    TransformersConverter(str(folder), copy_files=files).convert(str(path), quantization=dtype)


class Encoder(BatchedEncoder):
    most_padding = 0.5  # Its products skip padding, so fewer, more ragged batches suit it.

    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = ctranslate2.Encoder(str(source), compute_type=dtype, intra_threads=THREADS)

    def forward(self, rows: Rows, pad_to: int | None) -> np.ndarray:
        return np.array(self.model.forward_batch(rows).last_hidden_state)


class Embedder(MeanEmbedder):
    encoder_class = Encoder


class Generator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = ctranslate2.Generator(str(source), compute_type=dtype, intra_threads=THREADS)
        self.vocabulary = json.loads((source / "vocabulary.json").read_text(encoding="utf-8"))

    def generate(self, prompts: Rows, new: int, beams: int = 1) -> Rows:
        results = self.model.generate_batch(
            self._pieces(prompts),
            max_length=new,
            min_length=new,
            beam_size=beams,
            # Otherwise the prompt is fed one token at a time.
            include_prompt_in_result=False,
        )
        return [result.sequences_ids[0] for result in results]

    def score(self, rows: Rows) -> list[np.ndarray]:
        results = self.model.score_batch(self._pieces(rows), max_batch_size=1)
        return [np.array(result.log_probs) for result in results]

    def _pieces(self, rows: Rows) -> list[list[str]]:
        return [[self.vocabulary[token] for token in row] for row in rows]


class Translator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.model = ctranslate2.Translator(str(source), compute_type=dtype, intra_threads=THREADS)
        self.vocabulary = json.loads((source / "shared_vocabulary.json").read_text(encoding="utf-8"))
        self.ids = {piece: id for id, piece in enumerate(self.vocabulary)}

    def translate(self, sources: Rows, most: int, beams: int) -> Rows:
        results = self.model.translate_batch(
            [[self.vocabulary[token] for token in row] for row in sources],
            max_batch_size=_SENTENCES_AT_ONCE,
            beam_size=beams,
            max_decoding_length=most,
            return_end_token=True,
        )
        return [[self.ids[piece] for piece in result.hypotheses[0]] for result in results]


class Transcriber:
    """faster-whisper."""

    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        from faster_whisper import WhisperModel

        self.model = WhisperModel(str(source), device="cpu", compute_type=dtype, cpu_threads=THREADS)

    def transcribe(self, samples: np.ndarray, beams: int) -> str:
        # On the previous text it is slower, and on recordings that repeat themselves far less accurate.
        segments, _ = self.model.transcribe(samples, "en", beam_size=beams, condition_on_previous_text=False)
        return "".join(segment.text for segment in segments)
