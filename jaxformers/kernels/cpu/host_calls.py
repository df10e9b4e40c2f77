"""Asking Python, from within a loop of steps, which tokens a grammar allows next.

Leaving the loop for that would cost a fifth of a small model's step. JAX's own callbacks would serve, but a program
that holds one cannot be stored, so each process would compile it again. Here the function is data: a key, 0 for none.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from jaxformers.kernels.cpu.library import set_host, why_unavailable
from jaxformers.kernels.device import on_accelerator

Answer = Callable[[list[int], UInt32[np.ndarray, "rows words"]], bool]
"""Given each row's token, it updates the bits in place, and says whether the loop may go on. It must not call JAX."""

_answers: dict[int, Answer] = {}
_keys = itertools.count()


def can_ask_host(implementation: str | None) -> bool:
    return implementation in (None, "native") and not on_accelerator() and not why_unavailable()


def ask_host(
    key: Int[Array, ""], tokens: Int[Array, " rows"], allowed: UInt32[Array, "rows words"]
) -> tuple[UInt32[Array, "rows words"], Bool[Array, ""]]:
    results = jax.ShapeDtypeStruct(allowed.shape, allowed.dtype), jax.ShapeDtypeStruct((), bool)
    allowed, goes_on = jax.ffi.ffi_call("jaxformers_ask_host", results)(key, tokens, allowed)
    return allowed, goes_on


@contextlib.contextmanager
def answering(answer: Answer | None) -> Iterator[np.int32]:
    """Gives the key. If `answer` raises, the loop ends, and the error is raised here."""
    if answer is None:
        yield np.int32(0)
        return
    key, errors = next(_keys) % 2**30 + 1, []

    def guarded(tokens: list[int], allowed: np.ndarray) -> bool:
        try:
            return answer(tokens, allowed)
        except BaseException as error:  # Ctrl-C too, which C would not pass on.
            errors.append(error)
            return False

    set_host(_host)
    _answers[key] = guarded
    try:
        yield np.int32(key)
    finally:
        del _answers[key]
    if errors:
        raise errors[0]


_INTS, _BITS, _FLAG = ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_bool)


@ctypes.CFUNCTYPE(None, ctypes.c_int32, _INTS, ctypes.c_int64, _BITS, ctypes.c_int64, _FLAG)
def _host(key: int, tokens: Any, rows: int, allowed: Any, words: int, goes_on: Any) -> None:
    if answer := _answers.get(key):  # After Ctrl-C, a loop may outlast its caller.
        goes_on[0] = answer(tokens[:rows], np.ctypeslib.as_array(allowed, (rows, words)))
