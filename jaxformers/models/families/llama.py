"""Llama (Touvron et al., 2023), and Mistral, which adds a sliding window. SmolLM2 and TinyLlama are Llamas."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxformers.errors import check_choice, check_integer
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import Architecture, HeadSpec, switch, usual_attention, usual_block, usual_stack
from jaxformers.models.config import Config
from jaxformers.models.heads import LanguageHead, SequenceHead, TokenHead
from jaxformers.models.rotary_keys import ROTARY_KEYS, longest_row, read_rotary, rotary_settings


def _rotary(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = rotary_settings(given, given.get("rope_theta", 10000.0), given.get("partial_rotary_factor") or 1.0)
    check_choice("partial_rotary_factor", settings["partial_rotary_factor"], (1.0,))
    return settings


def llama_stack(
    config: Config, windows: Sequence[int | None], feed_forward_bias: bool = False, **attention: Any
) -> StackSpec:
    """`windows` has one for each layer, and `attention` is what a relative changes in its spec."""
    usual = usual_attention(config, causal=True, **attention)
    usual = dataclasses.replace(usual, rotary=read_rotary(_rotary(config.to_dict()), usual.depth))
    norms = {"rms_norm": True, "norm_bias": False}
    shared = {"gated": True, "feed_forward_bias": feed_forward_bias, **norms}
    blocks = [usual_block(config, dataclasses.replace(usual, window=window), "pre", **shared) for window in windows]
    return usual_stack(config, blocks, learned_positions=0, **norms)


def sliding_window(config: Config) -> int | None:
    window = config.to_dict().get("sliding_window", 4096)
    return None if window is None else check_integer("sliding_window", window, 1, 2**30)


def _describe_llama(config: Config) -> StackSpec:
    bias, windows = switch(config, "attention_bias"), [None] * config.num_hidden_layers
    return llama_stack(config, windows, switch(config, "mlp_bias"), bias=bias, out_bias=bias)


def _describe_mistral(config: Config) -> StackSpec:
    return llama_stack(config, [sliding_window(config)] * config.num_hidden_layers, bias=False, out_bias=False)


def like_llama(
    torch_name: str, describe: Callable[[Config], StackSpec], own_keys: tuple[str, ...], **defaults: Any
) -> Architecture:
    """`defaults` are transformers' for this family, where they are not Llama's."""
    usual: dict[str, Any] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "attention_dropout": 0.0,
        "classifier_dropout": 0.1,
        "tie_word_embeddings": False,
        "pad_token_id": None,
    }
    keys = {key: (key, defaults.get(key, default)) for key, default in usual.items()}
    always = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": usual["max_position_embeddings"]}
    return Architecture(
        torch_class=f"{torch_name}Model",
        prefix="model.",
        keys={**keys, "layer_norm_eps": ("rms_norm_eps", 1e-6)},
        defaults={key: defaults.get(key, default) for key, default in always.items()},
        other_keys=(*ROTARY_KEYS, *own_keys),
        fixed={"is_causal": True, "token_classification_bias": True, "per_layer_config": None},
        derive=lambda given: {"max_position_embeddings": longest_row(_rotary(given), given["max_position_embeddings"])},
        describe=describe,
        names={
            "words": "embed_tokens",
            "blocks.{}.attention_norm": "layers.{}.input_layernorm",
            "blocks.{}.attention.qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
            "blocks.{}.attention.query_norm": "layers.{}.self_attn.q_norm",
            "blocks.{}.attention.key_norm": "layers.{}.self_attn.k_norm",
            "blocks.{}.attention.out": "layers.{}.self_attn.o_proj",
            "blocks.{}.feed_forward_norm": "layers.{}.post_attention_layernorm",
            "blocks.{}.feed_forward.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
            "blocks.{}.feed_forward.down": "layers.{}.mlp.down_proj",
            "norm": "norm",
        },
        heads={
            "causal-lm": HeadSpec(
                f"{torch_name}ForCausalLM", lambda config: LanguageHead(config, bias=False), {"decoder": "lm_head"}
            ),
            "sequence-classification": HeadSpec(
                f"{torch_name}ForSequenceClassification",
                lambda config: SequenceHead(config, "last"),
                {"classifier": "score"},
            ),
            "token-classification": HeadSpec(f"{torch_name}ForTokenClassification", TokenHead, {"classifier": "score"}),
        },
        leftovers=r".*rotary_emb\.inv_freq",
    )


LLAMA = like_llama("Llama", _describe_llama, ("attention_bias", "mlp_bias"))
_MISTRAL_SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MISTRAL = dataclasses.replace(
    like_llama("Mistral", _describe_mistral, ("sliding_window",), **_MISTRAL_SIZES),
    fixed={**LLAMA.fixed, "layer_types": None},  # With these, transformers takes it for another family.
)
