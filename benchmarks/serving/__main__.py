"""The server's throughput and delays, beside its peers'. The clients run on the same cores as the servers."""

import argparse
import warnings
from pathlib import Path

from benchmarks.corpus import Corpus
from benchmarks.serving import chatting, embedding, long_prompts
from jaxformers.errors import TextsCut

MEASURES = {"embed": embedding.measure, "chat": chatting.measure, "long": long_prompts.measure}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--corpus", type=Path, help="plain text (default: Python's language reference)")
    parser.add_argument("--only", nargs="+", choices=list(MEASURES), default=list(MEASURES))
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "int8"], default=["float32", "int8"])
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine (default: 3)")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", TextsCut)
    for name in args.only:
        for dtype in args.dtypes:
            MEASURES[name](Corpus(args.corpus), dtype, args.rounds, with_peers=not args.no_peers)


if __name__ == "__main__":
    main()
