"""Choosing the type of activations and of the cache."""

from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.device import on_accelerator


def compute_type(weights: str, implementation: Implementation | None) -> str:
    """The type of a 16-bit model's weights on an accelerator, and otherwise float32.

    A CPU has no fast 16-bit arithmetic, so rounding its activations would cost accuracy and gain nothing.
    """
    if on_accelerator() and implementation != "native" and weights in ("bfloat16", "float16"):
        return weights
    return "float32"
