"""What kind of device JAX computes on by default."""

import functools
from typing import Any

import jax

from jaxformers.kernels.gpu import cards


def on_accelerator() -> bool:
    return cards.card() is not None or not _is_cpu(jax.local_devices()[0])


@functools.cache
def _is_cpu(device: Any) -> bool:
    return bool(device.platform == "cpu")


def accelerator_bytes() -> int:
    """The memory that JAX may use on one accelerator. 0 on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
