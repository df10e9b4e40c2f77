"""Recordings with known words, and the share of those that a transcript gets wrong."""

import re
from pathlib import Path

import numpy as np

from jaxformers.media.audio import RATE, open_audio

Recording = tuple[np.ndarray, str]


def recordings(folder: Path) -> list[Recording]:
    """Those that its transcripts.tsv lists, each line with a file's name and its words."""
    lines = [line.split("\t") for line in (folder / "transcripts.tsv").read_text("utf-8").splitlines()]
    return [(np.concatenate(list(open_audio(folder / name).blocks())), text) for name, text in lines]


def joined(clips: list[Recording], seconds: float, seed: int = 0) -> Recording:
    """Shuffled again and again, with pauses of 0.3 to 2 seconds."""
    rng, parts, texts = np.random.default_rng(seed), [], []
    while sum(map(len, parts)) < seconds * RATE:
        for samples, text in (clips[index] for index in rng.permutation(len(clips))):
            parts += [samples, np.zeros(int(RATE * rng.uniform(0.3, 2)), np.float32)]
            texts.append(text)
    return np.concatenate(parts), " ".join(texts)


def words(text: str) -> list[str]:
    return re.sub(r"[^a-z' ]", " ", text.lower().replace("mr.", "mister")).split()


def word_error_rate(found: str, spoken: str) -> float:
    """Levenshtein's distance in words, for each that was spoken."""
    wanted = words(spoken)
    row = list(range(len(wanted) + 1))
    for word in words(found):
        above, row = row, [row[0] + 1]
        for place, other in enumerate(wanted):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1] / len(wanted)
