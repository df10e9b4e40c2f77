"""Calibration rows on their way through a model, a block at a time, so that one compiled block serves them all."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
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


def batches_of(rows: Rows, model: Model) -> list[Packed]:
    return [batch.packed for batch in pack(rows, model.config.max_length, full_lines_only=True)]


@jax.jit
def begin(shell: Model, packed: Packed) -> Flow:
    context, tokens = Context(shell.implementation, shell.mesh), packed.tokens()
    stack = shell.backbone
    return Flow(stack.embed(tokens, stack.words, context), stack.places(tokens, None, context))


@jax.jit
def begin_decoder(shell: Model, packed: Packed, last_output: Hidden) -> Flow:
    """Each text is its own target."""
    context, (_, stack) = Context(shell.implementation, shell.mesh), last_stack(shell)
    tokens = packed.tokens().shifted(shell.config.decoder_start_token_id or 0)
    places = stack.places(tokens, None, context)._replace(source_mask=tokens.source_mask(tokens.rows))
    return Flow(stack.embed(tokens, shell.backbone.words, context), places, shell.backbone.finish(last_output, context))


def through(shell: Model, block: Block, flow: Flow, hooks: Mapping[str, Hook] | None = None) -> Hidden:
    context, source = Context(shell.implementation, shell.mesh, hooks=hooks), None
    if block.cross_attention is not None and flow.encoded is not None:
        source = block.cross_attention.read(flow.encoded, context.at("cross_attention"))
    return block(flow.x, flow.places, None, context, source)[0]
