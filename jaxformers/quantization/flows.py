"""Calibration rows on their way through a model, a block at a time, so that one compiled block serves them all."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxformers.batching.packing import Packed, pack
from jaxformers.batching.rows import Rows
from jaxformers.layers.block import Block
from jaxformers.layers.context import Context, Hook, module_name
from jaxformers.layers.linear import Linear
from jaxformers.layers.tokens import Hidden, Places
from jaxformers.models.forward import last_stack, stacks
from jaxformers.models.model import Model
from jaxformers.models.weights import copy_model


class Samples(NamedTuple):
    """What a model is calibrated on."""

    rows: Rows | None
    media: Sequence[np.ndarray] = ()
    """Images, or spectrograms."""


class Flow(NamedTuple):
    """One batch, between two blocks."""

    x: Hidden
    places: Places
    encoded: Hidden | None = None


def shell_of(model: Model) -> Model:
    """The model without its blocks."""
    shell = copy_model(model)
    for stack in stacks(shell).values():
        stack.blocks = nnx.List([])
    return shell


def products_of(module: nnx.Module) -> dict[str, Linear]:
    """Those that may be rounded, by the paths of their weights."""
    layers = {module_name((*path, "weight")): layer for path, layer in nnx.iter_modules(module)}
    return {path: layer for path, layer in layers.items() if isinstance(layer, Linear) and not layer.exact}


def matrices_of(module: nnx.Module) -> dict[str, nnx.Param]:
    return {path: layer.weight for path, layer in products_of(module).items()}


def batches_of(samples: Samples, model: Model) -> list[tuple[Packed, Packed]]:
    """What the backbone reads, each with what a decoder does. A text is its own target."""
    texts = []
    if samples.rows is not None:
        texts = [one.packed for one in pack(samples.rows, model.config.max_length, full_lines_only=True)]
    if (spec := model.backbone.spec.media) is None:
        return list(zip(texts, texts, strict=True))
    media = [Packed.of_media(spec, one[None]) for one in samples.media]
    count = max(len(media), len(texts))
    return list(zip(*(itertools.islice(itertools.cycle(own), count) for own in (media, texts or media)), strict=True))


@jax.jit
def begin(shell: Model, packed: Packed) -> Flow:
    context, stack = Context(shell.implementation, shell.mesh), shell.backbone
    return Flow(*stack.begin(packed.tokens(), stack.words, None, None, context))


@jax.jit
def begin_decoder(shell: Model, batch: tuple[Packed, Packed], last_output: Hidden) -> Flow:
    context, (_, stack) = Context(shell.implementation, shell.mesh), last_stack(shell)
    source, target = batch
    tokens = target.tokens().shifted(shell.config.decoder_start_token_id or 0)
    # All the texts of a line attend to its one sound.
    reading = tokens if source.media is None else tokens._replace(rows=jnp.minimum(tokens.rows, 0))
    places = stack.places(tokens, None, context)._replace(source_mask=reading.source_mask(source.rows))
    return Flow(stack.embed(tokens, shell.backbone.words, context), places, shell.backbone.finish(last_output, context))


def through(shell: Model, block: Block, flow: Flow, hooks: Mapping[str, Hook] | None = None) -> Hidden:
    context, source = Context(shell.implementation, shell.mesh, hooks=hooks), None
    if block.cross_attention is not None and flow.encoded is not None:
        source = block.cross_attention.read(flow.encoded, context.at("cross_attention"))
    return block(flow.x, flow.places, None, context, source)[0]
