"""How many programs mixed requests compile: `python -m benchmarks.measures.programs CORPUS [--warm-up]`.

The requests go through the server's own routes, from up to 24 threads at once.
"""

import argparse
import collections
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import jaxformers as jf
from benchmarks.comparison.workloads import SMOLLM2
from benchmarks.corpus import Corpus, checkpoint
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.completions import CompletionBody, completions
from jaxformers.serving.routes import Work
from jaxformers.serving.settings import Settings

REQUESTS, LONGEST = 200, 6000
_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    {"top_k": 20, "min_p": 0.05, "n": 3},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"logit_bias": {str(token): -1 for token in range(1000)}, "min_tokens": 1},
    {"stop": ["\n\n", "the end"], "logprobs": 5, "stream": True},
    {"echo": True, "logprobs": 2},
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.programs", description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--warm-up", action="store_true")
    arguments = parser.parse_args()
    generator, rng = jf.Generator(checkpoint(SMOLLM2), dtype="int8"), random.Random(0)
    catalog, ids = Catalog({"model": generator}, {}), Corpus(arguments.corpus).tokens(SMOLLM2, 2 * LONGEST)
    compiled: collections.Counter[str] = collections.Counter()

    def count(event: str, duration: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiled[details["fun_name"]] += 1

    def report(what: str, start: float) -> None:
        seconds = time.perf_counter() - start
        print(f"{what} compiled {compiled.total()} programs, and took {seconds:.0f} s: {dict(compiled)}")
        compiled.clear()

    def answer(body: dict[str, Any]) -> None:
        completions(CompletionBody.model_validate_json(json.dumps(body)), Work(catalog, Settings(), lambda event: None))

    lengths = [1, LONGEST, *(round(LONGEST ** rng.random()) for _ in range(REQUESTS - 2))]
    bodies = [
        {"prompt": ids[rng.randrange(LONGEST) :][:length], "max_tokens": rng.randint(1, 40), **rng.choice(_OPTIONS)}
        for length in lengths
    ]
    jax.monitoring.register_event_duration_secs_listener(count)
    if arguments.warm_up:
        start = time.perf_counter()
        generator.warm_up()
        report("warm_up", start)
    start = time.perf_counter()
    for part, callers in enumerate((1, 3, 8, 24)):
        with ThreadPoolExecutor(callers) as threads:
            list(threads.map(answer, bodies[part::4]))
    report(f"{len(bodies)} requests", start)
    jax.monitoring.unregister_event_duration_listener(count)


if __name__ == "__main__":
    main()
