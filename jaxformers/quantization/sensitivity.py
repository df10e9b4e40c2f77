"""How much a small error in each product would change a model's answers, from one pass forward and one back.

For a language head, the slopes are those of the log-probability of words drawn from the model itself. Their squares
are the Fisher information, which turns an error's variance into a KL divergence. Other models count every
direction of their last hidden states alike.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.kernels.matrices.quantized import FULL, QuantizedMatrix
from jaxformers.layers.block import Block
from jaxformers.layers.context import Context, Hook
from jaxformers.layers.linear import Linear
from jaxformers.layers.stack import Stack
from jaxformers.layers.tokens import Hidden
from jaxformers.models.forward import last_stack, word_logits
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model
from jaxformers.models.weights import with_weights
from jaxformers.quantization.flows import (
    Flow,
    Samples,
    batches_of,
    begin,
    begin_decoder,
    matrices_of,
    products_of,
    shell_of,
    through,
)


class Sensitivity(NamedTuple):
    """Sums over tokens, for one product."""

    moments: Float[Array, "inputs inputs"]
    """Of the inputs less their center, each token weighted by its squared slopes (Kim et al., 2025)."""
    squared_slopes: Float[Array, " outputs"]


class _Slopes(NamedTuple):
    x: Hidden
    encoded: Hidden | None


def sensitivities(model: Model, samples: Samples) -> Iterator[tuple[str, Sensitivity]]:
    """For each matrix of a quantized model's blocks, with its path. Only one block's are held at a time."""
    shell, batches = shell_of(model), batches_of(samples, model)
    trail = _forward(shell, model.backbone, [begin(shell, source) for source, _ in batches])
    if model.decoder is None:
        yield from _backward(shell, "backbone", model.backbone, trail, _last_slopes(shell, trail.pop()))
        return
    encoded = [flow.x for flow in trail.pop()]
    targets = _forward(shell, model.decoder, list(map(functools.partial(begin_decoder, shell), batches, encoded)))
    slopes = _last_slopes(shell, targets.pop())
    yield from _backward(shell, "decoder", model.decoder, targets, slopes)
    slopes = [_before_finish(shell, x, own.encoded) for x, own in zip(encoded, slopes, strict=True)]
    yield from _backward(shell, "backbone", model.backbone, trail, slopes)


def _forward(shell: Model, stack: Stack, flows: list[Flow]) -> list[list[Flow]]:
    """The batches before each step, and after the last."""
    trail = [flows]
    for index in stack.spec.schedule:
        trail.append([flow._replace(x=_through(shell, stack.blocks[index], flow)) for flow in trail[-1]])
    return trail


_through = jax.jit(through)


def _backward(
    shell: Model, name: str, stack: Stack, trail: list[list[Flow]], slopes: list[_Slopes]
) -> Iterator[tuple[str, Sensitivity]]:
    """Uses up `trail`, and leaves in `slopes` those of the stack's inputs."""
    schedule = stack.spec.schedule
    totals: dict[int, dict[str, Sensitivity]] = {}
    for step, index in reversed(list(enumerate(schedule))):
        matrices = {path: weight.get_value() for path, weight in matrices_of(stack.blocks[index]).items()}
        centers = {path: matrix.center for path, matrix in matrices.items()}
        # XLA differentiates float products several times faster.
        block = with_weights(stack.blocks[index], {path: in_floats(matrix) for path, matrix in matrices.items()})
        if index not in totals:
            totals[index] = {path: _nothing(*matrix.shape) for path, matrix in matrices.items()}
        for batch, flow in enumerate(trail.pop()):
            found = _back(shell, block, centers, flow, slopes[batch], totals[index])
            slopes[batch], totals[index] = jax.block_until_ready(found)
        if index not in schedule[:step]:
            yield from ((f"{name}.blocks.{index}.{path}", total) for path, total in totals.pop(index).items())


@jax.jit
def in_floats(matrix: QuantizedMatrix) -> Float[Array, "outputs inputs"]:
    return matrix.take_rows(jnp.arange(matrix.shape[0]))


