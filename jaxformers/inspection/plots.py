"""A few pictures. Each returns a matplotlib figure, which a notebook shows and `savefig` writes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxformers.errors import InputError, check_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxformers.parity.report import ParityReport

_COLUMNS = 4


def plot_attention(
    weights: Float[ArrayLike, "heads length length"], tokens: Sequence[str], *, heads: Sequence[int] | None = None
) -> "Figure":
    """A map for each head, or for those chosen, of one layer on one row. Each line shows where a token looks."""
    maps, count = np.asarray(weights), len(tokens)
    if maps.shape[1:] != (count, count) or not count:
        raise InputError(f"weights has shape {maps.shape}. For {count} tokens, give [heads, {count}, {count}].")
    chosen = [check_integer("head", head, 0, len(maps) - 1) for head in (range(len(maps)) if heads is None else heads)]
    if not chosen:
        raise InputError("heads is empty. Name some, or pass None for all.")
    columns, rows = min(len(chosen), _COLUMNS), -(-len(chosen) // _COLUMNS)
    side = min(max(0.17 * count, 2), 8)
    figure = _figure(columns * side + 1.6, rows * (side + 0.3) + 0.7)
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for index, (axes, head) in enumerate(zip(grid, chosen, strict=False)):
        image = axes.imshow(maps[head], cmap="Blues", vmin=0, vmax=1)
        axes.set_title(f"head {head}", fontsize=10)
        axes.set_xticks(range(count), _shown(tokens), rotation=90, fontsize=8)
        axes.set_yticks(range(count), _shown(tokens), fontsize=8)
        axes.tick_params(labelleft=index % columns == 0, labelbottom=index + columns >= len(chosen), length=0)
    for axes in grid[len(chosen) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=grid.tolist(), shrink=0.7, label="attention")
    return figure


def plot_token_scores(tokens: Sequence[str], scores: Float[ArrayLike, " length"], *, label: str = "score") -> "Figure":
    """A bar for each token: its log-probability, say, or its share of a gradient."""
    values = np.asarray(scores)
    if values.shape != (len(tokens),):
        raise InputError(f"scores has shape {values.shape}, for {len(tokens)} tokens. Give one score for each.")
    figure = _figure(min(max(0.3 * len(tokens) + 1, 4), 40), 2.8)
    axes = figure.subplots()
    axes.bar(range(len(tokens)), values, color=np.where(values < 0, "tab:red", "tab:blue"))
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set_xticks(range(len(tokens)), _shown(tokens), rotation=60, ha="right", rotation_mode="anchor")
    axes.set_ylabel(label)
    return figure


def plot_parity(*reports: "ParityReport") -> "Figure":
    """The relative error against PyTorch at each layer and output: a line for each report from `jf.check_parity`."""
    if not reports or not all(hasattr(report, "differences") for report in reports):
        raise InputError("Give one or more reports from jf.check_parity, each as its own argument.")
    names = list(dict.fromkeys(one.name for report in reports for one in report.differences))
    figure = _figure(max(0.35 * len(names) + 2, 6), 3.4)
    axes = figure.subplots()
    for report in reports:
        places = [names.index(one.name) for one in report.differences]
        errors = [one.relative_error for one in report.differences]
        axes.plot(places, errors, "o-", label=report.dtype + ("" if report.passed else " (failed)"))
    axes.set_yscale("log", nonpositive="mask")
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_ylabel("relative error")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib.") from None
    # Going through pyplot teaches a notebook to show figures. Closing keeps this one from being shown twice.
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)
    return figure


def _shown(tokens: Sequence[str]) -> list[str]:
    """Without byte-level BPE's stand-in for a space, and with nothing that matplotlib would take for maths."""
    return [str(token).replace("\u0120", " ").replace("\n", r"\n").replace("$", r"\$") for token in tokens]
