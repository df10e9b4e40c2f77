"""Results as Markdown tables."""

import platform
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.comparison.driver import LONG_CALL, Result
from benchmarks.comparison.roofline import Pass, floor
from benchmarks.comparison.workloads import WORKLOADS, Workload
from benchmarks.engines import DTYPES, ENGINES, OURS, REFERENCE, THREADS, is_capped

Row = dict[str, str]

SPEED = (
    "The median of the turns, ± half their range. A ratio above 1 means that jaxformers is faster. "
    "`pytorch` is transformers or sentence-transformers, and the fastest peer is one of the same precision. "
    f"A peer whose first call took over {LONG_CALL:.0f} s and over twice the fastest peer's "
    "is timed by that call alone. The share of the ceiling is the time that the products or the reading of "
    "their weights must take, whichever is longer, over jaxformers' time."
)
SHARES = "Where the prompt's time is subtracted, it is subtracted from both sides of the share."
ANSWERS = "Against PyTorch in float32."
COSTS = (
    "The first result is loading plus the first call, with any compiling, but without imports or conversion. "
    "Peak memory is the whole process's, over all the workloads it ran."
)


def setting(results: list[Result], corpus: str) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    notable = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm")
    instructions = {result.engine: result.instructions for result in results if result.instructions}
    flags = [flag for flag in notable if flag in cpu.get("flags", cpu.get("Features", "")).split()]
    versions = {package: number for result in results for package, number in result.versions.items()}
    return {
        "processor": ", ".join([cpu.get("model name", platform.machine()), *flags]),
        "capped at AVX2": "yes" if is_capped() else "no",
        "instruction sets": "; ".join(f"{engine}: {names}" for engine, names in instructions.items()),
        "threads": THREADS,
        "system": f"{platform.system()}, Python {platform.python_version()}",
        "versions": ", ".join(f"{package} {number}" for package, number in versions.items()),
        "corpus": corpus,
    }


def markdown(
    setting: dict[str, Any], results: list[Result], ceilings: dict[str, float], passes: dict[str, list[Pass]]
) -> str:
    units = {"float32": "GFLOP/s in float32", "int8": "GOP/s in int8", "memory": "GB/s from memory"}
    if ceilings:
        setting = setting | {"ceilings": ", ".join(f"{rate / 1e9:.0f} {units[k]}" for k, rate in ceilings.items())}
    failures = [f"- {r.engine} {r.dtype}, {r.model}, {failure}" for r in results for failure in r.failures]
    parts = [
        "\n".join(f"- {key[0].upper()}{key[1:]}: {value}" for key, value in setting.items()),
        _table("Speed", SPEED, list(_speed(results, ceilings, passes))),
        _table("Other ways to generate, jaxformers alone", SHARES, list(_shares(results))),
        _table("Answers", ANSWERS, list(_answers(results))),
        _table("Start-up and memory", COSTS, list(_costs(results))),
        "\n".join(["## Failures\n", *failures]) if failures else "",
    ]
    return "\n\n".join(filter(None, parts))


def _lineups(results: list[Result]) -> Iterator[tuple[Workload, Row, dict[str, Result]]]:
    """For each workload and precision, the start of its row and the engines that answered."""
    for name, workload in WORKLOADS.items():
        for dtype in DTYPES:
            if lineup := {r.engine: r for r in results if r.dtype == dtype and name in r.verdicts}:
                yield workload, {"Workload": name, "Precision": dtype}, lineup


def _speed(results: list[Result], ceilings: dict[str, float], passes: dict[str, list[Pass]]) -> Iterator[Row]:
    references = [r for r in results if (r.engine, r.dtype) == (REFERENCE, "float32")]
    for workload, row, lineup in _lineups(results):
        name = workload.name
        times = {engine: result.times[name] for engine, result in lineup.items() if name in result.times}
        if workload.share_of or not times:
            continue
        count, things = workload.rate or (None, None)
        row["Unit"] = f"{things}/s" if count else "ms"
        row |= {engine: _figure(times[engine], count) if engine in times else "" for engine in ENGINES}
        peers = {engine: median(seconds) for engine, seconds in times.items()}
        ours = peers.pop(OURS, None)
        reference = next((median(r.times[name]) for r in references if name in r.times), None)
        row["Over fastest peer"] = f"{min(peers.values()) / ours:.2f}" if ours and peers else ""
        row["Over pytorch float32"] = f"{reference / ours:.2f}" if ours and reference else ""
        least = floor(passes[name], row["Precision"], ceilings, lineup[OURS].file_bytes if ours else None)
        row["Share of ceiling"] = f"{least[0] / ours:.0%} ({least[1]})" if ours and least else ""
        yield row


def _shares(results: list[Result]) -> Iterator[Row]:
    for workload, row, lineup in _lineups(results):
        if not workload.share_of:
            continue
        times, pair = lineup[OURS].times, (workload, WORKLOADS[workload.share_of])
        prompts = [w.prompt_alone for w in pair] if workload.prompt_alone else []
        if not {w.name for w in pair} | set(prompts) <= times.keys():
            continue
        (count, things), (own, base) = workload.rate, (times[w.name] for w in pair)
        if prompts:
            own = [seconds - median(times[prompts[0]]) for seconds in own]
            base = [seconds - median(times[prompts[1]]) for seconds in base]
            count -= 1  # The first token comes with the prompt.
            row["Workload"] += ", prompt subtracted"
        share = f"{median(base) / median(own):.0%} of {workload.share_of}"
        yield row | {"Unit": f"{things}/s", OURS: _figure(own, count), "Share": share}


def _answers(results: list[Result]) -> Iterator[Row]:
    for workload, row, lineup in _lineups(results):
        row |= dict.fromkeys(ENGINES, "")
        for engine, result in lineup.items():
            verdict = result.verdicts[workload.name]
            row[engine] = verdict.note if verdict.passed else f"**FAILED**: {verdict.note}"
        yield row


def _costs(results: list[Result]) -> Iterator[Row]:
    for result in results:
        if result.first_calls and result.peak_bytes:
            name, seconds = next(iter(result.first_calls.items()))
            yield {
                "First workload": name,
                "Precision": result.dtype,
                "Engine": result.engine,
                "Load, s": f"{result.load:.2f}",
                "First result, s": f"{result.load + seconds:.2f}",
                "Peak memory, MB": f"{result.peak_bytes / 1e6:.0f}",
            }


def _figure(times: list[float], count: int | None) -> str:
    value = count / median(times) if count else 1000 * median(times)
    spread = f" ±{(max(times) - min(times)) / 2 / median(times):.0%}" if len(times) > 1 else ""
    return f"{value:.{1 if value < 100 else 0}f}{spread}"


def _table(title: str, note: str, rows: list[Row]) -> str:
    """A titled table without its empty columns, padded to read well in a terminal too."""
    if not rows:
        return ""
    widths = {key: max(len(row[key]) for row in rows) for key in rows[0]}
    widths = {key: max(width, len(key)) for key, width in widths.items() if width}
    lines = [{key: key for key in widths}, {key: "-" * width for key, width in widths.items()}, *rows]
    cells = (" | ".join(line[key].ljust(width) for key, width in widths.items()) for line in lines)
    return f"## {title}\n\n{note}\n\n" + "\n".join(f"| {text} |" for text in cells)
