"""What a family declares, so that one forward pass, loader, quantizer and exporter serve them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Float

from jaxformers.errors import InputError, check_choice, check_integer, check_number
from jaxformers.layers.specs import AttentionSpec, BlockSpec, DeltaNetSpec, FeedForwardSpec, NormSpec, Order, StackSpec
from jaxformers.models.config import ACTIVATION_NAMES, SHARED_KEYS, Config, parse_config
from jaxformers.models.heads import LanguageHead, SequenceHead

GLOBAL, LOCAL, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

Names = Mapping[str, str | tuple[str, ...]]
"""Our module paths to PyTorch's, with `{}` for a layer's number. A tuple is joined into one matrix.

A path that ends in ", gated" or ", experts" holds in place of the plain one for such a layer. An expert's number fills
a second `{}`. A path may also name one tensor, and not a module.
"""


def usual_attention(config: Config, **changes: Any) -> AttentionSpec:
    """What most families make of a config, with a family's own `changes`. So are the next three."""
    heads = config.num_attention_heads
    kv_heads, depth = config.num_key_value_heads or heads, config.head_dim or config.hidden_size // heads
    usual: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "depth": depth, "scale": depth**-0.5}
    usual["dropout"] = config.attention_dropout
    return AttentionSpec(**usual | changes)


def usual_feed_forward(config: Config, **changes: Any) -> FeedForwardSpec:
    usual: dict[str, Any] = {"inner": config.intermediate_size, "activation": ACTIVATION_NAMES[config.hidden_act]}
    return FeedForwardSpec(**usual | changes)


def usual_block(config: Config, mixer: AttentionSpec | DeltaNetSpec, order: Order, **changes: Any) -> BlockSpec:
    usual: dict[str, Any] = {
        "feed_forward": usual_feed_forward(config),
        "norm": NormSpec(config.layer_norm_eps),
        "attended_dropout": config.hidden_dropout,
        "fed_dropout": config.hidden_dropout,
    }
    return BlockSpec(mixer=mixer, order=order, **usual | changes)


def usual_stack(config: Config, blocks: list[BlockSpec], **changes: Any) -> StackSpec:
    usual: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "learned_positions": config.max_position_embeddings,
        "segments": config.type_vocab_size,
        "types_are_words": config.types_are_words,
        "dropout": config.embedding_dropout,
        "norm": blocks[0].norm,
        "schedule": tuple(range(len(blocks))),
    }
    return StackSpec(blocks=tuple(blocks), **usual | changes)


def switch(config: Config, key: str, default: bool = False) -> bool:
    """A key of config.json that is true or false."""
    value = config.to_dict().get(key, default)
    check_choice(key, value, (True, False))
    return bool(value)


def size(config: Config, key: str, default: int, least: int = 1, most: int = 2**18) -> int:
    return check_integer(key, config.to_dict().get(key, default), least, most)


def positive(config: Config, key: str, default: float) -> float:
    return check_number(key, config.to_dict().get(key, default), above=0)


