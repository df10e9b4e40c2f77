"""Reading and changing named activations, through the hooks that every forward pass offers."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxformers.errors import InputError
from jaxformers.inspection.captured import Captured
from jaxformers.layers.context import Watch
from jaxformers.models.forward import activation_points, word_logits
from jaxformers.models.heads import LanguageHead
from jaxformers.models.inputs import check_call
from jaxformers.models.model import Model, Output, Wanted, image_tower, run_padded, with_automatic_axes
from jaxformers.models.patterns import matching
from jaxformers.models.replacements import Replacement, replaced, replacements_by_name
from jaxformers.models.weights import check_model


def activation_names(model: Model, pattern: str = "*") -> list[str]:
    """The activations that `probe` can reach: all, or those whose names end in `pattern`, with `*` for anything.

    >>> jf.inspection.activation_names(jf.load("distilbert/distilgpt2"), "blocks.0.attention.w*")
    ['backbone.blocks.0.attention.weights']
    """
    check_model(model)
    return matching(pattern, activation_points(model), "activation")


def probe(
    model: Model,
    input_ids: Int[ArrayLike, "batch length"] | None = None,
    attention_mask: Shaped[ArrayLike, "batch length"] | None = None,
    token_type_ids: Int[ArrayLike, "batch length"] | None = None,
    position_ids: Int[ArrayLike, "batch length"] | None = None,
    *,
    inputs_embeds: Float[ArrayLike, "batch length width"] | None = None,
    input_features: Float[ArrayLike, "batch bands frames"] | None = None,
    pixel_values: Float[ArrayLike, "batch channels y x"] | None = None,
    decoder_input_ids: Int[ArrayLike, "batch target"] | None = None,
    decoder_attention_mask: Shaped[ArrayLike, "batch target"] | None = None,
    key: Array | None = None,
    capture: str | Iterable[str] = (),
    replace: Mapping[str, Replacement] | None = None,
) -> tuple[Output, dict[str, Array]]:
    """Call `model`, and return its output and the captured activations. Pure, and jittable.

    The activations are a dict by full name. A shorter name or a pattern that matches only one reads it too.

    Args:
        capture: Names or patterns, as `activation_names` takes. An activation is captured after any replacement.
        replace: For each name or pattern, a value that broadcasts to the activation, or a function of it.

    >>> model, silence = jf.load("distilbert/distilgpt2"), lambda heads: heads.at[..., 7, :].set(0)
    >>> out, seen = jf.inspection.probe(
    ...     model, [[464, 3616]], capture="attention.weights", replace={"blocks.3.attention.heads": silence}
    ... )
    >>> seen["blocks.4.attention.weights"].shape
    (1, 12, 2, 2)
    """
    check_model(model)
    model = model if pixel_values is None else image_tower(model)
    names = activation_names(model)
    captured = matching(capture, names, "activation")
    changes = replacements_by_name(replace, names)
    texts = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
    media = {"input_features": input_features, "pixel_values": pixel_values}
    inputs, one_row = check_call(model, texts, media, (decoder_input_ids, decoder_attention_mask))
    wanted = Wanted(one_row=one_row)

    def hooked(model: Model, inputs: Any, key: Array | None) -> tuple[Output, list[Array]]:
        watches = {name: Watch() for name in (*captured, *changes)}

        def change(name: str, x: Array) -> Array:
            return watches[name](replaced(name, x, changes[name]))

        hooks: dict[str, Any] = {**watches, **{name: functools.partial(change, name) for name in changes}}
        output = run_padded(model, inputs, key=key, wanted=wanted, hooks=hooks)
        return output, [watches[name].value for name in captured]

    output, activations = with_automatic_axes(hooked, model, inputs, key)
    return output, Captured(zip(captured, activations, strict=True))


def logit_lens(model: Model, hidden: Float[ArrayLike, "*rows width"]) -> Float[Array, "*rows vocab"]:
    """The logits that a language model would give if `hidden` were the output of its last block.

    A decoder's last hidden state has been through the final norm already. The lens sees that, and does not repeat it.

    >>> model = jf.load("distilbert/distilgpt2")
    >>> _, seen = jf.inspection.probe(model, [[464, 3616]], capture="blocks.5.output")
    >>> jf.inspection.logit_lens(model, seen["blocks.5.output"]).shape
    (1, 2, 50257)
    """
    check_model(model)
    if not isinstance(model.head, LanguageHead):
        raise InputError(
            f"The model has head={model.head_name!r}. The lens needs 'causal-lm', 'masked-lm' or 'seq2seq-lm'."
        )
    hidden = jnp.asarray(hidden, jnp.float32)
    if hidden.shape[-1:] != (model.config.hidden_size,):
        raise InputError(f"hidden has shape {hidden.shape}. Give [..., {model.config.hidden_size}].")

    return with_automatic_axes(functools.partial(word_logits, finished=False), model, hidden)
