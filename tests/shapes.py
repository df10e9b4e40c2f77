"""The type checker with which jaxtyping holds the layers to their annotated shapes."""

import inspect

import beartype

_checkers = {}


def check(function):
    """jaxtyping asks for a checker each time that an inner function is defined, and making one is slow."""
    key = (
        function.__module__,
        function.__qualname__,
        repr(function.__annotations__),
        *inspect.signature(function).parameters,
    )
    if key not in _checkers:
        _checkers[key] = beartype.beartype(function)
    return _checkers[key]
