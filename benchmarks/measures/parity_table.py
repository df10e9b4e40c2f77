"""Rewrites the table in docs/parity.md: `python -m benchmarks.measures.parity_table`."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import jax

import jaxformers as jf

PAGE = Path(__file__).parents[2] / "docs" / "parity.md"
DTYPES = ("float32", "float16", "bfloat16", "int8")
CHECKPOINTS = (
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
)


def row(name: str) -> str:
    cells = [name.partition("/")[2]]
    for dtype in DTYPES:
        report = jf.check_parity(name, dtype=dtype)
        worst = max(one.relative_error for one in report.differences)
        cells.append(f"{worst:.1e}" + ("" if report.passed else f", fails at {report.first_failure}"))
    print(line := f"| {' | '.join(cells)} |", flush=True)
    return line


def main() -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in ("jax", "torch", "transformers"))
    lines = [
        f"With {versions} ({platform.machine()}, {jax.devices()[0].device_kind}):\n",
        f"| Checkpoint | {' | '.join(DTYPES)} |",
        "|---|" + "---|" * len(DTYPES),
        *map(row, CHECKPOINTS),
    ]
    table = "\n".join(["<!-- table -->", *lines, "<!-- end -->"])
    PAGE.write_text(re.sub("<!-- table -->.*<!-- end -->", table, PAGE.read_text("utf-8"), flags=re.S), "utf-8")


if __name__ == "__main__":
    main()
