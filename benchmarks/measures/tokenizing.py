"""Tokenizing speed beside its peers, and how time and memory grow with a file.

    python benchmarks/measures/tokenizing.py speed [CORPUS] [--ctrl FOLDER]
    python benchmarks/measures/tokenizing.py repeats [CORPUS] [--ctrl FOLDER]
    python benchmarks/measures/tokenizing.py scale [CORPUS] [--megabytes 1000]

`repeats` compares our own speed with and without the cache of words in text/repeats.py.

Each run is a new process, so every cache is cold; loading the tokenizer is not timed. Peers that are
not installed are skipped. Without a corpus, seeded text that does not repeat is made up.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import unittest.mock
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.hub.sources import open_source
from jaxformers.text import pieces
from jaxformers.text.backend import BYTE_ALPHABET
from jaxformers.text.loading import load_tokenizer

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# A contender is (library, form). Its encoder takes the corpus's path and text, and returns ids.
GPT2_CONTENDERS = [
    ("jaxformers", "file"),
    ("jaxformers", "text"),
    ("tiktoken", "text"),
    ("tiktoken", "threads"),
    ("gigatoken", "file"),
    ("gigatoken", "text"),
    ("transformers", "text"),
]
CTRL_CONTENDERS = [("jaxformers", "file"), ("jaxformers", "text"), ("transformers", "text")]
UNCACHED = "file, no word cache"
REPEATS_CONTENDERS = [("jaxformers", "file"), ("jaxformers", UNCACHED)]
Encoder = Callable[[Path, str], Any]


def jaxformers_encoder(model: str, form: str) -> Encoder:
    if form == UNCACHED:  # For the rest of this process, which measures nothing else.
        unittest.mock.patch.object(pieces, "word_rule", return_value=None).start()
    tokenizer = load_tokenizer(model)
    if form == "text":
        return lambda _, text: tokenizer.encode(text, add_special_tokens=False)
    return lambda path, _: tokenizer.encode_file(path)


def tiktoken_encoder(model: str, form: str) -> Encoder:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    vocab = open_source(model).json("vocab.json")
    special = {"<|endoftext|>": vocab.pop("<|endoftext|>")}
    ranks = {bytes(map(BYTE_ALPHABET.index, token)): id for token, id in vocab.items()}
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)
    if form == "text":
        return lambda _, text: encoding.encode(text, allowed_special="all")

    def on_all_cores(_: Path, text: str) -> list[list[int]]:
        return encoding.encode_batch(cut_between_words(text, 4 * CORES), num_threads=CORES, allowed_special="all")

    return on_all_cores


def gigatoken_encoder(model: str, form: str) -> Encoder:
    import gigatoken

    tokenizer = gigatoken.Tokenizer(str(open_source(model).path("tokenizer.json")))
    if form == "file":
        return lambda path, _: tokenizer.encode_files(gigatoken.TextFileSource([str(path)]))
    return lambda _, text: tokenizer.encode(text)


def transformers_encoder(model: str, form: str) -> Encoder:
    import transformers

    loader = transformers.AutoTokenizer if model == GPT2 else transformers.CTRLTokenizer
    tokenizer = loader.from_pretrained(model)
    return lambda _, text: tokenizer.encode(text, add_special_tokens=False, verbose=False)


ENCODERS = {
    "jaxformers": jaxformers_encoder,
    "tiktoken": tiktoken_encoder,
    "gigatoken": gigatoken_encoder,
    "transformers": transformers_encoder,
}


def cut_between_words(text: str, count: int) -> list[str]:
    cuts = [0]
    for part in range(1, count):
        at = text.find(" ", max(cuts[-1], len(text) * part // count) + 1)
        while at > 0 and text[at - 1].isspace():
            at = text.find(" ", at + 1)
        if at > 0:
            cuts.append(at)
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def measure(library: str, form: str, model: str, corpus: str) -> None:
    encode, text = ENCODERS[library](model, form), Path(corpus).read_bytes().decode()
    started, cpu_started = time.perf_counter(), time.process_time()
    ids = encode(Path(corpus), text)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    flat = np.concatenate([np.asarray(row) for row in ids]) if np.ndim(ids[0]) else np.asarray(ids)
    digest = hashlib.sha256(flat.astype(np.int64).tobytes()).hexdigest()
    print(json.dumps({"seconds": seconds, "cpu": cpu, "tokens": len(flat), "digest": digest}))


def compare(title: str, model: str, contenders: list[tuple[str, str]], corpus: Path, runs: int) -> bool:
    """Print one table. False if any peer's ids differ from ours."""
    present = [contender for contender in contenders if importlib.util.find_spec(contender[0])]
    results: dict[tuple[str, str], list[dict[str, Any]]] = {contender: [] for contender in present}
    for _ in range(runs):  # In turns, so that a busy moment falls on all alike.
        for contender in present:
            command = [sys.executable, __file__, "measure", *contender, model, str(corpus)]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            results[contender].append(json.loads(output.splitlines()[-1]))
    megabytes, expected = corpus.stat().st_size / 1e6, results[present[0]][0]["digest"]
    print(f"\n{title}, {megabytes:.1f} MB, median of {runs}\n")
    print("| Library | Input | MB/s | Slowest to fastest | Million tokens/s | CPU seconds | Same ids |")
    print("|---|---|---|---|---|---|---|")
    for (library, form), rows in results.items():
        seconds = sorted(row["seconds"] for row in rows)
        middle = statistics.median(seconds)
        same = "yes" if all(row["digest"] == expected for row in rows) else "NO"
        print(
            f"| {library} | {form} | {megabytes / middle:.1f} "
            f"| {megabytes / seconds[-1]:.1f} to {megabytes / seconds[0]:.1f} "
            f"| {rows[0]['tokens'] / middle / 1e6:.2f} | {statistics.median(row['cpu'] for row in rows):.2f} | {same} |"
        )
    if absent := {library for library, _ in contenders} - {library for library, _ in present}:
        print(f"\nNot installed: {', '.join(sorted(absent))}")
    return all(row["digest"] == expected for rows in results.values() for row in rows)


