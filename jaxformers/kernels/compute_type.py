"""Choosing the types of activations and of the cache."""

from typing import NamedTuple

from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.device import on_accelerator


class ComputeTypes(NamedTuple):
    inner: str = "float32"
    """Of what passes between products, within a branch of a block."""
    heads: str = "float32"
    """Of queries, keys and values, and so of the cache."""


def compute_types(
    weights: str, implementation: Implementation | None, is_decoder: bool, in_pages: bool
) -> ComputeTypes:
    """A CPU has no fast 16-bit arithmetic, so rounding its activations would cost accuracy and gain nothing."""
    if not on_accelerator() or implementation == "native":
        return ComputeTypes()
    if weights not in ("int8", "int4"):
        return ComputeTypes(weights, weights)
    if not is_decoder:
        return ComputeTypes("bfloat16", "bfloat16")
    # Some decoders' keys are so long that bfloat16 would cost far more than int8 does. In float16 a gradient would
    # underflow, but generation takes none.
    return ComputeTypes("bfloat16", "float16" if in_pages else "float32")
