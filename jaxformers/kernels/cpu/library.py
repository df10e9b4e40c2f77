"""Loading the compiled kernels, if the install could build them."""

import ctypes
import functools
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxformers.threads import thread_count

_PRODUCTS = ("int8_product", "int4_product", "float_product")
_TARGETS: tuple[str, ...] = (
    *_PRODUCTS,
    *(f"routed_{product}" for product in _PRODUCTS),
    "int8_rows",
    "attention",
    "paged_attention",
    "layer_norm",
    "gate",
    "rotate_heads",
    "delta_rule",
    "sample",
    "ask_host",
)
# A plain shared library needs no CPython ABI, so one build serves every Python.
_PATH = Path(__file__).with_name("libjaxformers.so")


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, ready for use, or else why there is none."""
    if not _PATH.exists():
        return "they were not built at install time; install again with a C++17 compiler on Linux or macOS"
    try:
        library = ctypes.CDLL(str(_PATH))
        library.jaxformers_limit_threads(thread_count())
        built_for = (library.jaxformers_ffi_major(), library.jaxformers_ffi_minor())
        handlers = {f"jaxformers_{target}": getattr(library, f"jaxformers_{target}") for target in _TARGETS}
    except (OSError, AttributeError) as error:
        return f"they do not load ({error}); install again"
    library.jaxformers_select.restype = ctypes.c_char_p
    if not library.jaxformers_select(b""):
        return "they were built for no instruction set that this CPU has, such as AVX2 or Arm's dot product"
    try:
        # Until the CPU back end has started, JAX only queues a registration. One that XLA then refused would
        # stop the back end from starting at all.
        jax.devices("cpu")
    except RuntimeError:
        return "JAX runs without its CPU back end"
    if not _register(handlers):
        reason = (
            f"they were built for version {built_for[0]}.{built_for[1]} of XLA's custom-call interface, which the "
            "installed jaxlib does not take; install a newer jaxformers, or the jaxlib that it was built with"
        )
        warnings.warn(f"XLA runs in place of the native kernels, more slowly: {reason}.", stacklevel=1)
        return reason
    return library


def _register(handlers: dict[str, Any]) -> bool:
    """XLA asks each handler for its version of the interface, and refuses one that is too old or too new."""
    try:
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    except jax.errors.JaxRuntimeError:
        return False
    return True


def why_unavailable() -> str | None:
    library = _load()
    return library if isinstance(library, str) else None


def set_host(function: Any) -> None:
    """What the custom call `ask_host` calls. It must outlive every program."""
    if not isinstance(library := _load(), str):
        library.jaxformers_set_host(function)


def select(instruction_set: str = "") -> str | None:
    """Use the named instruction set, or by default the fastest. Returns its name, or None if it cannot run."""
    library = _load()
    name = None if isinstance(library, str) else library.jaxformers_select(instruction_set.encode())
    return name.decode() if name else None
