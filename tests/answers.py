"""PyTorch's answers, stored so that tests also run where it is not installed.

With PyTorch, a `@recorded` function runs as written, and a stored answer that differs from it fails the test. Without
PyTorch, the stored answer stands in. An answer is found by a digest of the function's name and arguments, so it is
never given for other inputs. `make answers` records them all, into one file for each family.
"""

import copy
import functools
import gzip
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import serialization

from tests import resources

FOLDER = Path(__file__).with_name("fixtures") / "answers"
MOST_BYTES = 200_000
_TOO_LARGE = "too large to store"
_MEND = "Run `make answers`, and commit what it writes."


class NotRecordedError(AssertionError):
    pass


class Key(NamedTuple):
    family: str
    digest: str


recording = False
_names = {}
_computed = {}
_computing = False


def key_of(family, *parts):
    text = json.dumps(parts, sort_keys=True, default=repr)
    return Key(family, hashlib.sha256(text.encode()).hexdigest()[:16])


def name(value, key):
    """Let a model or a folder be an argument of recorded functions. `key` stands for all that it holds."""
    _names[id(value)] = key, value  # Keeping the value keeps its id from being used again.


def recorded(function):
    """Store what `function` returns: arrays, numbers and text, in lists and dicts. Tuples come back as lists.

    Its arguments are such values, or the `checkpoint` fixture's models and folders. Given anything else, such as a
    changed copy of a model, it just runs.
    """

    @functools.wraps(function)
    def answer(*arguments, **options):
        key = None if _computing else _key_of_call(function, arguments, options)
        if key is None:
            return _plain(function(*arguments, **options))
        if not resources.has_pytorch():
            return find(key, function.__name__)
        if key in _computed and not _is_too_large(_computed[key]):
            return copy.deepcopy(_computed[key])
        value = _compute(function, arguments, options)
        kept = _TOO_LARGE if _size(value) > MOST_BYTES else copy.deepcopy(value)
        stored = _stored(key.family).get(key.digest, kept)
        assert recording or _agree(stored, kept), f"The stored answer of {function.__name__} is stale. {_MEND}"
        keep(key, kept)
        return value

    return answer


def keep(key, value):
    _computed[key] = value


def find(key, what):
    stored = _stored(key.family)
    if key.digest not in stored:
        raise NotRecordedError(f"PyTorch is absent, and no answer of {what} is stored for these inputs. {_MEND}")
    if _is_too_large(stored[key.digest]):
        resources.reference("torch")
    return copy.deepcopy(stored[key.digest])


def save(drop_unused):
    """An answer that still holds keeps its bytes, so that only the files of changed families change."""
    FOLDER.mkdir(exist_ok=True)
    for family in {key.family for key in _computed} | {path.name.split(".")[0] for path in FOLDER.glob("*.gz")}:
        old = _stored(family)
        new = {} if drop_unused else dict(old)
        for key, value in _computed.items():
            if key.family == family:
                holds = key.digest in old and _agree(old[key.digest], value)
                new[key.digest] = old[key.digest] if holds else value
        if not new:
            _path(family).unlink()
        elif new.keys() != old.keys() or any(new[digest] is not old[digest] for digest in new):
            _path(family).write_bytes(gzip.compress(serialization.msgpack_serialize(new), mtime=0))
    _stored.cache_clear()


def _path(family):
    return FOLDER / f"{family}.msgpack.gz"


@functools.cache
def _stored(family):
    path = _path(family)
    return serialization.msgpack_restore(gzip.decompress(path.read_bytes())) if path.exists() else {}


def _compute(function, arguments, options):
    """Recorded functions that this one calls are not stored a second time."""
    global _computing
    _computing = True
    try:
        return _plain(function(*arguments, **options))
    finally:
        _computing = False


def _key_of_call(function, arguments, options):
    """None if an argument is neither plain data nor named."""
    families = []

    def describe(value):
        if id(value) in _names:
            key, _ = _names[id(value)]
            families.append(key.family)
            return key.digest
        if isinstance(value, np.ndarray | np.generic | range):
            return np.asarray(value).tolist()
        raise TypeError

    try:
        text = json.dumps([arguments, options], sort_keys=True, default=describe)
    except TypeError:
        return None
    return key_of(families[0] if families else "common", function.__name__, text)


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _is_too_large(value):
    return isinstance(value, str) and value == _TOO_LARGE


def _size(value):
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 8)


def _agree(a, b):
    """Equal, but for the last digits, which depend on the processor."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_agree(a[name], b[name]) for name in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, float | np.ndarray):
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True)
    return a == b