def local_layers(config: Config, by_default: Callable[[int], bool], kind: str = LOCAL) -> list[bool]:
    """Whether each layer is of that `kind`, and not global: by `layer_types`, or else by the family's own rule."""
    layers, kinds = config.num_hidden_layers, config.to_dict().get("layer_types")
    if not kinds:
        return [by_default(layer) for layer in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {GLOBAL, kind}:
        raise InputError(f"layer_types must give {GLOBAL!r} or {kind!r} for each of the {layers} layers.")
    return [one == kind for one in kinds]


def first_layer_types(given: dict[str, Any]) -> dict[str, Any]:
    """A `tidy` for a config whose layers have been cut."""
    kinds, layers = given.get("layer_types"), given.get("num_hidden_layers")
    return given | {"layer_types": kinds[:layers]} if isinstance(kinds, list) and isinstance(layers, int) else given


TEXT_PREFIX = {r"^(model\.)?language_model\.": ""}
"""The `renames` of a text model that lies beside a vision tower."""


def text_part(model_type: str, classes: Mapping[str, str]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """For `part_of`. `classes` gives the text model's class for each of the whole's."""

    def take(whole: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(text := whole.get("text_config") or {}, dict):
            raise InputError("text_config must be a JSON object.")
        shared = (
            "bos_token_id",
            "eos_token_id",
            "id2label",
            "problem_type",
            "quantization_config",
            "sentence_transformers",
        )
        weaker = {key: whole[key] for key in ("tie_word_embeddings", "pad_token_id") if whole.get(key) is not None}
        stronger = {key: whole[key] for key in shared if whole.get(key) is not None}
        named = [classes[name] for name in whole.get("architectures") or () if name in classes]
        return weaker | text | stronger | {"model_type": model_type, "architectures": named}

    return take


class Draw(NamedTuple):
    """How a new matrix is filled: from a normal distribution with this deviation."""

    spread: float | Float[np.ndarray, "outputs 1"]
    cutoff: float | None = None
    """In deviations, if the distribution is truncated."""
    zero_row: int | None = None
    mean: float | Float[np.ndarray, "outputs inputs"] = 0.0


def usual_draw(config: Config, path: str) -> Draw:
    """transformers' rule, in which a word table's row for padding starts at zero."""
    return Draw(config.initializer_range, zero_row=config.pad_token_id if path == "backbone.words.weight" else None)


@dataclass(frozen=True)
class HeadSpec:
    torch_class: str
    """Empty if transformers has no such class."""
    build: Callable[[Config], nnx.Module | None]
    names: Names
    """Paths inside the head. One that ends in `weight` or `bias` names that single tensor."""
    needs_pooler: bool = False
    pretrained: tuple[str, ...] = ()
    """Modules that the family's heads have in common. A new head takes them from the checkpoint, if it has them."""
    tied_by_tensors: bool = False
    """Whether a checkpoint with no output table is tied, whatever its config says."""
    bias_is_buffer: bool = False
    """Whether PyTorch stores the bias as one row, and takes it for zero if it is absent."""


def encoder_head(torch_class: str = "") -> HeadSpec:
    """An encoder-decoder's first half, with nothing on top."""
    return HeadSpec(torch_class, lambda config: None, {})


def plain_language_head(torch_class: str, table: str = "lm_head") -> HeadSpec:
    """A product with the output table, and no bias."""
    return HeadSpec(torch_class, lambda config: LanguageHead(config, bias=False), {"decoder": table})


def last_token_head(torch_class: str, classifier: str = "score") -> HeadSpec:
    """A decoder's classifier of whole texts."""
    return HeadSpec(torch_class, lambda config: SequenceHead(config, "last"), {"classifier": classifier})


class Decoder(NamedTuple):
    """An encoder-decoder's second stack."""

    describe: Callable[[Config], StackSpec]
    names: Names
    layers_key: str
    needs_ids: bool = True
    """Otherwise, a call without decoder_input_ids gives it the input, shifted right."""


class Whole(NamedTuple):
    """How the config of a model with two towers holds the image tower's."""

    take: Callable[[Mapping[str, Any]], dict[str, Any]]
    join: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]
    """From the text model's config and the tower's."""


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
    """`Config` fields that no single key holds. It sees the config once its `keys` have been checked."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    other_keys: tuple[str, ...] = ()
    """Keys that only this family has, which `describe` reads and checks itself."""
    tidy: Callable[[dict[str, Any]], dict[str, Any]] = lambda given: given
    """Mends keys that an override of another has left behind."""
    part_of: Mapping[str, Callable[[Mapping[str, Any]], dict[str, Any]]] = field(default_factory=dict)
    """The `model_type` of each larger model that holds this one, and how to take this one's config from it."""
    tower_of: Mapping[str, Whole] = field(default_factory=dict)
    """The `model_type` of each model that has this one as its image tower, beside a text model."""
    reads: Literal["input_ids", "input_features", "pixel_values"] = "input_ids"
    describe: Callable[[Config], StackSpec]
    names: Names
    decoder: Decoder | None = None
    layer_numbers: Callable[[Config, int], tuple[int, ...]] = lambda config, block: (block,)
    """What fills the `{}` in PyTorch's names for a block."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names that PyTorch has for a module, each with the one that `names` or a head uses."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns in the names of stored tensors, each with what takes its place."""
    cuts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Modules that some files hold as one, and their equal parts. With a `{}`, the first axis counts experts."""
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Tensors to which PyTorch gives more or fewer leading axes of size 1, each with its number of axes there."""
    absent: str = ""
    """A pattern for the parts of joined tensors that PyTorch lacks. They are zeros here, and must change nothing."""
    live_names: Mapping[str, str] = field(default_factory=dict)
    """Where transformers' modules have other names than their files do, the opposite of `renames`."""
    always_prefixed: bool = False
    draw: Callable[[Config, str], Draw] = usual_draw
    """How transformers starts the matrix at a path."""
    transposed: bool = False
    """Whether the blocks' matrices are stored [inputs, outputs]."""
    qkv_by_head: bool = False
    """Whether PyTorch orders its one matrix of queries, keys and values as we do."""
    heads: Mapping[str, HeadSpec]
    leftovers: str
    """A pattern for stored tensors that are no weights, or belong to heads that are not implemented."""
    fits_turbo_npz: bool = False
    """Whether TurboTransformers' file can hold the backbone."""
    overflows_float16: bool = False
    """Whether its activations pass 65,504."""
    control_codes: tuple[str, ...] = ()
    """Words that the model expects one of at the start of a prompt."""

    def read_config(self, given: Mapping[str, Any]) -> Config:
        for key, value in {**self.fixed, "quantization_config": None}.items():
            if given.get(key, value) not in (value, None) and (value or given[key]):
                raise InputError(f"{key}={given[key]!r} is not supported. Only {value!r} is implemented.")
        given = self.tidy({**self.defaults, **given})
        config = parse_config(given, {**SHARED_KEYS, **self.keys})
        config = replace(config, **self.derive(given))
        if self.decoder is not None:
            start = check_integer("decoder_start_token_id", given["decoder_start_token_id"], 0, config.vocab_size - 1)
            config = replace(config, decoder_start_token_id=start)
        self.stacks(config)  # Which refuses what it cannot follow.
        return config

    def stacks(self, config: Config) -> list[StackSpec]:
        return [part.describe(config) for part in (self, self.decoder) if part is not None]

    @property
    def needs_decoder_ids(self) -> bool:
        return self.decoder is not None and self.decoder.needs_ids

    @property
    def shares_words(self) -> bool:
        """Whether two stacks read the word table, which PyTorch then has under three names."""
        return self.decoder is not None and self.reads == "input_ids"
