"""jaxformers, through its public runners with their defaults."""

import functools
import hashlib
import secrets
from pathlib import Path
from typing import Any

import numpy as np

import jaxformers as jf
from benchmarks.cache import converted
from benchmarks.engines import is_capped, model_type
from jaxformers.kernels.cpu import library

Rows = list[list[int]]

# The package loads its names lazily. Touching them here keeps imports out of the load time, as for peers.
_RUNNERS = jf.Encoder, jf.Embedder, jf.Generator, jf.Classifier, jf.Reranker
_INSTRUCTION_SET = library.select("avx2" if is_capped() else "")
# Greedy texts repeat themselves, so drafts would hide the speed of a step. measures/speculation.py times them.
_NO_DRAFTS: dict[str, Any] = {"prompt_lookup": False}
_PACKAGE = Path(jf.__file__).parent


def instructions() -> str:
    return _INSTRUCTION_SET or "XLA alone"


def prepare(folder: Path, dtype: str) -> Path:
    """Like the peers, a quantized model is converted beforehand."""
    if not dtype.startswith("int"):
        return folder
    recipe = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.glob("quantization/*.*"))))
    return converted(f"jaxformers-{recipe.hexdigest()[:16]}/{folder.name}-{dtype}", _quantize, folder, dtype)


def _quantize(folder: Path, dtype: str, path: Path) -> None:
    jf.save(
        jf.load(folder, dtype=dtype), path, tokenizer=None if model_type(folder) == "vit" else jf.load_tokenizer(folder)
    )


class Encoder:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Encoder(str(source), dtype=dtype)

    def encode(self, rows: Rows, pad_to: int | None = None) -> list[np.ndarray]:
        return [np.asarray(states) for states in self.runner.encode(rows, pooling=None)]


class Embedder:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Embedder(str(source), dtype=dtype)

    def embed(self, texts: list[str]) -> np.ndarray:
        return np.asarray(self.runner.embed(texts))


class Generator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Generator(str(source), dtype=dtype, **_NO_DRAFTS)

    def generate(self, prompts: Rows, new: int, beams: int = 1, **options: Any) -> Rows:
        options |= self._afresh() | {"max_new_tokens": new, "min_new_tokens": new, "num_beams": beams}
        return [np.asarray(result.token_ids).tolist() for result in self.runner.generate(prompts, **options)]

    def decode(self, prompts: Rows, new: int) -> Rows:
        """After the first call the prompt is cached, in a `Generator` where no other workload displaces it."""
        return [result.token_ids for result in self._apart.generate(prompts, max_new_tokens=new, min_new_tokens=new)]

    @functools.cached_property
    def _apart(self) -> Any:
        generator = jf.Generator(self.runner.model, **_NO_DRAFTS)
        generator.generate([1] * 16, max_new_tokens=1)  # Compiles the step for a cached prompt's last page.
        return generator

    def _afresh(self) -> dict[str, str]:
        """Each turn repeats its prompts, which a `Generator` would then not read again, as its peers do."""
        return {"cache_salt": secrets.token_hex()}

    def sample(self, prompts: Rows, new: int, top_p: float, top_k: int) -> Rows:
        return self.generate(prompts, new, do_sample=True, top_p=top_p, top_k=top_k, seed=0)

    def stream(self, prompts: Rows, new: int) -> str:
        return "".join(self.runner.stream(prompts[0], max_new_tokens=new, min_new_tokens=new, **self._afresh()))

    def score(self, rows: Rows) -> list[np.ndarray]:
        return [np.asarray(scores) for scores in self.runner.score(rows)]

    def logits(self, row: list[int]) -> np.ndarray:
        return np.asarray(self.runner.model(row).logits)


class Translator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Generator(str(source), dtype=dtype, **_NO_DRAFTS)

    def translate(self, sources: Rows, most: int, beams: int) -> Rows:
        results = self.runner.generate(sources, max_new_tokens=most, num_beams=beams, early_stopping=beams > 1)
        return [result.token_ids for result in results]


class Classifier:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Classifier(str(source), dtype=dtype)

    def classify(self, texts: list[str]) -> list[tuple[str, float]]:
        return [(result.label, float(result.score)) for result in self.runner.classify(texts)]


class Reranker:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Reranker(str(source), dtype=dtype)

    def rerank(self, query: str, documents: list[str]) -> dict[int, float]:
        return {int(result.index): float(result.score) for result in self.runner.rerank(query, documents)}


class Transcriber:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Transcriber(str(source), dtype=dtype)

    def transcribe(self, samples: np.ndarray, beams: int) -> str:
        return self.runner.transcribe(samples, language="en", num_beams=beams).text


class ImageClassifier:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.runner = jf.Classifier(str(source), dtype=dtype)

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        """The runner's own way, from where the peers begin."""
        return np.stack(list(self.runner._images.of_pixels(pixels)))
