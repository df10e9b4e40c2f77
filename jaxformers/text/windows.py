"""Covering a long text with overlapping rows."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxformers.errors import InputError, check_integer
from jaxformers.text.template import Template

# In tokens, as in BERT's SQuAD recipe, which most checkpoints that answer questions were trained by.
ANSWER_WINDOW, _ANSWER_OVERLAP = 384, 128


@dataclass(frozen=True)
class Window:
    """One stretch of a long text, ready for a model.

    `offsets` has a `(start, end)` in the windowed text for each id. It is `(0, 0)` for the special
    tokens around it, and for the first text of a pair.

    >>> jf.load_tokenizer("google-bert/bert-base-uncased").windows("Hello world", max_length=3)[1]
    Window(ids=[101, 2088, 102], token_type_ids=[0, 0, 0], offsets=[(0, 0), (6, 11), (0, 0)])
    """

    ids: list[int]
    token_type_ids: list[int]
    offsets: list[tuple[int, int]]


class Cover(NamedTuple):
    """A text's windows, and where its own tokens lie in them."""

    windows: list[Window]
    ranges: list[range]  # Which of the text's tokens each window holds.
    lead: int  # How many ids come before them in each window.
    spans: list[tuple[int, int]]  # Each token's place in the text.


def cover(
    template: Template,
    texts: list[list[int]],
    spans: list[tuple[int, int]],
    max_length: int,
    stride: int,
    has_segments: bool,
) -> Cover:
    """Windows over the last of `texts`, whose tokens lie at `spans`. A text before it is repeated in each."""
    *fixed, ids = texts
    taken = template.special_count + sum(map(len, fixed))
    room = check_integer("max_length", max_length, 1) - taken
    check_integer("stride", stride, 0)
    if room < min(len(ids), stride + 1):
        raise InputError(
            f"max_length={max_length} leaves no room to advance: {taken} tokens are repeated in every "
            f"window, and stride={stride} more overlap. Give a max_length above {taken + stride}, "
            "a smaller stride or a shorter first text."
        )
    starts = range(0, len(ids) - stride, room - stride) if len(ids) > room else [0]
    nowhere = [[(0, 0)] * len(row) for row in fixed]
    windows = []
    for start in starts:
        parts = [*fixed, ids[start : start + room]]
        segments = [segment * has_segments for segment in template.segments(parts)]
        offsets = template.spread([*nowhere, spans[start : start + room]], (0, 0))
        windows.append(Window(template.ids(parts), segments, offsets))
    lead = template.spread([*([False] * len(row) for row in fixed), [True]], False).index(True)
    return Cover(windows, [range(start, min(start + room, len(ids))) for start in starts], lead, spans)


def answer_overlap(room: int) -> int:
    """For windows that have so many tokens left after the question."""
    return min(_ANSWER_OVERLAP, room // 2)
