"""The custom calls as JAX functions, with the arguments of their references."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.matrices.int8 import Int8Matrix

_FUSED_ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh")  # In the order of kernels.h.


def _call(target: str, shape: tuple[int, ...], *operands: Any, **attributes: Any) -> Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(f"jaxformers_{target}", result, vmap_method="sequential")(*operands, **attributes)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _by_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """Under `vmap`, fold the mapped axis of the first argument into its rows, so weights are read once."""
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def rule(size: int, mapped: Any, per_row: Any, *shared: Any) -> tuple[Array, bool]:
        if not any(jax.tree.leaves(mapped[1:])) and all(jax.tree.leaves(mapped[0])):
            return batched(per_row, *shared), True
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(function, axes)(per_row, *shared), True

    return batched


def linear(x: Array, weight: Array | Int8Matrix, bias: Array | None, *, activation: str) -> Array:
    fused = activation if activation in _FUSED_ACTIVATIONS else "identity"

    def product(x: Array, weight: Array | Int8Matrix, bias: Array | None) -> Array:
        target = "int8_product" if isinstance(weight, Int8Matrix) else "float_product"
        operands = (_rows(x), np.zeros(0, np.float32) if bias is None else bias, *jax.tree.leaves(weight))
        code = np.int32(_FUSED_ACTIVATIONS.index(fused))
        y = _call(target, (len(operands[0]), weight.shape[0]), *operands, activation=code)
        return y.reshape(*x.shape[:-1], weight.shape[0])

    y = _by_rows(product)(x, weight, bias)
    return y if fused == activation else ACTIVATIONS[activation](y)


def attention(query: Array, key: Array, value: Array, visible: Array, *, scale: float) -> Array:
    # A cache goes in as it is: given a reshaped one, XLA copies it at every step.
    parts = (jax.lax.collapse(x, 3) for x in (query, key, value))
    return _call("attention", (*query.shape[:3], query.shape[-1]), *parts, visible, scale=np.float32(scale))


def layer_norm(x: Array, scale: Array, bias: Array, residual: Array | None, *, epsilon: float) -> Array:
    def norm(summands: tuple[Array, Array | None], scale: Array, bias: Array) -> Array:
        x, residual = summands
        added = np.zeros((0, 0), np.float32) if residual is None else _rows(residual)
        y = _call("layer_norm", _rows(x).shape, _rows(x), added, scale, bias, epsilon=np.float32(epsilon))
        return y.reshape(x.shape)

    return _by_rows(norm)((x, residual), scale, bias)
