"""From starting a process to its first result, in int8, beside CTranslate2 and llama.cpp. Linux only.

A floor is the time or the memory of a process that only imports JAX and Flax, and makes one array. "Cold" has only the
saved weights, and "warm" has the programs that the cold run left. All take turns, and a figure is a median.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.comparison.workloads import BERT, GPT2, MINILM, SMOLLM2, T5
from benchmarks.corpus import checkpoint, tokenizer
from benchmarks.engines import ENGINES, LLAMA, OURS
from benchmarks.serving import servers

FLOOR = "import jax, flax.nnx; jax.numpy.zeros(1)"
LINE, PROMPT, NEW_TOKENS = "A cat sleeps on the warm windowsill.", "The meaning of life is", 16
TASKS = {MINILM: "Embedder", BERT: "Encoder", GPT2: "Generator", SMOLLM2: "Generator", T5: "Translator"}
_CHECKOUT = Path(__file__).parents[2]

# What starts this is small, since on Linux a child's peak memory begins at its parent's.
_MEASURE = """
import os, subprocess, sys, time
start, output = time.perf_counter(), b""
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as process:
    while block := process.stdout.read1():
        output, end = output + block, time.perf_counter()
    _, status, usage = os.wait4(process.pid, 0)
print(output.decode(), (end if output else time.perf_counter()) - start, usage.ru_maxrss * 1024 / 1e6, sep="\\0")
sys.exit(bool(status))
"""
_NOTEBOOK = """
import sys, time, jax, jaxformers as jf
model, tok, compiled = jf.load(sys.argv[1]), jf.load_tokenizer(sys.argv[1]), []
count = lambda event, seconds, **details: compiled.append("backend_compile" in event)
jax.monitoring.register_event_duration_secs_listener(count)
silenced = {"blocks.3.attention.heads": lambda heads: heads.at[..., 7, :].set(0)}
calls = {
    "A call": lambda batch: model(**batch),
    "`probe` of all attention weights": lambda batch: jf.inspection.probe(model, **batch, capture="attention.weights"),
    "`probe` that also silences a head": lambda batch: jf.inspection.probe(
        model, **batch, capture="attention.weights", replace=silenced
    ),
}
for number, (name, call) in enumerate(calls.items()):
    for words in (5 + number, 20 + number):
        batch, start = tok(["word " * words]), time.perf_counter()
        compiled.clear()
        jax.block_until_ready(call(batch))
    print(name, time.perf_counter() - start, sum(compiled), sep="|")
