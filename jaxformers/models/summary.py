"""A model's `repr`."""

import math
from typing import Any

import jax

from jaxformers.kernels.matrices import Matrix, as_matrix
from jaxformers.layers.lora import has_lora


def summarize(model: Any) -> str:
    """One line. Leaves may be traced, or be anything at all after a user's `jax.tree.map`."""
    weights = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, Matrix))
    leaves = jax.tree.leaves(weights)
    facts = [model.config.model_type, f"head={model.head_name!r}"]
    if leaves and all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves):
        count = sum(math.prod(weight.shape) for weight in weights)
        size = sum(as_matrix(weight).nbytes for weight in weights)
        facts += [f"{count:,} parameters" + " with LoRA" * has_lora(model), model.dtype, _in_units(size)]
        placed = [leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer) and isinstance(leaf, jax.Array)]
        devices: set[Any] = {device for leaf in placed for device in leaf.sharding.device_set}
        if devices:
            device = next(iter(devices))
            many = f"{len(devices)} {device.platform} devices"
            facts.append(f"on {many}" if len(devices) > 1 else f"on {device.platform}:{device.id}")
    return f"Model({', '.join(facts)})"


def _in_units(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"
