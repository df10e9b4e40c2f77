"""A user's padded batch, checked and turned into `Tokens`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformers.errors import InputError, TextTooLong
from jaxformers.kernels.checks import as_integers, check_range, is_traced
from jaxformers.layers.cache import Cache
from jaxformers.layers.specs import FramesSpec, PatchesSpec
from jaxformers.layers.tokens import Tokens
from jaxformers.models.config import Config
from jaxformers.models.parts import Parts, argument_of
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.programs.program import is_eager

_TEXT_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")


class Inputs(NamedTuple):
    ids: Array
    real: Array
    types: Array | None
    positions: Array | None
    embeds: Array | None
    decoder: "Inputs | None" = None
    media: Array | None = None


def id_limits(config: Config) -> dict[str, tuple[int, str]]:
    """For each kind of id, how many there are and what that number is called."""
    vocabulary = (config.vocab_size, "the vocabulary size")
    segments = (2**16 if config.ignores_types else max(config.type_vocab_size, 1), "the number of segments")
    return {
        "input_ids": vocabulary,
        "token_type_ids": vocabulary if config.types_are_words else segments,
        "position_ids": (config.max_position_embeddings, "the number of positions"),
    }


def too_long(what: str, length: int, limit: int) -> TextTooLong:
    return TextTooLong(
        f"{what} has {length} tokens, but the model's limit is {limit}. Shorten it, or cut it into windows."
    )


def check_call(
    model: Parts, texts: tuple[Any, ...], media: Mapping[str, Any], decoder: tuple[Any, Any], cache: Cache | None = None
) -> tuple[Inputs, bool]:
    """A call's inputs, and whether they are one row without a batch axis. `texts` are the `_TEXT_ARGUMENTS`."""
    spec, name = model.backbone.spec.media, argument_of(model)
    given = {**dict(zip(_TEXT_ARGUMENTS, texts, strict=True)), **media}
    # Whisper's processor in transformers may give a mask, which its model does not read either.
    known = _TEXT_ARGUMENTS if spec is None else (name, *["attention_mask"] * (model.decoder is not None))
    if other := next((key for key, value in given.items() if value is not None and key not in known), None):
        raise InputError(f"This {model.config.model_type} model takes {name}, not {other}.")
    if spec is None:
        ids, mask, types, positions, embeds = texts
        inputs = _check_texts(model.config, ids, mask, types, positions, embeds, cache)
        one_row = ids is not None and as_integers("input_ids", ids).ndim == 1
    else:
        values = check_media(spec, media[name])
        one_row = values.ndim == len(spec.shape)
        inputs = media_inputs(spec, values[None] if one_row else values)
    return _with_decoder_inputs(model, inputs, *decoder), one_row


def check_media(spec: PatchesSpec | FramesSpec, given: Any) -> Any:
    name, mend = spec.argument, "jf.load_processor makes them."
    if given is None:
        raise InputError(f"Pass {name}. {mend}")
    try:
        values = given if isinstance(given, jax.Array) else np.asarray(given)
    except ValueError:
        raise InputError(f"The rows of {name} differ in shape. {mend}") from None
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise InputError(f"{name} must be floats, not {values.dtype}. {mend}")
    own = values.shape[-len(spec.shape) :]
    if isinstance(spec, PatchesSpec) and spec.interpolates:
        fits, wanted = own[:1] == spec.shape[:1] and min(own[1:], default=0) >= spec.patch, (spec.channels, "y", "x")
    else:
        fits, wanted = own == spec.shape, spec.shape  # type: ignore[assignment]
    if not fits or values.ndim - len(spec.shape) not in (0, 1):
        raise InputError(f"{name} has shape {values.shape}. Give [batch, {', '.join(map(str, wanted))}]. {mend}")
    return values.astype(np.float32)


def media_inputs(spec: PatchesSpec | FramesSpec, values: Any) -> Inputs:
    xp: Any = jnp if is_traced(values) else np
    shape = (values.shape[0], spec.tokens(values.shape))
    return Inputs(xp.zeros(shape, np.int32), xp.ones(shape, bool), None, None, None, media=values)


def _check_texts(
    config: Config,
    input_ids: Any,
    mask: Any,
    types: Any = None,
    positions: Any = None,
    embeds: Any = None,
    cache: Cache | None = None,
    *,
    prefix: str = "",
) -> Inputs:
    """Raise for whatever can be seen to be wrong: shapes always, and values unless they are traced.

    `prefix` is what the call puts before the arguments' names, for the messages.
    """
    if (input_ids is None) == (embeds is None):
        raise InputError("Pass either input_ids or inputs_embeds.")
    if embeds is not None:
        embeds = jnp.asarray(embeds, jnp.float32)
        width = config.embedding_size or config.hidden_size
        if embeds.ndim != 3 or embeds.shape[-1] != width:
            raise InputError(f"inputs_embeds is {embeds.shape}. Give [batch, length, {width}].")
        input_ids = np.zeros(embeds.shape[:2], np.int32)
    given = {"input_ids": input_ids, "token_type_ids": types, "position_ids": positions}
    ids = {name: as_integers(prefix + name, values) for name, values in given.items() if values is not None}
    shape = ids["input_ids"].shape
    if len(shape) not in (1, 2) or shape[-1] == 0:
        raise InputError(f"{prefix}input_ids has shape {shape}. Give [batch, length], with a length of at least 1.")
    real = _check_mask(f"{prefix}attention_mask", mask, shape)

    for name, values in ids.items():
        if values.shape not in (shape, shape[-1:], (1, shape[-1])):
            raise InputError(f"{name} has shape {values.shape}, but input_ids has {shape}. Make them equal.")
        check_range(prefix + name, values, *id_limits(config)[name], where=real)
    _check_room(config, real, cache, counts_positions=positions is None)

    def full(values: Any) -> Any:
        library = jnp if is_traced(values) else np  # Eagerly, JAX would compile a program for each new length.
        return None if values is None else library.broadcast_to(values.astype(np.int32), real.shape)

    return Inputs(full(ids["input_ids"]), real, full(ids.get("token_type_ids")), full(ids.get("position_ids")), embeds)