def _nothing(outputs: int, inputs: int) -> Sensitivity:
    return Sensitivity(jnp.zeros((inputs, inputs), jnp.float32), jnp.zeros(outputs, jnp.float32))


@functools.partial(jax.jit, donate_argnames="totals")
def _back(
    shell: Model, block: Block, centers: dict[str, Array], flow: Flow, after: _Slopes, totals: dict[str, Sensitivity]
) -> tuple[_Slopes, dict[str, Sensitivity]]:
    products = products_of(block)

    def nudged(x: Hidden, encoded: Hidden | None, nudges: dict[str, Array]) -> tuple[Hidden, dict[str, Array]]:
        inputs: dict[str, Array] = {}
        hooks: dict[str, Hook] = {}
        for path, nudge in nudges.items():
            hooks[path.removesuffix("weight") + "input"] = functools.partial(inputs.setdefault, path)
            hooks[_product_point(products[path], path)] = nudge.__add__
        return through(shell, block, Flow(x, flow.places, encoded), hooks), inputs

    def no_nudge(path: str, layer: Linear) -> Array:
        read = flow.encoded if ".kv." in path and flow.encoded is not None else flow.x
        outputs = layer.weight.get_value().shape[0]
        each = (block.feed_forward.spec.active, outputs // layer.experts) if layer.experts else (outputs,)
        return jnp.zeros((*read.shape[:2], *each), jnp.float32)

    zeros = {path: no_nudge(path, layer) for path, layer in products.items()}
    _, pull_back, inputs = jax.vjp(nudged, flow.x, flow.encoded, zeros, has_aux=True)
    to_x, to_encoded, to_products = pull_back(after.x)

    def added(path: str) -> Sensitivity:
        """Experts share their sums, as they do their center."""
        squares, experts = jnp.square(jax.lax.collapse(to_products[path], 0, -1)), products[path].experts or 1
        centred = jax.lax.collapse(inputs[path], 0, -1) - centers[path][None]
        weighted = centred * jnp.sqrt(squares.reshape(len(centred), -1).sum(1, keepdims=True))
        moments, slopes = jnp.dot(weighted.T, weighted, precision=FULL), jnp.tile(squares.sum(0) / experts, experts)
        return Sensitivity(totals[path].moments + moments, totals[path].squared_slopes + slopes)

    encoded = None if after.encoded is None else after.encoded + to_encoded
    return _Slopes(to_x, encoded), {path: added(path) for path in products}


def _product_point(layer: Linear, path: str) -> str:
    """Where a product can be reached before any activation."""
    is_activated = layer.activation != "identity"
    return "feed_forward.before_activation" if is_activated else path.removesuffix("weight") + "output"


def _last_slopes(shell: Model, flows: list[Flow]) -> list[_Slopes]:
    return [_last_slope(shell, flow, jax.random.key(seed)) for seed, flow in enumerate(flows)]


@jax.jit
def _last_slope(shell: Model, flow: Flow, key: Array) -> _Slopes:
    def score(x: Hidden) -> Array:
        if isinstance(shell.head, LanguageHead):
            logits = word_logits(shell, x, finished=False)
            drawn = jax.random.categorical(key, logits)
            return jnp.take_along_axis(jax.nn.log_softmax(logits), drawn[..., None], -1).sum()
        hidden = last_stack(shell)[1].finish(x, Context(shell.implementation, shell.mesh))
        return (hidden * jax.random.normal(key, hidden.shape, jnp.float32)).sum()

    slopes = jnp.where(flow.places.mask.query_rows[..., None] >= 0, jax.grad(score)(flow.x), 0)
    return _Slopes(slopes, None if flow.encoded is None else jnp.zeros_like(flow.encoded))


@jax.jit
def _before_finish(shell: Model, last_output: Hidden, slopes: Hidden) -> _Slopes:
    finish = functools.partial(shell.backbone.finish, context=Context(shell.implementation, shell.mesh))
    return _Slopes(jax.vjp(finish, last_output)[1](slopes)[0], None)
