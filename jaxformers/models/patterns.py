"""Choosing among a model's dotted names by pattern."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from jaxformers.errors import InputError


def matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def matching(patterns: str | Iterable[str], names: Collection[str], kind: str) -> list[str]:
    """The names that are, or end in, one of `patterns`, where `*` stands for anything. Each must match some."""
    found: dict[str, None] = {}
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise InputError(f"Each {kind} is given by name, not as {pattern!r:.40}.")
        own = [name for name in names if matches(pattern, name)]
        if not own:
            endings = {".".join(name.split(".")[-pattern.count(".") - 1 :]) for name in names}
            near = difflib.get_close_matches(pattern, endings, cutoff=0.3) or list(names)[:3]
            raise InputError(f"This model has no {kind} {pattern!r}. The nearest: {', '.join(map(repr, near))}.")
        found |= dict.fromkeys(own)
    return list(found)
