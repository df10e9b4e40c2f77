"""Ranks some sentences against a query with all-MiniLM-L6-v2, and continues a prompt with GPT-2."""

import sys

import jaxformers as jf

QUERY = "How do I keep my houseplants alive?"
SENTENCES = [
    "The train to Lyon leaves at noon.",
    "Water ferns when the top of the soil feels dry.",
    "Interest rates rose again this quarter.",
    "Most orchids want bright, indirect light.",
]
PROMPT = "The best thing about a garden is"


def main() -> None:
    embedder = jf.Embedder("sentence-transformers/all-MiniLM-L6-v2")
    vectors = embedder.embed([QUERY, *SENTENCES])
    print(QUERY)
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
        print(f"  {similarity:5.2f}  {sentence}")

    generator = jf.Generator("openai-community/gpt2")
    print(f"\n{PROMPT}", end="")
    for piece in generator.stream(PROMPT, max_new_tokens=40, repetition_penalty=1.2):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:  # Such as a Hub that cannot be reached.
        sys.exit(str(error))
