"""From starting a process to its first result, beside sentence-transformers and transformers. Linux only.

A first run of ours has an empty cache folder, and a later one has what the first left. All weights are
downloaded beforehand and read offline.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"
LINE, PROMPT = "A cat sleeps on the warm windowsill.", "The meaning of life is"
HELP_SECONDS = 0.3

_OURS = [sys.executable, "-m", "jaxformers"]
# Fetched in a process apart, since a child's peak memory starts from its parent's.
_DOWNLOAD = f"""
from benchmarks.corpus import checkpoint
from jaxformers import load_tokenizer
for name in {ENCODER!r}, {DECODER!r}:
    checkpoint(name), load_tokenizer(name)
"""
_PEER_EMBED = f"""
import json, sys
from sentence_transformers import SentenceTransformer
model = SentenceTransformer({ENCODER!r}, device="cpu")
print(json.dumps({{"embedding": model.encode(sys.stdin.read().splitlines())[0].tolist()}}), flush=True)
"""
_PEER_GENERATE = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained({DECODER!r}), AutoModelForCausalLM.from_pretrained({DECODER!r})
ids = model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0]), flush=True)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    output: str


@dataclass
class Contender:
    job: str
    name: str
    command: list[str]
    has_result: Callable[[bytes], bool]
    runs: list[Run] = field(default_factory=list)

    @property
    def later_seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs[1:])


def contenders(peers: str) -> list[Contender]:
    def has_line(output: bytes) -> bool:
        return b"\n" in output

    def has_token(output: bytes) -> bool:
        return len(output) > len(PROMPT)

    embed, generate = "`embed`, one line", "`generate`, first token"
    found = [Contender("`--help`", "jaxformers", [*_OURS, "--help"], has_line)]
    for job, arguments, peer, code, has_result in (
        (embed, ["embed", "-"], "sentence-transformers", _PEER_EMBED, has_line),
        (generate, ["generate", PROMPT, "--max-new-tokens", "1"], "transformers", _PEER_GENERATE, has_token),
    ):
        for dtype in ("float32", "int8"):
            found.append(Contender(job, f"jaxformers {dtype}", [*_OURS, *arguments, "--dtype", dtype], has_result))
        found.append(Contender(job, f"{peer} float32", [peers, "-c", code], has_result))
    return found


def run_once(contender: Contender, cache: Path) -> Run:
    """The clock stops when the result arrives, not when the process has exited."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_COMP", "JAXFORMERS_"))}
    settings |= {"HF_HUB_OFFLINE": "1", "JAXFORMERS_CACHE": str(cache), "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryFile() as line, tempfile.TemporaryFile() as errors:
        line.write(f"{LINE}\n".encode())
        line.seek(0)
        start, seconds, output = time.perf_counter(), None, b""
        with subprocess.Popen(
            contender.command, stdin=line, stdout=subprocess.PIPE, stderr=errors, env=settings
        ) as ran:
            while block := ran.stdout.read1():
                output += block
                if seconds is None and contender.has_result(output):
                    seconds = time.perf_counter() - start
            _, status, usage = os.wait4(ran.pid, 0)
        if status or seconds is None:
            errors.seek(0)
            raise SystemExit(f"{contender.name} failed at {contender.job}:\n{errors.read().decode()[-2000:]}")
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, output.decode())


def shortfalls(ours: Contender, peer: Contender) -> list[str]:
    found, expected = ours.runs[0].output, peer.runs[0].output
    if "embed" in ours.job:
        vectors = (json.loads(output)["embedding"] for output in (found, expected))
        agrees = sum(a * b for a, b in zip(*vectors, strict=True)) > 0.999
    else:
        agrees = found == expected or "int8" in ours.name  # Rounding may rightly choose another token.
    checks = {
        "another result than the peer's": agrees,
        "another result from the cache": all(run.output == found for run in ours.runs),
        "later than the peer": ours.later_seconds < peer.later_seconds,
    }
    return [f"{ours.name}, {ours.job}: {problem}" for problem, passed in checks.items() if not passed]


def print_table(timed: list[Contender]) -> None:
    print("| Job | Engine | First run, s | Later runs, s | First run, peak MB | Later runs, peak MB |")
    print("|---|---|---|---|---|---|")
    for one in timed:
        first, *later = one.runs
        peaks = f"{first.peak_mb:.0f} | {max(run.peak_mb for run in later):.0f}"
        print(f"| {one.job} | {one.name} | {first.seconds:.2f} | {one.later_seconds:.2f} | {peaks} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.startup", description=__doc__)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="the Python that has the peers")
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="later runs, for a median (default: 2)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")

    subprocess.run([sys.executable, "-c", _DOWNLOAD], check=True, cwd=Path(__file__).parents[2])
    timed = contenders(args.peers)
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(1 + args.rounds):
            for number, contender in enumerate(timed):
                contender.runs.append(run_once(contender, Path(scratch) / str(number)))
    print_table(timed)

    usage, *jobs = timed
    peers = {one.job: one for one in jobs if not one.name.startswith("jaxformers")}
    failures = [line for one in jobs if one is not peers[one.job] for line in shortfalls(one, peers[one.job])]
    if usage.later_seconds >= HELP_SECONDS:
        failures.append(f"--help takes {HELP_SECONDS} s or more")
    for failure in failures:
        print(f"FAILED: {failure}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
