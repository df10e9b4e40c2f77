"""Writes the README's figures from the tables of docs/benchmarks.md, and its families from the registry.

Run `python -m benchmarks.readme` after changing either. A test fails until then.
"""

import re
from pathlib import Path

from jaxformers.models.registry import ARCHITECTURES

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)

# Each of the README's rows, and the benchmarks' rows that it sums up.
_WORK = {
    "BERT-base, a ragged batch (the chart's)": ["BERT, ragged"],
    "BERT-base, 16 tokens": ["BERT 1x16"],
    "BERT-base, full rows of 128 or 512 tokens": ["BERT 1x128", "BERT 8x128", "BERT 1x512"],
    "all-MiniLM-L6-v2, text to vectors": ["MiniLM"],
    "GPT-2 and SmolLM2, one prompt": ["GPT-2, batch 1", "SmolLM2, batch 1"],
    "GPT-2 and SmolLM2, eight prompts": ["GPT-2, batch 8", "SmolLM2, batch 8"],
    "t5-small, translating": ["t5-small"],
}
_TYPES = ("float32", "int8", "int4")


def _measured(*first_headings: str) -> dict[str, dict[str, str]]:
    """The benchmarks' table that begins with these headings: its cells, by their row's first and their heading."""
    text = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    start = text.index(f"| {' | '.join(first_headings)} |")
    headings, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text[start:].partition("\n\n")[0].splitlines()
    )
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |".replace("  ", " ") for cells in (headings, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(headings), *lines[1:]])


def _span(cells: list[str]) -> str:
    ratios = sorted({f"{float(cell.split()[0].strip('*')):.1f}" for cell in cells if cell}, key=float)
    return f"{ratios[0]} to {ratios[-1]}" if len(ratios) > 1 else "".join(ratios)


def speed() -> str:
    ratios = _measured("Work", "float32", "int8", "int4")
    rows = [
        [work, *(_span([ratios[name][column] for name in names]) for column in _TYPES)] for work, names in _WORK.items()
    ]
    return _table(["Work", *_TYPES], rows)


def accuracy() -> str:
    columns = ["Engine in int8", "BERT: mean token cosine", "GPT-2 perplexity"]
    return _table(columns, [[row[column] for column in columns] for row in _measured(columns[0]).values()])


def families() -> str:
    kinds: dict[str, list[str]] = {
        kind: [] for kind in ("Encoders", "Language models", "Encoder-decoders", "Speech", "Images")
    }
    for name, family in ARCHITECTURES.items():
        kind = (
            "Encoder-decoders" if family.decoder else "Language models" if "causal-lm" in family.heads else "Encoders"
        )
        kinds[{"input_features": "Speech", "pixel_values": "Images"}.get(family.reads, kind)].append(f"`{name}`")
    return _table(["Kind", "`model_type`"], [[kind, ", ".join(names)] for kind, names in kinds.items()])


def generated(readme: str) -> str:
    parts = {part.__name__: part for part in (speed, accuracy, families)}
    return _BLOCK.sub(lambda block: f"{block[1]}{parts[block[2]]()}\n{block[3]}", readme)


if __name__ == "__main__":
    README.write_text(generated(README.read_text("utf-8")), "utf-8")
