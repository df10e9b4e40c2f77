"""Turning logits into scores, and showing results in a terminal or a notebook."""

import dataclasses
import html
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float


def softmax(logits: Float[np.ndarray, "*rows classes"]) -> Float[np.ndarray, "*rows classes"]:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(logits: Float[np.ndarray, "*rows"]) -> Float[np.ndarray, "*rows"]:
    """In float64, where large logits still get different scores."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """Prints its scores to four digits."""

    def __repr__(self) -> str:
        fields = (f"{field.name}={_brief(getattr(self, field.name))}" for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})"


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    return repr(float(f"{value:.4g}") if isinstance(value, float) else value)


class Mark(NamedTuple):
    start: int
    end: int
    label: str
    score: float


def highlighted(text: str, marks: Iterable[Mark]) -> str:
    """`text` as HTML. Labels come from a checkpoint, so they are escaped as well."""
    parts, at = [], 0
    for start, end, label, score in sorted(marks):
        start = max(start, at)
        hue = zlib.crc32(label.encode()) % 360 if label else 50
        caption = f' <small style="font-weight:bold">{html.escape(label)}</small>' if label else ""
        parts += [
            html.escape(text[at:start]),
            f'<mark title="score {score:.3f}" style="background:hsl({hue},80%,85%);color:#000;'
            f'padding:.1em .25em;border-radius:.25em">{html.escape(text[start:end])}{caption}</mark>',
        ]
        at = max(end, at)
    # The classes keep Jupyter from reading what lies between two dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" dir="auto" '
        f'style="white-space:pre-wrap;line-height:1.8;margin:.4em 0">{"".join(parts)}{html.escape(text[at:])}</div>'
    )