def scale(corpus: Path, megabytes: float, scratch: Path) -> None:
    """Run the command on copies of the corpus laid end to end."""
    print("\n| Input | MB | Seconds | Peak memory, MB |\n|---|---|---|---|")
    content = corpus.read_bytes()
    unbroken = content.replace(b"\r", b" ").replace(b"\n", b" ")
    program = "from jaxformers.cli.tokenize import tokenize; tokenize()"
    big, ids = scratch / "big.txt", scratch / "big.bin"
    for label, unit, size in [
        ("lines", content, megabytes / 10),
        ("lines", content, megabytes),
        ("no line break", unbroken, megabytes),
    ]:
        copies, rest = divmod(int(size * 1e6), len(unit))
        with big.open("wb") as stream:
            stream.writelines([unit] * copies)
            stream.write(unit[:rest].decode(errors="ignore").encode())
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-c", program, big, "--model", GPT2, "--output", ids])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The command failed.")
        peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        print(f"| {label} | {size:.0f} | {time.perf_counter() - started:.1f} | {peak:.0f} |", flush=True)
        ids.unlink()


def made_up_text(words: int = 500_000) -> str:
    """GPT-2's own words, drawn by Zipf's law. One in ten gets an ending, so new words keep coming."""
    vocab = open_source(GPT2).json("vocab.json")
    stems = [token[1:] for token in vocab if token[0] == "\u0120" and token[1:].isalpha() and token[1:].isascii()]
    endings = [token for token in vocab if token.isascii() and token.islower() and token.isalpha()][:500]
    rng = np.random.default_rng(0)
    odds = 1 / np.arange(3, len(stems) + 3)
    picks = zip(
        rng.choice(len(stems), words, p=odds / odds.sum()),
        rng.integers(10 * len(endings), size=words),
        rng.choice([" ", ", ", ". ", ".\n"], words, p=[0.86, 0.07, 0.04, 0.03]),
        strict=True,
    )
    return "".join(stems[stem] + (endings[end] if end < len(endings) else "") + gap for stem, end, gap in picks)


def main() -> None:
    if sys.argv[1:2] == ["measure"]:
        return measure(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "repeats", "scale"])
    parser.add_argument("corpus", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--ctrl", help="a folder or Hub name with CTRL's tokenizer")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--megabytes", type=float, default=1000, help="the larger file of `scale`")
    options = parser.parse_args()
    print(f"tokenizers {importlib.metadata.version('tokenizers')}, {CORES} cores")
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch) / "corpus.txt"
        # Without a byte-order mark, which the peers would encode.
        text = options.corpus.read_bytes().decode("utf-8-sig") if options.corpus else made_up_text()
        corpus.write_bytes(text.encode())
        if options.what == "scale":
            return scale(corpus, options.megabytes, Path(scratch))
        if options.what == "speed":
            tables = [("GPT-2", GPT2, GPT2_CONTENDERS), ("CTRL", options.ctrl, CTRL_CONTENDERS)]
        else:
            models = {"GPT-2": GPT2, "BERT": BERT, "CTRL": options.ctrl}
            tables = [(title, model, REPEATS_CONTENDERS) for title, model in models.items()]
        agree = [compare(title, model, peers, corpus, options.runs) for title, model, peers in tables if model]
    if not all(agree):
        sys.exit("Some ids differ.")


if __name__ == "__main__":
    main()
