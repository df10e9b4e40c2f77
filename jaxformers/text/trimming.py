"""Shortening a text to a budget without breaking a sentence, a line or a word."""

import bisect
import re
from collections.abc import Callable

# Each match is the gap between two units, and group 1 is the part that stays with the earlier one.
BOUNDARIES = {
    "sentence": re.compile(
        r"""((?<![.!?\u2026])[.!?\u2026]++["'\u201d\u2019\u00bb)\]]*+(?=\s)"""
        r"|[\u3002\uff01\uff1f\u0964\u061f]++[\u300d\u300f\u201d]*+"
        r"|(?<=\S)(?=[ \t]*\r?\n\s*\n))\s*"
    ),
    "line": re.compile(r"()(?:\r\n?|\n)+"),
    "word": re.compile(r"()\s+"),
}


def trim(text: str, fits: Callable[[str], bool], keep: str, boundary: str) -> str:
    if fits(text):
        return text
    gaps = list(BOUNDARIES[boundary].finditer(text))
    if keep == "start":
        parts = [slice(gap.end(1)) for gap in gaps]
    else:
        parts = [slice(gap.end(), None) for gap in reversed(gaps)]
    # Each candidate is counted as it stands, since a word's tokens can change at a cut.
    fitting = bisect.bisect_left(parts, True, key=lambda part: not fits(text[part]))
    return text[parts[fitting - 1]] if fitting else ""
