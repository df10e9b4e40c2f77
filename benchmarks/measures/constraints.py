"""What a constraint costs in tokens a second, against free text of the same lengths, and how many replies are valid."""

import argparse
import json
import secrets
import time
from statistics import median
from typing import Any

import jsonschema

import jaxformers as jf
from benchmarks.schemas import SCHEMAS

SAMPLED = {"do_sample": True, "temperature": 1.0, "top_k": 0}
STORY = [{"role": "user", "content": "Write a long story."}]


def asking_for(schema: dict[str, Any]) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Give one example of {json.dumps(schema, ensure_ascii=False)}"}]


def timed(generator: jf.Generator, prompt: Any, **options: Any) -> tuple[float, list[jf.Generation]]:
    start = time.perf_counter()
    results = generator.generate(prompt, cache_salt=secrets.token_hex(), **SAMPLED, **options)
    return time.perf_counter() - start, results if isinstance(results, list) else [results]


def validity(generator: jf.Generator, samples: int, tokens: int) -> str:
    finished = valid = 0
    for schema in SCHEMAS.values():
        judge = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        options = {"json_schema": schema, "num_return_sequences": samples, "max_new_tokens": tokens, "seed": 0}
        whole = [one for one in timed(generator, asking_for(schema), **options)[1] if one.finish_reason == "stop"]
        finished, valid = finished + len(whole), valid + sum(judge.is_valid(json.loads(one.text)) for one in whole)
    return f"{len(SCHEMAS) * samples} replies, of which {finished} finished and {valid} are valid."


def turn(generator: jf.Generator, calls: list[tuple[Any, dict[str, Any]]], seed: int) -> tuple[float, float]:
    """Tokens a second, free and constrained. Whole calls are timed, with their prompts and their grammars."""
    free = bound = count = 0.0
    for prompt, options in calls:
        generator._require_speech().vocabulary.compile.cache_clear()
        seconds, results = timed(generator, prompt, seed=seed, **options)
        (length,) = {len(result.token_ids) for result in results}
        same = {"min_new_tokens": length, "max_new_tokens": length, "num_return_sequences": len(results)}
        bound, free = bound + seconds, free + timed(generator, prompt, seed=seed, **same)[0]
        count += length * len(results)
    return count / free, count / bound


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.constraints", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--samples", type=int, default=8, help="of each schema, to be validated")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    generator = jf.Generator(given.model, dtype=given.dtype)
    generator.warm_up()
    print(validity(generator, given.samples, given.tokens))

    most = {"max_new_tokens": given.tokens}
    # No token is forced within a string, so nothing makes up for the masks.
    string = most | {"min_new_tokens": given.tokens, "regex": '[^"]*'}
    cases = {
        "The schemas, one reply each": [(asking_for(one), most | {"json_schema": one}) for one in SCHEMAS.values()],
        "One long string": [(STORY, string)],
        "Eight long strings": [(STORY, string | {"num_return_sequences": 8})],
        "32 long strings": [(STORY, string | {"num_return_sequences": 32})],
    }
    print("| Work | Tokens/s, free | Constrained over free (least, most) |\n|---|---|---|")
    for work, calls in cases.items():
        turns = [turn(generator, calls, seed) for seed in range(given.rounds)]
        ratios = [bound / free for free, bound in turns]
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f}, {max(ratios):.2f})"
        print(f"| {work} | {median(free for free, _ in turns):.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
