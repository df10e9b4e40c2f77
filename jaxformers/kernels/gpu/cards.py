"""Which card is here, and which kernels to use on it. Pallas is imported only once a kernel is traced."""

import importlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

KERNELS = {
    "strided_fill": "fill",
    "indexed_fill": "fill",
    "logsumexp": "reductions",
    "penalize_previous_tokens": "penalty",
    "layer_norm": "norm",
    "attention": "attention",
}
"""Each Pallas kernel, and the module that holds it."""

MEASURED: dict[str, tuple[str, ...]] = {}
"""For a kind of card, the kernels that `make gpu-check` found right and faster there. The default takes no others."""

DEEPEST_HEAD = 128
"""The running sums of a deeper head would not fit in the attention kernel's registers."""


class Card(NamedTuple):
    kind: str
    generation: int
    """The major number of its compute capability: 8 for Ampere, 9 for Hopper."""


def card() -> Card | None:
    """JAX's default device, if that is an NVIDIA card."""
    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is a name, such as gfx942.
    return Card(device.device_kind, int(major)) if device.platform == "gpu" and major.isdigit() else None


def why_no_pallas() -> str | None:
    found = card()
    if found and found.generation == 9:
        return None
    kind = found.kind if found else jax.local_devices()[0].device_kind
    return f"they need an NVIDIA Hopper card, such as an H100, and JAX's device is {kind!r}"


def default_kernels() -> tuple[str, ...]:
    found = card()
    return MEASURED.get(found.kind, ()) if found else ()


def has_cudnn_attention() -> bool:
    found = card()
    return found is not None and found.generation >= 8


@dataclass(frozen=True, eq=False)
class PallasKernel:
    """One of `KERNELS`, with its static options. It takes the operands of its reference."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    pays: bool = True
    """False for operands that the default should leave to XLA even on a measured card."""

    def __call__(self, *operands: Any) -> Array:
        module = importlib.import_module(f"{__package__}.{KERNELS[self.name]}")
        return getattr(module, self.name)(*operands, **self.options)
