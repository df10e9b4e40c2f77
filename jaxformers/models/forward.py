"""The one way into a model. Calls, runners, the decoding loop, training, calibration and probing all use `run`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from jaxformers.kernels.compute_type import compute_type
from jaxformers.layers.block import Hidden
from jaxformers.layers.cache import LayerCache, empty_layer
from jaxformers.layers.context import Context, Hook, module_name
from jaxformers.layers.pooling import pool, pool_at
from jaxformers.layers.sharding import heads_spec
from jaxformers.layers.tokens import Tokens
from jaxformers.models.heads import Features

if TYPE_CHECKING:
    from jaxformers.models.model import Model


class Pass(NamedTuple):
    """All that a pass can give. Whatever a compiled caller leaves unread, XLA does not compute."""

    hidden: Hidden
    selected: Float[Array, "rows width"]
    """One vector for each row, by the pooling that `select` names, or else its first token's."""
    pooled: Float[Array, "rows width"] | None
    """The pooler's output for `selected`, or the state at the family's own token."""
    outputs: dict[str, Array]
    """The head's, under the names that `Output` has for them."""
    cache: tuple[LayerCache, ...]
    """The keys and values of each step: the given cache with the tokens' own written in, or else those alone."""


def run(
    model: "Model",
    tokens: Tokens,
    *,
    cache: Sequence[LayerCache] | None = None,
    select: str | None = None,
    key: Array | None = None,
    hooks: Mapping[str, Hook] | None = None,
    compute: str | None = None,
) -> Pass:
    """Run `model` on `tokens`.

    Args:
        select: A pooling, for a caller that wants hidden states and not the head's outputs.
        key: Turns dropout on.
        hooks: Functions of the activations that `activation_points` names.
        compute: The type of activations, if not the one that suits this platform.
    """
    context = Context(model.implementation, model.mesh, compute or _compute_type(model), key, hooks)
    stack = model.backbone
    hidden, present = stack(tokens, cache, context.at("backbone"))
    selected = pool(hidden, tokens.rows, tokens.row_count, select or "first")
    pooled = None if stack.pooler is None else stack.pooler(selected, context.at("backbone.pooler"))
    if stack.spec.pooled_token is not None and tokens.embeds is None:
        pooled = pool_at(hidden, tokens, stack.spec.pooled_token)
    outputs = {}
    if model.head is not None and select is None:
        outputs = model.head(Features(hidden, pooled, tokens, stack.words), context.at("head"))
    return Pass(hidden, selected, pooled, outputs, present)


def word_logits(
    model: "Model",
    hidden: Float[Array, "*rows width"],
    *,
    finished: bool = True,
    hooks: Mapping[str, Hook] | None = None,
) -> Float[Array, "*rows vocab"]:
    """A language head's logits for chosen hidden states, which spares the rest of them.

    With `finished=False`, `hidden` is a block's output, which still needs whatever follows the last block.
    """
    context = Context(model.implementation, model.mesh, hooks=hooks)
    if not finished:
        hidden = model.backbone.finish(hidden, context)
    return model.head.score(hidden, model.backbone.words, context.at("head"))


def empty_cache(model: "Model", lines: int, slots: int) -> tuple[LayerCache, ...]:
    sharding = NamedSharding(model.mesh, heads_spec(model.mesh, lines)) if model.mesh else None
    attentions = [block.attention for block in model.backbone.spec.steps]
    dtype = _compute_type(model)
    return tuple(empty_layer((lines, slots, spec.kv_heads, spec.depth), dtype, sharding) for spec in attentions)


def cache_bytes_per_token(model: "Model") -> int:
    values = sum(2 * block.attention.kv_heads * block.attention.depth for block in model.backbone.spec.steps)
    return values * (4 if _compute_type(model) == "float32" else 2)


def _compute_type(model: "Model") -> str:
    # Not `model.dtype`: training may round the blocks' matrices and leave the word table as it is.
    weight = model.backbone.blocks[0].attention.qkv.weight.get_value()
    return compute_type(str(weight.dtype), model.implementation)


def activation_points(model: "Model") -> list[str]:
    """Every activation that a hook can reach: the way to a module, then one of its `points`."""
    return [
        f"{name}.{point}"
        for path, module in nnx.iter_modules(model)
        for name in names_at_run(model, module_name(path))
        for point in getattr(module, "points", ())
    ]


def names_at_run(model: "Model", path: str) -> list[str]:
    """What a stored module is called each time that it runs. A block is named by its step in the schedule."""
    if not path.startswith("backbone.blocks."):
        return [path]
    block, dot, inner = path.removeprefix("backbone.blocks.").partition(".")
    schedule = model.backbone.spec.schedule
    return [f"backbone.blocks.{step}{dot}{inner}" for step, index in enumerate(schedule) if index == int(block)]