"""


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def run(command: list[str], cache: Path | str = "off") -> Run:
    """Timed until all of its result has come. The floor has none, and is timed until it exits."""
    with _environment(cache):
        measured = [sys.executable, "-S", "-c", _MEASURE, *command]
        ran = subprocess.run(measured, input=f"{LINE}\n", capture_output=True, text=True, cwd=_CHECKOUT)
    if ran.returncode:
        raise SystemExit(f"{command} failed:\n{ran.stderr[-2000:]}")
    output, seconds, peak_mb = ran.stdout.split("\0")
    return Run(float(seconds), float(peak_mb), output)


@contextlib.contextmanager
def _environment(cache: Path | str) -> Iterator[None]:
    unwanted = ("JAX_COMP", "JAXFORMERS_", "PYTHONDONTWRITEBYTECODE")
    settings = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    settings |= {"HF_HUB_OFFLINE": "1", "JAXFORMERS_CACHE": str(cache), "JAX_PLATFORMS": "cpu", "PYTHONUNBUFFERED": "1"}
    with mock.patch.dict(os.environ, settings, clear=True):
        yield


@dataclass
class Row:
    model: str
    engine: str
    command: list[str]
    weights_mb: float | None = None
    """Set for ours, which runs cold and then warm."""
    cold: list[Run] = field(default_factory=list)
    warm: list[Run] = field(default_factory=list)

    def take_turn(self) -> None:
        with tempfile.TemporaryDirectory() as cache:
            self.cold.append(run(self.command, cache))
            if self.weights_mb is not None:
                self.warm.append(run(self.command, cache))
                if self.warm[-1].output != self.cold[-1].output:
                    raise SystemExit(f"{self.model} gives another result from the cache.")


def prepared(python: str, engine: str, model: str) -> str:
    code = f"print(engine.prepare(Path({str(checkpoint(model))!r}), 'int8'))"
    ran = subprocess.run([python, "-c", _importing(engine) + code], check=True, stdout=subprocess.PIPE, cwd=_CHECKOUT)
    return ran.stdout.decode().splitlines()[-1]


def _importing(engine: str) -> str:
    return f"from pathlib import Path; import benchmarks.engines.{ENGINES[engine].module} as engine; "


def rows_for(model: str, peers: str | None) -> list[Row]:
    task, saved = TASKS[model], prepared(sys.executable, OURS, model)
    text = {"Generator": PROMPT, "Translator": f"translate English to German: {LINE}"}.get(task, LINE)
    ids = tokenizer(model).encode(text)
    generate = f"Generator({saved!r}).generate({text!r}, max_new_tokens={NEW_TOKENS}).text"
    command = ["generate", text, "--max-new-tokens", str(NEW_TOKENS)]
    library, command, peer = {
        "Embedder": (f"Embedder({saved!r}).embed({text!r})", ["embed", "-"], f"embed([{text!r}])"),
        "Encoder": (f"Encoder({saved!r}).encode({text!r})", ["embed", "-", "--pooling", "first"], f"encode([{ids}])"),
        "Generator": (generate, command, f"generate([{ids}], {NEW_TOKENS})"),
        "Translator": (generate, command, f"translate([{ids}], {NEW_TOKENS}, 1)"),
    }[task]
    weights_mb = Path(saved, "weights.safetensors").stat().st_size / 1e6
    rows = [
        Row(model, "The library", [sys.executable, "-c", f"import jaxformers as jf; print(jf.{library})"], weights_mb),
        Row(model, "The command", [sys.executable, "-m", "jaxformers", *command, "--model", saved], weights_mb),
    ]
    for engine in ("ctranslate2", "llama.cpp") if peers else ():
        if task in ENGINES[engine].tasks and (engine != "llama.cpp" or LLAMA.exists()):
            runner = (
                f"engine.{task}(Path({prepared(peers, engine, model)!r}), Path({str(checkpoint(model))!r}), 'int8')"
            )
            # Without this, CTranslate2 imports its converters' PyTorch, which a server of it would not have.
            code = f"import sys; sys.modules['torch'] = sys.modules['transformers'] = None; {_importing(engine)}"
            rows.append(Row(model, engine, [peers, "-c", f"{code}print({runner}.{peer})"]))
    return rows


def _median(runs: list[Run], figure: str = "seconds") -> float:
    return statistics.median(getattr(one, figure) for one in runs)


def first_results(rows: list[Row], rounds: int) -> None:
    """The host's speed drifts, so each model has the floors that were measured among its own turns."""
    print("| Model | Engine | Floor, s | Cold, s (floors) | Warm, s (floors) | Peak MB: cold, warm | Extra MB |")
    print("|---|---|---|---|---|---|---|")
    for model in dict.fromkeys(row.model for row in rows):
        floors, own = [], [row for row in rows if row.model == model]
        for row in own * rounds:
            if row.weights_mb is not None:
                floors.append(run([sys.executable, "-c", FLOOR]))
            row.take_turn()
        floor, floor_mb = _median(floors), _median(floors, "peak_mb")
        for row in own:
            kinds = [runs for runs in (row.cold, row.warm) if runs]
            times = [f"{_median(runs):.2f} ({_median(runs) / floor:.2f})" for runs in kinds]
            peaks = [_median(runs, "peak_mb") for runs in kinds]
            over = "" if row.weights_mb is None else f"{max(peaks) - floor_mb - row.weights_mb:.0f}"
            cells = [
                Path(model).name,
                row.engine,
                f"{floor:.2f}",
                *[*times, ""][:2],
                ", ".join(f"{x:.0f}" for x in peaks),
                over,
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nExtra is the higher peak, less the weights and the floor's {floor_mb:.0f} MB.\n")


def server(model: str, rounds: int) -> None:
    saved, floors = prepared(sys.executable, OURS, model), []
    times: dict[str, list[float]] = {"Cold": [], "Warm": [], "llama.cpp": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for kind in ("Cold", "Warm"):
                floors.append(run([sys.executable, "-c", FLOOR]))
                with _environment(cache), servers.ours([saved], "int8") as started:
                    times[kind].append(started.start_seconds)
        if servers.LLAMA_SERVER.exists():
            with servers.llama(model, "int8", slots=8) as started:
                times["llama.cpp"].append(started.start_seconds)
    print(f"| A server of {Path(model).name} | Ready, s | Floors |\n|---|---|---|")
    for kind, seconds in ((kind, statistics.median(taken)) for kind, taken in times.items() if taken):
        print(f"| {kind} | {seconds:.1f} | {seconds / _median(floors):.2f} |")
    print()


def notebook(sources: dict[str, str], rounds: int) -> None:
    print("| At a new length, with no cache | Model | Seconds | Floors | Programs |\n|---|---|---|---|---|")
    for model, source in sources.items():
        floors, outputs = [], []
        for _ in range(rounds):
            floors.append(run([sys.executable, "-c", FLOOR]))
            outputs.append(run([sys.executable, "-c", _NOTEBOOK, source]).output.splitlines())
        for lines in zip(*outputs, strict=True):
            names, times, counts = zip(*(line.split("|") for line in lines), strict=True)
            seconds = statistics.median(map(float, times))
            print(
                f"| {names[0]} | {model} | {seconds:.2f} | {seconds / _median(floors):.2f} | {max(map(int, counts))} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.startup", description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="the Python that has the peers (default: leave them out)")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="turns, for a median (default: 3)")
    parts = ["first", "server", "notebook"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")

    if "first" in args.only:
        peers = args.peers and str(Path(args.peers).absolute())
        first_results([row for model in TASKS for row in rows_for(model, peers)], args.rounds)
        print(f"`--help` takes {run([sys.executable, '-m', 'jaxformers', '--help']).seconds:.2f} s.\n")
    if "server" in args.only:
        server(SMOLLM2, args.rounds)
    if "notebook" in args.only:
        sources = {f"{Path(model).name}, int8": prepared(sys.executable, OURS, model) for model in (BERT, GPT2)}
        notebook(
            sources | {f"{Path(model).name}, float32": str(checkpoint(model)) for model in (BERT, GPT2)}, args.rounds
        )


if __name__ == "__main__":
    main()
