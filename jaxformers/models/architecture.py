"""What a family declares, so that one forward pass, loader, quantizer and exporter serve them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flax import nnx

from jaxformers.errors import InputError
from jaxformers.layers.specs import AttentionSpec, BlockSpec, StackSpec
from jaxformers.models.config import ACTIVATION_NAMES, SHARED_KEYS, Config, parse_config

Names = Mapping[str, str | tuple[str, ...]]
"""Our module paths to PyTorch's, with `{}` for a layer's number. A tuple is joined into one matrix."""


def usual_attention(config: Config, **changes: Any) -> AttentionSpec:
    """What most families make of a config, with a family's own `changes`. So are the next two."""
    heads = config.num_attention_heads
    depth = config.hidden_size // heads
    usual: dict[str, Any] = {"heads": heads, "kv_heads": heads, "depth": depth, "scale": depth**-0.5}
    usual["dropout"] = config.attention_dropout
    return AttentionSpec(**usual | changes)


def usual_block(config: Config, attention: AttentionSpec, order: Literal["pre", "post"], **changes: Any) -> BlockSpec:
    usual: dict[str, Any] = {
        "inner": config.intermediate_size,
        "activation": ACTIVATION_NAMES[config.hidden_act],
        "epsilon": config.layer_norm_eps,
        "attended_dropout": config.hidden_dropout,
        "fed_dropout": config.hidden_dropout,
    }
    return BlockSpec(attention=attention, order=order, **usual | changes)


def usual_stack(config: Config, blocks: list[BlockSpec], **changes: Any) -> StackSpec:
    usual: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "learned_positions": config.max_position_embeddings,
        "segments": config.type_vocab_size,
        "types_are_words": config.types_are_words,
        "dropout": config.embedding_dropout,
        "epsilon": config.layer_norm_eps,
        "schedule": tuple(range(len(blocks))),
    }
    return StackSpec(blocks=tuple(blocks), **usual | changes)


class Draw(NamedTuple):
    """How a new matrix is filled: from a normal distribution with this deviation."""

    spread: float
    cutoff: float | None = None
    """In deviations, if the distribution is truncated."""
    zero_row: int | None = None


def usual_draw(config: Config, path: str) -> Draw:
    """transformers' rule, in which a word table's row for padding starts at zero."""
    return Draw(config.initializer_range, zero_row=config.pad_token_id if path == "backbone.words.weight" else None)


@dataclass(frozen=True)
class HeadSpec:
    torch_class: str
    build: Callable[[Config], nnx.Module]
    names: Names
    """Paths inside the head. One that ends in `weight` or `bias` names that single tensor."""
    needs_pooler: bool = False
    pretrained: tuple[str, ...] = ()
    """Modules that the family's heads have in common. A new head takes them from the checkpoint, if it has them."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    torch_class: str
    prefix: str
    """What PyTorch puts before the backbone's names when there is a head."""
    keys: Mapping[str, tuple[str, Any]]
    """Each `Config` field's key in config.json, and its default."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that would change the maths, with the one value that is implemented."""
    derive: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda given: {}
    """`Config` fields that no single key holds."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    other_keys: tuple[str, ...] = ()
    """Keys that only this family has, which `describe` reads and checks itself."""
    tidy: Callable[[dict[str, Any]], dict[str, Any]] = lambda given: given
    """Mends keys that an override of another has left behind."""
    part_of: Mapping[str, Callable[[Mapping[str, Any]], dict[str, Any]]] = field(default_factory=dict)
    """The `model_type` of each larger model that holds this one, and how to take this one's config from it."""
    describe: Callable[[Config], StackSpec]
    names: Names
    layer_numbers: Callable[[Config, int], tuple[int, ...]] = lambda config, block: (block,)
    """What fills the `{}` in PyTorch's names for a block."""
    always_prefixed: bool = False
    draw: Callable[[Config, str], Draw] = usual_draw
    """How transformers starts the matrix at a path."""
    transposed: bool = False
    """Whether the blocks' matrices are stored [inputs, outputs]."""
    heads: Mapping[str, HeadSpec]
    leftovers: str
    """A pattern for stored tensors that are no weights, or belong to heads that are not implemented."""
    fits_turbo_npz: bool = False
    """Whether TurboTransformers' file can hold the backbone."""
    control_codes: tuple[str, ...] = ()
    """Words that the model expects one of at the start of a prompt."""

    def read_config(self, given: Mapping[str, Any]) -> Config:
        for key, value in self.fixed.items():
            if given.get(key, value) not in (value, None) and (value or given[key]):
                raise InputError(f"{key}={given[key]!r} is not supported. Only {value!r} is implemented.")
        config = parse_config(self.tidy({**self.defaults, **given}), {**SHARED_KEYS, **self.keys}, **self.derive(given))
        self.describe(config)  # Which refuses what it cannot follow.
        return config
