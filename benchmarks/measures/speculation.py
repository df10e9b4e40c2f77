"""Speculative decoding against plain decoding, in turns: on editing, quoting, free text and a full batch."""

import argparse
import secrets
import time
from pathlib import Path
from statistics import median

import jaxformers as jf
from benchmarks.corpus import Corpus

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I bake bread at home?",
    "What caused the fall of the Roman Empire?",
    "Explain how a bicycle stays upright.",
    "Describe a day on a farm in winter.",
    "What should I know before adopting a dog?",
    "Tell me about the moons of Jupiter.",
]


def cases(passages: list[str]) -> dict[str, tuple[list[list[str]], dict]]:
    """Each is some calls, with their requests, and the options of all."""
    edits = [f"Correct the spelling in this text, and change nothing else.\n\n{misspelt(one)}" for one in passages]
    quotes = [f"Repeat this passage word for word.\n\n{one}" for one in passages]
    alone = [[question] for question in QUESTIONS[: len(passages)]]
    return {
        "Editing": ([[one] for one in edits], {}),
        "Quoting": ([[one] for one in quotes], {}),
        "Free text": (alone, {}),
        "Free text, sampled": (alone, {"do_sample": True, "seed": 0}),
        "Batch of 8": ([QUESTIONS], {}),
    }


def misspelt(text: str) -> str:
    """Two letters change places in every fifth long word."""
    words = text.split()
    for at in [at for at, word in enumerate(words) if len(word) > 6][::5]:
        words[at] = words[at][:2] + words[at][3] + words[at][2] + words[at][4:]
    return " ".join(words)


def run(generator: jf.Generator, calls: list[list[str]], options: dict) -> tuple[float, list[list[int]]]:
    """The whole calls are timed, with their prompts."""
    start, texts = time.perf_counter(), []
    for requests in calls:
        chats = [[{"role": "user", "content": request}] for request in requests]
        texts += [one.token_ids for one in generator.generate(chats, cache_salt=secrets.token_hex(), **options)]
    return time.perf_counter() - start, texts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.speculation", description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", help="plain text (default: Python's language reference)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--assistant", help="also time this assistant_model, without prompt lookup")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    passages = [one for one in Corpus(given.corpus).paragraphs(300) if 400 < len(one) < 700][: given.passages]
    plain = jf.Generator(given.model, dtype=given.dtype, prompt_lookup=False)
    shared = {"tokenizer": plain.tokenizer, "dtype": given.dtype}
    drafting = {"Prompt lookup": jf.Generator(plain.model, **shared)}
    if given.assistant:
        drafting["Assistant"] = jf.Generator(
            plain.model, **shared, prompt_lookup=False, assistant_model=given.assistant
        )

    print("| Work | Drafts | Tokens/s without | Gain (least, most) | Drafted | Accepted | The same tokens |")
    print("|---" * 7 + "|")
    for work, (calls, options) in cases(passages).items():
        options = options | {"max_new_tokens": given.tokens}
        expected, rows = run(plain, calls, options)[1], {}
        for name, generator in drafting.items():
            counts = generator._engine.speculation
            counts.drafted = counts.accepted = 0
            is_same = run(generator, calls, options)[1] == expected
            rows[name] = f"{counts.drafted} | {counts.accepted / max(counts.drafted, 1):.0%} | {is_same}"
        turns = [[run(one, calls, options)[0] for one in (plain, *drafting.values())] for _ in range(given.rounds)]
        rate = sum(map(len, expected)) / median(turn[0] for turn in turns)
        for place, (name, row) in enumerate(rows.items(), 1):
            gains = [turn[0] / turn[place] for turn in turns]
            gain = f"{median(gains):.2f} ({min(gains):.2f}, {max(gains):.2f})"
            print(f"| {work} | {name} | {rate:.0f} | {gain} | {row} |", flush=True)


if __name__ == "__main__":
    main()