def _with_decoder_inputs(model: Parts, inputs: Inputs, ids: Any, mask: Any) -> Inputs:
    config = model.config
    if ids is None and mask is not None:
        raise InputError("decoder_attention_mask needs decoder_input_ids.")
    if ids is None:
        needed = ARCHITECTURES[config.model_type].needs_decoder_ids or inputs.embeds is not None
        if model.decoder is not None and needed:
            raise InputError(
                f"This {config.model_type} model needs decoder_input_ids, which begin with its start token, "
                f'{config.decoder_start_token_id}. For the encoder alone, load it with head="encoder".'
            )
        return inputs
    if not takes_decoder_inputs(model):
        raise InputError(f"A {config.model_type} model with head={model.head_name!r} takes no decoder_input_ids.")
    decoder = _check_texts(config, ids, mask, prefix="decoder_")
    if decoder.ids.shape[0] != inputs.ids.shape[0]:
        raise InputError(
            f"decoder_input_ids has {decoder.ids.shape[0]} rows, but the input has {inputs.ids.shape[0]}. "
            "Make them equal."
        )
    return inputs._replace(decoder=decoder)


def takes_decoder_inputs(model: Parts) -> bool:
    return model.decoder is not None and model.head_name in (None, "seq2seq-lm")


def _check_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Any:
    if mask is None:
        mask = np.ones(shape, bool)
    mask = jnp.asarray(mask) if is_traced(mask) else np.asarray(mask)
    if mask.shape != shape:
        raise InputError(
            f"{name} has shape {mask.shape}, but the input has {shape}. Make them equal; "
            "with a cache, the mask covers the new tokens only."
        )
    if not is_traced(mask) and (other := mask[(mask != 0) & (mask != 1)]).size:
        raise InputError(f"{name} holds {other[0]}. Use 1 for real tokens and 0 for padding.")
    return mask.astype(bool).reshape(-1, shape[-1])


def _check_room(config: Config, real: Any, cache: Cache | None, counts_positions: bool) -> None:
    held: Any = 0
    if cache is not None:
        if not isinstance(cache, Cache) or len(cache.layers) != config.num_hidden_layers:
            raise InputError("cache must come from this model's init_cache, or from its last output.")
        if len(held := cache.lengths) != len(real):
            raise InputError(f"The cache has {len(held)} rows, but the input has {len(real)}. Make them equal.")
    if is_traced(real, held):
        return
    longest = int((np.asarray(held) + real.sum(-1)).max(initial=0))
    if counts_positions and longest > config.max_length:
        raise too_long("A row", longest, config.max_length)
    if cache is not None and longest > cache.capacity:
        raise InputError(
            f"A row has {longest} tokens, but the cache holds {cache.capacity}. Give init_cache a greater length."
        )


def to_tokens(config: Config, inputs: Inputs, cache: Cache | None) -> Tokens:
    xp: Any = np if is_eager() else jnp  # NumPy compiles nothing for a new length.
    ids, real, types, positions = jax.tree.map(xp.asarray, inputs[:4])
    rows = xp.where(real, xp.arange(real.shape[0], dtype=np.int32)[:, None], -1)
    # Counting real tokens only makes padding, on either side, change nothing.
    indices = xp.cumsum(real, -1, dtype=np.int32) - 1
    if cache is not None:
        indices += xp.asarray(cache.lengths)[:, None]
    positions = indices + config.first_position if positions is None else positions

    if inputs.media is not None:
        tokens = Tokens(ids, positions, rows, indices, real.shape[0], one_row=True, media=xp.asarray(inputs.media))
        return jax.device_put(tokens) if xp is np else tokens

    outside = xp.zeros_like(real) if cache is None else indices >= cache.capacity
    for values, (limit, _) in zip((ids, types, positions), id_limits(config).values(), strict=True):
        if values is not None:
            outside |= (values < 0) | (values >= limit)
    embeds = None if inputs.embeds is None else jnp.where(real[..., None], inputs.embeds, 0)
    tokens = Tokens(ids, positions, rows, indices, real.shape[0], types, embeds, (outside & real).any(-1), one_row=True)
    return jax.device_put(tokens) if xp is np else tokens
