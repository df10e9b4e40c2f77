"""What Llama and its many relatives have in common."""

from collections.abc import Callable
from typing import Any

from jaxformers.errors import check_integer
from jaxformers.layers.specs import AttentionSpec, BlockSpec, DeltaNetSpec, NormSpec, Order, StackSpec
from jaxformers.models.architecture import (
    Architecture,
    HeadSpec,
    last_token_head,
    plain_language_head,
    usual_attention,
    usual_block,
    usual_feed_forward,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.heads import TokenHead
from jaxformers.models.rotary_keys import ROTARY_KEYS, usual_rotary, usual_window


def rms_norm(config: Config, offset: float = 0.0) -> NormSpec:
    return NormSpec(config.layer_norm_eps, rms=True, bias=False, offset=offset)


def llama_attention(config: Config, bias: bool = False, **changes: Any) -> AttentionSpec:
    """With what a relative changes in it. So are the next two."""
    rotary = {} if "rotary" in changes else {"rotary": usual_rotary(config)}
    return usual_attention(config, **{"causal": True, "bias": bias, "out_bias": bias} | rotary | changes)


def llama_block(
    config: Config, mixer: AttentionSpec | DeltaNetSpec, order: Order = "pre", bias: bool = False, **changes: Any
) -> BlockSpec:
    feed_forward = usual_feed_forward(config, gated=True, bias=bias, out_bias=bias)
    return usual_block(config, mixer, order, **{"feed_forward": feed_forward, "norm": rms_norm(config)} | changes)


def llama_stack(config: Config, blocks: list[BlockSpec], **changes: Any) -> StackSpec:
    return usual_stack(config, blocks, learned_positions=0, **changes)


def sliding_window(config: Config, default: int | None = 4096) -> int | None:
    window = config.to_dict().get("sliding_window", default)
    return None if window is None else check_integer("sliding_window", window, 1, 2**30)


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
        "rms_norm_eps": 1e-6,
    }
    keys = {key: (key, defaults.get(key, default)) for key, default in usual.items()}
    keys["layer_norm_eps"] = keys.pop("rms_norm_eps")
    always = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": usual["max_position_embeddings"]}
    return Architecture(
        torch_class=f"{torch_name}Model",
        prefix="model.",
        keys=keys,
        defaults=always | {key: value for key, value in defaults.items() if key in always or key not in usual},
        other_keys=(*ROTARY_KEYS, *own_keys),
        fixed={"is_causal": True, "token_classification_bias": True, "per_layer_config": None},
        derive=usual_window,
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
            "causal-lm": plain_language_head(f"{torch_name}ForCausalLM"),
            "sequence-classification": last_token_head(f"{torch_name}ForSequenceClassification"),
            "token-classification": HeadSpec(f"{torch_name}ForTokenClassification", TokenHead, {"classifier": "score"}),
        },
        leftovers=r".*rotary_emb\.inv_freq",
    )
