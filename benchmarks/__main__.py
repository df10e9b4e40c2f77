"""Time jaxformers and its peers in turns, check their answers, and print Markdown tables."""

import argparse
import json
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from benchmarks.comparison import ceilings, report, roofline
from benchmarks.comparison.cap import cap_at_avx2
from benchmarks.comparison.driver import Run, measure
from benchmarks.comparison.workloads import SETS, WORKLOADS, select
from benchmarks.corpus import Corpus
from benchmarks.engines import DTYPES, ENGINES, LLAMA


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"Workloads: {', '.join(WORKLOADS)}. Those under accuracy/ run only when --only names them.",
    )
    add = parser.add_argument
    add("--peers", default=sys.executable, metavar="PYTHON", help="the Python that has the peers installed")
    add("--corpus", type=Path, metavar="FILE", help="plain text (default: Python's language reference)")
    add("--sts", type=Path, metavar="FILE", help="CSV of text, text, score, for accuracy/*-sts")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help=f"workloads, by name, folder or glob; or {' or '.join(SETS)}",
    )
    add("--dtypes", nargs="+", default=["float32,int8"], help=f"of {','.join(DTYPES)} (default: float32,int8)")
    add("--engines", nargs="+", default=list(ENGINES), help=f"of {','.join(ENGINES)} (default: all)")
    add("--rounds", type=int, metavar="N", help="timed turns for each engine (default: 2 to 4, by workload)")
    add("--avx2", action="store_true", help="hold every engine to AVX2, on a CPU that has more")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    return parser


def choices(given: list[str], known: list[str]) -> list[str]:
    """The known names among those given, which commas or spaces may separate."""
    names = ",".join(given).split(",")
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"unknown {', '.join(unknown)}: choose from {', '.join(known)}")
    return [name for name in known if name in names]


def installed(engines: list[str]) -> list[str]:
    if "llama.cpp" in engines and not (LLAMA / "installed").exists():
        print("llama.cpp is left out: `make bench` builds it if cmake is on the PATH", file=sys.stderr)
        return [name for name in engines if name != "llama.cpp"]
    return engines


def capped(engines: list[str]) -> list[str]:
    if cap_at_avx2():
        return engines
    for name in engines:
        if not ENGINES[name].has_cap:
            print(f"{name} is left out: this system cannot hide a CPU's features from it", file=sys.stderr)
    return [name for name in engines if ENGINES[name].has_cap]


def machine_ceilings(before: dict[str, float]) -> dict[str, float]:
    """The best seen so far, since a busy moment can only lower a measurement."""
    try:
        return {name: max(rate, before.get(name, 0)) for name, rate in ceilings.measure().items()}
    except OSError as error:
        print(f"the machine's ceilings are left out: {error}", file=sys.stderr)
        return before


def main() -> int:
    command = parser()
    args = command.parse_args()
    try:
        if args.rounds is not None and args.rounds < 1:
            raise ValueError(f"--rounds must be at least 1, not {args.rounds}")
        engines, dtypes = choices(args.engines, list(ENGINES)), choices(args.dtypes, list(DTYPES))
        engines = capped(engines) if args.avx2 else engines
        corpus = Corpus(args.corpus, args.sts)
        workloads = select(args.only, has_sts=args.sts is not None)
        run = Run(args.peers, installed(engines), dtypes, args.rounds, corpus)
        results, rates = [], machine_ceilings({})
        for _, group in groupby(workloads, key=lambda workload: (workload.task, workload.model)):
            results += measure(list(group), run)
            rates = rates and machine_ceilings(rates)
        if not results:
            raise ValueError("none of these engines runs these workloads in these precisions")
    except (OSError, ValueError) as error:
        command.exit(2, f"error: {error}\n")

    setting = report.setting(results, corpus.name)
    passes = {w.name: roofline.passes(w, w.inputs(corpus)) for w in workloads if w.rounds}
    print(report.markdown(setting, results, rates, passes))
    if args.json:
        record = {**setting, "ceilings": rates, "results": [asdict(result) for result in results]}
        args.json.write_text(json.dumps(record, indent=1))
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
