"""Rewrites the table in docs/parity.md: `python -m benchmarks.measures.parity_table`."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import jax

import jaxformers as jf

PAGE = Path(__file__).parents[2] / "docs" / "parity.md"
CHECKPOINTS = (
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
)


def row(name: str, dtype: str) -> str:
    report = jf.check_parity(name, dtype=dtype)
    last = report.differences[-1]
    cells = (
        name.partition("/")[2],
        dtype,
        f"{max(one.relative_error for one in report.differences):.1e}",
        last.name,
        f"{last.max_error:.1e}",
        f"{last.cosine:.6f}",
        "passes" if report.passed else f"fails at {report.first_failure}",
    )
    print(line := f"| {' | '.join(cells)} |", flush=True)
    return line


def main() -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in ("jax", "torch", "transformers"))
    lines = [
        f"On the built-in texts, with {versions} ({platform.machine()}, {jax.devices()[0].device_kind}).\n",
        "| Checkpoint | Type | Worst relative error | Output | Its largest error | Its cosine | Result |",
        "|---|---|---|---|---|---|---|",
        *(row(name, dtype) for name in CHECKPOINTS for dtype in ("float32", "float16", "bfloat16", "int8")),
    ]
    table = "\n".join(["<!-- table -->", *lines, "<!-- end -->"])
    PAGE.write_text(re.sub("<!-- table -->.*<!-- end -->", table, PAGE.read_text("utf-8"), flags=re.S), "utf-8")


if __name__ == "__main__":
    main()
