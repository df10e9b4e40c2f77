"""Which card is here, and which kernels it can run. Pallas is imported only once a kernel is traced."""

import functools
import importlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

KERNELS = {
    "strided_fill": "fill.strided_fill",
    "indexed_fill": "fill.indexed_fill",
    "logsumexp": "reductions.logsumexp",
    "penalize_previous_tokens": "penalty.penalize_previous_tokens",
    "layer_norm": "norm.layer_norm",
    "attention": "attention.attention",
    "packed_attention": "attention.attention",
    "paged_attention": "paged_attention.paged_attention",
    "product_of_few_rows": "product.product",
    "product_of_many_rows": "product.product",
    "int8_product": "quantized_product.quantized_product",
    "int4_product": "quantized_product.quantized_product",
}
"""Each piece of work that has a back end of its own on a card, and its Pallas kernel."""

DEEPEST_HEAD = 128
"""The running sums of a deeper head would not fit in the attention kernels' registers."""


class Card(NamedTuple):
    kind: str
    generation: int
    """The major number of its compute capability: 8 for Ampere, 9 for Hopper."""


def card() -> Card | None:
    """JAX's default device, if that is an NVIDIA card."""
    return _as_card(jax.local_devices()[0])


@functools.cache  # A device is slow to answer, and slower to say that it has no such attribute.
def _as_card(device: Any) -> Card | None:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is a name, such as gfx942.
    return Card(device.device_kind, int(major)) if device.platform == "gpu" and major.isdigit() else None


def why_no_pallas() -> str | None:
    found = card()
    if found and found.generation == 9:
        return None
    kind = found.kind if found else jax.local_devices()[0].device_kind
    return f"they need an NVIDIA Hopper card, such as an H100, and JAX's device is {kind!r}"


def has_cudnn_attention() -> bool:
    found = card()
    return found is not None and found.generation >= 8


@dataclass(frozen=True, eq=False)
class PallasKernel:
    """One of `KERNELS`, with its static options. It takes the operands of its reference."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    pays: bool = True
    """False for operands that the default should leave to XLA even on a card where the kernel has won."""

    def __call__(self, *operands: Any) -> Any:
        module, function = KERNELS[self.name].split(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*operands, **self.options)
