"""From an image or a spectrogram to a vector for each token. Each convolution is a product with a token's inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, Layout, Linear, placeholder
from jaxformers.layers.specs import FramesSpec, PatchesSpec
from jaxformers.layers.tokens import Hidden

_CUBIC = -0.75  # PyTorch's. `jax.image.resize` has -0.5.


class Patches(nnx.Module):
    def __init__(self, width: int, spec: PatchesSpec) -> None:
        layout = Layout(kernel=(spec.patch, spec.patch))
        self.projection = Linear(spec.channels * spec.patch**2, width, bias=spec.bias, layout=layout, exact=True)
        self.class_token = placeholder(width)
        self.spec = spec

    def initial(self, name: str, shape: tuple[int, ...], key: Array) -> np.ndarray:
        return np.asarray(jax.random.normal(key, shape, np.float32)) * np.float32(self.spec.class_spread)

    def __call__(self, pixels: Float[Array, "batch channels y x"], positions: Embedding, context: Context) -> Hidden:
        (batch, channels, height, width), side = pixels.shape, self.spec.patch
        rows, columns = height // side, width // side
        squares = pixels[:, :, : rows * side, : columns * side].reshape(batch, channels, rows, side, columns, side)
        squares = squares.transpose(0, 2, 4, 1, 3, 5).reshape(batch, rows * columns, channels * side**2)
        x = self.projection(squares, context.at("projection"))
        x = jnp.concatenate([jnp.broadcast_to(self.class_token.get_value(), (batch, 1, x.shape[-1])), x], 1)
        table, grid = _whole(positions, context), tuple(size // side for size in self.spec.size)
        if (rows, columns) != grid:
            stretched = jnp.einsum(
                "yi,ijw,xj->yxw",
                _bicubic(grid[0], rows),
                table[1:].reshape(*grid, -1),
                _bicubic(grid[1], columns),
                precision=jax.lax.Precision.HIGHEST,
            )
            table = jnp.concatenate([table[:1], jax.lax.collapse(stretched, 0, 2)])
        return x + table[None]


class Frames(nnx.Module):
    def __init__(self, width: int, spec: FramesSpec) -> None:
        self.first = Linear(3 * spec.bands, width, "gelu", layout=Layout(kernel=(3,)), exact=True)
        self.second = Linear(3 * width, width, "gelu", layout=Layout(kernel=(3,)), exact=True)

    def __call__(self, features: Float[Array, "batch bands frames"], positions: Embedding, context: Context) -> Hidden:
        x = self.first(_with_neighbours(features.swapaxes(1, 2), stride=1), context.at("first"))
        return self.second(_with_neighbours(x, stride=2), context.at("second")) + _whole(positions, context)[None]


def _whole(table: Embedding, context: Context) -> Float[Array, "count width"]:
    return table(jnp.arange(table.weight.get_value().shape[0], dtype=jnp.int32), context)


def _with_neighbours(x: Float[Array, "batch frames channels"], stride: int) -> Float[Array, "batch kept inputs"]:
    frames, padded = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    taps = [jax.lax.slice_in_dim(padded, tap, tap + frames, stride, axis=1) for tap in range(3)]
    return jax.lax.collapse(jnp.stack(taps, -1), 2)


def _bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """The weight of each old sample in each new one. Past an edge, the last sample repeats."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    nearby = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(centres[:, None] - nearby)
    kernel = np.where(d <= 1, ((_CUBIC + 2) * d - (_CUBIC + 3)) * d**2 + 1, _CUBIC * (((d - 5) * d + 8) * d - 4))
    weights = np.zeros((new, old), np.float32)
    np.add.at(weights, (np.arange(new)[:, None], nearby.clip(0, old - 1)), kernel)
    return weights
