"""Time jaxformers and its peers in turns, check their answers, and print Markdown tables."""

import argparse
import json
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from benchmarks import report
from benchmarks.corpus import Corpus
from benchmarks.driver import Run, measure
from benchmarks.engines import DTYPES, ENGINES
from benchmarks.workloads import WORKLOADS, select


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"Workloads: {', '.join(WORKLOADS)}. Those under accuracy/ run only when --only names them.",
    )
    add = parser.add_argument
    add("--peers", default=sys.executable, metavar="PYTHON", help="the Python that has the peers installed")
    add("--corpus", type=Path, metavar="FILE", help="plain text (default: Python's language reference)")
    add("--sts", type=Path, metavar="FILE", help="CSV of text, text, score, for accuracy/minilm-sts")
    add("--only", nargs="+", default=[], metavar="PATTERN", help="workloads, by name, folder or glob")
    add("--dtypes", nargs="+", default=["float32,int8"], help=f"of {','.join(DTYPES)} (default: float32,int8)")
    add("--engines", nargs="+", default=list(ENGINES), help=f"of {','.join(ENGINES)} (default: all)")
    add("--rounds", type=int, metavar="N", help="timed turns for each engine (default: 2 to 4, by workload)")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    return parser


def choices(given: list[str], known: list[str]) -> list[str]:
    """The known names among those given, which commas or spaces may separate."""
    names = ",".join(given).split(",")
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"unknown {', '.join(unknown)}: choose from {', '.join(known)}")
    return [name for name in known if name in names]


def main() -> int:
    command = parser()
    args = command.parse_args()
    try:
        if args.rounds is not None and args.rounds < 1:
            raise ValueError(f"--rounds must be at least 1, not {args.rounds}")
        engines, dtypes = choices(args.engines, list(ENGINES)), choices(args.dtypes, list(DTYPES))
        corpus = Corpus(args.corpus, args.sts)
        workloads = select(args.only, has_sts=args.sts is not None)
        run = Run(args.peers, engines, dtypes, args.rounds, corpus)
        results = [
            result
            for _, group in groupby(workloads, key=lambda workload: (workload.task, workload.model))
            for result in measure(list(group), run)
        ]
        if not results:
            raise ValueError("none of these engines runs these workloads in these precisions")
    except (OSError, ValueError) as error:
        command.exit(2, f"error: {error}\n")

    setting = report.setting(results, corpus.name)
    print(report.markdown(setting, results))
    if args.json:
        args.json.write_text(json.dumps({**setting, "results": [asdict(r) for r in results]}, indent=1))
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
