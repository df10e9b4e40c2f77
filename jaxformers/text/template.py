"""Special tokens around a text or a pair, and truncation to make room for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from jaxformers.errors import InputError
from jaxformers.text.backend import Spec, components

TRUNCATIONS = ("longest_first", "only_first", "only_second", None)

T = TypeVar("T")


class Slot(NamedTuple):
    """Either the place of text 0 or 1, or one special token."""

    text: int | None
    token: int = -1
    segment: int = 0


@dataclass(frozen=True)
class Template:
    slots: tuple[Slot, ...]

    @property
    def special_count(self) -> int:
        return sum(slot.text is None for slot in self.slots)

    def bare(self) -> "Template":
        return Template(tuple(slot for slot in self.slots if slot.text is not None))

    def ids(self, texts: Sequence[list[int]]) -> list[int]:
        ids: list[int] = []
        for slot in self.slots:
            ids += [slot.token] if slot.text is None else texts[slot.text]
        return ids

    def segments(self, texts: Sequence[list[int]]) -> list[int]:
        segments: list[int] = []
        for slot in self.slots:
            segments += [slot.segment] * (1 if slot.text is None else len(texts[slot.text]))
        return segments

    def spread(self, values: Sequence[list[T]], special: T) -> list[T]:
        """Lay out one value for each token of each text, with `special` for the special tokens."""
        return [value for slot in self.slots for value in ([special] if slot.text is None else values[slot.text])]


@dataclass(frozen=True)
class Conventions:
    """How a model expects its ids to be laid out."""

    single: Template
    pair: Template
    role_ids: dict[str, int]
    special_ids: frozenset[int]
    max_length: int | None
    cuts_left: bool
    pads_left: bool
    has_segments: bool
    trims_offsets: bool
    cleans_spaces: bool  # Whether decoding drops the space before punctuation.
    lowercases: bool  # Whether it lowercases in a way that tokenizer_config.json cannot tell transformers.


def templates(post_processor: Spec | None) -> tuple[Template, Template]:
    """The templates for one text and for a pair."""
    first, second = Slot(0), Slot(1, segment=1)
    single, pair = [first], [first, second]
    for step in components(post_processor):
        if step["type"] == "TemplateProcessing":
            single, pair = ([slot for item in step[form] for slot in _slots(item, step)] for form in ("single", "pair"))
        elif step["type"] in ("BertProcessing", "RobertaProcessing"):
            start, end = Slot(None, step["cls"][1]), Slot(None, step["sep"][1])
            single = [start, first, end]
            if step["type"] == "BertProcessing":
                pair = [*single, second, end._replace(segment=1)]
            else:
                pair = [*single, end, Slot(1), end]
        elif step["type"] != "ByteLevel":
            raise ValueError(f"the post-processor {step['type']} is not supported")
    return Template(tuple(single)), Template(tuple(pair))


def _slots(item: Spec, step: Spec) -> list[Slot]:
    if "Sequence" in item:
        item = item["Sequence"] | {"seq": item["Sequence"]["id"]}
    elif "SpecialToken" in item:
        item = item["SpecialToken"] | {"ids": step["special_tokens"][item["SpecialToken"]["id"]]["ids"]}
    segment = item.get("type_id", 0)
    if "seq" in item:
        return [Slot("AB".index(item["seq"]), segment=segment)]
    return [Slot(None, id, segment) for id in item["ids"]]


def kept_lengths(lengths: list[int], room: int, truncation: str | None, *, favour_first: bool) -> list[int]:
    """How many tokens of each text stay, when together they exceed `room`."""
    excess = sum(lengths) - room
    if truncation is None:
        raise InputError("nothing is cut unasked. Pass truncation=True to cut it, or use windows() to keep it all.")
    if truncation == "longest_first":
        if len(lengths) == 1:
            return [room]
        first, second = lengths
        if 2 * min(lengths) <= room:
            return [first, room - first] if first < second else [room - second, second]
        # An odd token goes to the longer text, except that CTRL's reference gives it to the first.
        half = room // 2
        return [room - half, half] if favour_first or first > second else [half, room - half]
    which = 0 if truncation == "only_first" else 1
    if which >= len(lengths) or lengths[which] <= excess:
        raise InputError(
            f"truncation={truncation!r} would leave nothing of that text. "
            "Raise max_length, or pass truncation='longest_first'."
        )
    return [length - excess * (index == which) for index, length in enumerate(lengths)]
