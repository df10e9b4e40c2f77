"""Standing in for a Hopper card, so that its code can be traced, lowered and interpreted on a CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from jaxformers.kernels.gpu import cards

HOPPER = cards.Card("Simulated Hopper", 9)


@contextlib.contextmanager
def pretend_card(card: cards.Card = HOPPER) -> Iterator[None]:
    """Choose kernels as on `card`. cuDNN cannot run without one, so XLA's form of its call stands in."""
    attend = jax.nn.dot_product_attention

    def stand_in(*operands: jax.Array, **options: Any) -> jax.Array:
        with jax.named_scope("cudnn_stand_in"), jax.numpy_dtype_promotion("standard"):
            # On a CPU, XLA's form has no product in float16.
            wide = [x.astype("float32") if x.dtype == "float16" else x for x in operands]
            return attend(*wide, **options | {"implementation": "xla"}).astype(operands[0].dtype)

    # A traced function remembers the kernels that were chosen for it.
    jax.clear_caches()
    try:
        with mock.patch.object(cards, "card", lambda: card), mock.patch("jax.nn.dot_product_attention", stand_in):
            yield
    finally:
        jax.clear_caches()


def interpreter() -> contextlib.AbstractContextManager[None]:
    """Run Pallas kernels on the CPU. Memory that they never wrote reads as NaN."""
    # The oldest supported JAX has no public name for these.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode

    return force_gpu_interpret_mode(InterpretGPUParams())
