"""Draw speed against accuracy, beside the peers, from the files that `python -m benchmarks --json` wrote."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.comparison.workloads import RAGGED
from benchmarks.engines import OURS

ENGINES = {
    OURS: ("jaxformers", "#d55e00"),
    "pytorch": ("PyTorch", "#555555"),
    "ctranslate2": ("CTranslate2", "#0072b2"),
    "onnxruntime": ("ONNX Runtime", "#009e73"),
    "openvino": ("OpenVINO", "#cc79a7"),
    "llama.cpp": ("llama.cpp", "#e69f00"),
}
MARKERS = {"float32": "o", "bfloat16": "s", "float16": "D", "int8": "^", "int4": "v"}
EXACT = 1e-6  # A logarithmic axis has no zero, so smaller cosine errors are drawn here.


@dataclass(frozen=True)
class Point:
    engine: str
    dtype: str
    error: float
    speed: float


def points(results: list[dict], timed: str, tokens: int, judged: str) -> list[Point]:
    """A point for each engine and precision that has both figures. Turns from several runs are pooled."""
    times: dict[tuple[str, str], list[float]] = {}
    errors = {}
    for result in results:
        key = result["engine"], result["dtype"]
        times.setdefault(key, []).extend(result["times"].get(timed, []))
        if (value := result["verdicts"].get(judged, {}).get("value")) is not None:
            errors[key] = value
    found = [Point(*key, error, tokens / median(times[key])) for key, error in errors.items() if times[key]]
    if not found:
        raise ValueError(f"no engine has both {timed} and {judged}: run them with --only")
    return found


def panel(axes: Axes, found: list[Point], title: str, label: str, least: float = 0) -> None:
    for point in found:
        style = {"marker": MARKERS[point.dtype], "color": ENGINES[point.engine][1], "edgecolors": "white"}
        size, layer = (130, 2) if point.engine == OURS else (60, 3)
        axes.scatter(max(point.error, least), point.speed, size, zorder=layer, linewidths=0.6, **style)
    axes.set(title=title, xlabel=label, ylabel="tokens a second", xscale="log")
    axes.set_ylim(0, 1.1 * max(point.speed for point in found))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee", zorder=0)


def draw(results: list[dict]) -> Figure:
    bert = points(results, "bert/ragged", sum(RAGGED), "accuracy/bert-cosine")
    gpt2 = points(results, "gpt2/batch-1", 64, "accuracy/gpt2-perplexity")
    figure = Figure(figsize=(8.4, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    panel(left, bert, "BERT-base, a ragged batch", "1 - mean token cosine to float32 (lower is better)", EXACT)
    left.set_xticks([EXACT, 1e-4, 1e-2, 1], ["≤ 0.000001", "0.0001", "0.01", "1"])
    panel(right, gpt2, "GPT-2, one prompt", "perplexity (lower is better)")
    low, high = right.get_xlim()
    right.set_xticks(sorted({round(low * (high / low) ** share) for share in (0.05, 0.35, 0.65, 0.95)}))
    right.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())

    drawn = {name for point in bert + gpt2 for name in (point.engine, point.dtype)}
    keys = [(label, "o", colour, colour) for name, (label, colour) in ENGINES.items() if name in drawn]
    keys += [(dtype, marker, "black", "white") for dtype, marker in MARKERS.items() if dtype in drawn]
    handles = [Line2D([], [], label=text, marker=m, color=edge, mfc=face, ls="") for text, m, edge, face in keys]
    figure.legend(handles=handles, loc="outside lower center", ncols=9, frameon=False, handletextpad=0, columnspacing=0)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison.chart", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON", help="speed and accuracy may be in separate runs")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="an .svg or a .png")
    args = parser.parse_args()
    # Text stays text, and nothing random or dated goes in, so that the file is small and the same each time.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": OURS})
    try:
        results = [result for path in args.runs for result in json.loads(path.read_text())["results"]]
        draw(results).savefig(args.output, dpi=150, metadata={"Date": None})
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
