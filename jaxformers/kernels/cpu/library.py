"""Loading the compiled kernels, if the install could build them."""

import ctypes
import functools
from pathlib import Path

import jax

_TARGETS = ("int8_product", "float_product", "attention", "layer_norm")
# A plain shared library needs no CPython ABI, so one build serves every Python and every later jaxlib.
_PATH = Path(__file__).with_name("libjaxformers.so")


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, ready for use, or else why there is none."""
    if not _PATH.exists():
        return "they were not built at install time; install again with a C++17 compiler on Linux or macOS"
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        return f"they do not load ({error}); install again"
    library.jaxformers_select.restype = ctypes.c_char_p
    if not library.jaxformers_select(b""):
        return "this CPU has neither AVX2 nor Arm's dot product"
    for target in _TARGETS:
        name = f"jaxformers_{target}"
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def why_unavailable() -> str | None:
    library = _load()
    return library if isinstance(library, str) else None


def select(instruction_set: str = "") -> str | None:
    """Use the named instruction set, or by default the fastest. Returns its name, or None if it cannot run."""
    library = _load()
    name = None if isinstance(library, str) else library.jaxformers_select(instruction_set.encode())
    return name.decode() if name else None
