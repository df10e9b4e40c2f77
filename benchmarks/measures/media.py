"""Whisper and ViT against their peers: `python -m benchmarks.measures.media --speech FOLDER --images FOLDER`.

The first folder has recordings and a transcripts.tsv, and the second has photos. It needs the peers of `make bench`.
"""

import argparse
import multiprocessing
import sys
import tempfile
import wave
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

import jaxformers as jf
from benchmarks.cache import cached
from benchmarks.comparison.worker import Server, Worker
from benchmarks.corpus import checkpoint
from benchmarks.engines import OURS, PICTURES, REFERENCE
from benchmarks.word_errors import Recording, joined, recordings, word_error_rate
from jaxformers.media.audio import RATE
from jaxformers.models.made_up_inputs import made_up_media

WHISPER, VIT = "openai/whisper-base", "google/vit-base-patch16-224"
LONG, LONGEST = 300, 3600
BEAMS = (1, 5)
SPEECH_ENGINES = [(OURS, "int8"), ("ctranslate2", "int8")]
IMAGE_ENGINES = [(OURS, "int8"), ("openvino", "int8"), ("onnxruntime", "int8")]
IMAGE_ENGINES += [(engine, "float32") for engine in (OURS, "openvino", "onnxruntime", REFERENCE)]


@contextmanager
def loaded(engines: list[tuple[str, str]], task: str, model: str, peers: str) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(sys.executable if one == OURS else peers))) for one, _ in engines]
        for worker, (engine, dtype) in zip(workers, engines, strict=True):
            worker.ask("load", engine, task, checkpoint(model), dtype)
        yield workers


def in_turns(workers: list[Worker], rounds: int) -> np.ndarray:
    """Seconds for the last call, [workers, rounds]."""
    return np.transpose([[worker.ask("turn", "") for worker in workers] for _ in range(rounds)])


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def speech(clips: list[Recording], peers: str, rounds: int) -> None:
    print("| Audio | Beams | Seconds, ours and theirs | Ratio (range) | Word errors |", "|---" * 5 + "|", sep="\n")
    with loaded(SPEECH_ENGINES, "Transcriber", WHISPER, peers) as workers:
        for cases, turns in ((clips[::-1], 2 * rounds + 1), ([joined(clips, LONG)], rounds)):
            for beams in BEAMS:
                errors = []
                for worker in workers:
                    texts = [
                        worker.ask("first_call", "", "transcribe", {"samples": one, "beams": beams})[1]
                        for one, _ in cases
                    ]
                    errors.append(word_error_rate(" ".join(texts), " ".join(text for _, text in cases)))
                times = in_turns(workers, turns)
                cells = [
                    f"{len(cases[-1][0]) / RATE:.0f} s",
                    str(beams),
                    ", ".join(f"{one:.2f}" for one in np.median(times, 1)),
                ]
                cells += [spread(times[-1] / times[0]), ", ".join(f"{one:.1%}" for one in errors)]
                print(f"| {' | '.join(cells)} |", flush=True)


def images(files: list[Path], peers: str, rounds: int) -> None:
    cached(PICTURES, lambda path: np.save(path, made_up_media(jf.load(checkpoint(VIT)), 8)))
    pixels = jf.load_processor(checkpoint(VIT))(files)["pixel_values"]
    print("| Images | Engine | Type | ms | Our ratio (range) | Least cosine |", "|---" * 6 + "|", sep="\n")
    with loaded(IMAGE_ENGINES, "ImageClassifier", VIT, peers) as workers:
        for count in (1, 8):
            batch = {"pixels": pixels[np.arange(count) % len(pixels)]}
            found = np.array([worker.ask("first_call", "", "logits", batch)[1] for worker in workers])
            found /= np.linalg.norm(found, axis=-1, keepdims=True)
            times = in_turns(workers, 2 * rounds + 1)
            for (engine, dtype), own, logits in zip(IMAGE_ENGINES, times, found, strict=True):
                ratio = "" if engine == OURS else spread(own / times[IMAGE_ENGINES.index((OURS, dtype))])
                cosine = (logits * found[-1]).sum(-1).min()
                print(
                    f"| {count} | {engine} | {dtype} | {1000 * np.median(own):.0f} | {ratio} | {cosine:.4f} |",
                    flush=True,
                )


def peak_megabytes(model: str, file: Path) -> float:
    jf.Transcriber(model, dtype="int8").transcribe(file)
    return Server().peak_memory() / 1e6


def memory(clips: list[Recording]) -> None:
    """Each in a new process, after one that fills the caches on disk."""
    with tempfile.TemporaryDirectory() as scratch:
        for number, seconds in enumerate((LONG, LONG, LONGEST)):
            with wave.open(str(file := Path(scratch, "speech.wav")), "wb") as sound:
                sound.setparams((1, 2, RATE, 0, "NONE", ""))
                sound.writeframes((joined(clips, seconds)[0] * 32767).astype("<i2").tobytes())
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak = pool.apply(peak_megabytes, (WHISPER, file))
            if number:
                print(f"{seconds / 60:.0f} minutes: at most {peak:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.media", description=__doc__)
    parser.add_argument("--speech", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--memory", action="store_true", help="For --speech, measure memory in place of speed.")
    parser.add_argument("--peers", default=".venv-bench/bin/python", help="The Python that has the peers.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.speech and arguments.memory:
        memory(recordings(arguments.speech))
    elif arguments.speech:
        speech(recordings(arguments.speech), arguments.peers, arguments.rounds)
    if arguments.images:
        images(sorted(arguments.images.iterdir()), arguments.peers, arguments.rounds)


if __name__ == "__main__":
    main()
