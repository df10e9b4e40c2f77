"""GPT-2 (Radford et al., 2019)."""

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    Architecture,
    Draw,
    HeadSpec,
    last_token_head,
    plain_language_head,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.heads import SpanHead, TokenHead


def describe(config: Config) -> StackSpec:
    scale = usual_attention(config, causal=True).scale if config.scale_attn_weights else 1.0
    blocks = []
    for layer in range(config.num_hidden_layers):
        own_scale = scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale
        blocks.append(usual_block(config, usual_attention(config, causal=True, scale=own_scale), "pre"))
    return usual_stack(config, blocks)


def _draw(config: Config, path: str) -> Draw:
    # The products that add to the residual stream start smaller, the more of them there are.
    adds = path.endswith(("attention.out.weight", "feed_forward.down.weight"))
    return Draw(config.initializer_range * ((2 * config.num_hidden_layers) ** -0.5 if adds else 1))


GPT_2 = Architecture(
    torch_class="GPT2Model",
    prefix="transformer.",
    keys={
        "vocab_size": ("vocab_size", 50257),
        "hidden_size": ("n_embd", 768),
        "num_hidden_layers": ("n_layer", 12),
        "num_attention_heads": ("n_head", 12),
        "intermediate_size": ("n_inner", None),
        "max_position_embeddings": ("n_positions", 1024),
        "hidden_act": ("activation_function", "gelu_new"),
        "layer_norm_eps": ("layer_norm_epsilon", 1e-5),
        "scale_attn_weights": ("scale_attn_weights", True),
        "scale_attn_by_inverse_layer_idx": ("scale_attn_by_inverse_layer_idx", False),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "hidden_dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "classifier_dropout": ("classifier_dropout", 0.1),
    },
    fixed={"add_cross_attention": False, "is_causal": True, "pruned_heads": {}},
    defaults={"bos_token_id": 50256, "eos_token_id": 50256},
    derive=lambda given: {"types_are_words": True},
    describe=describe,
    names={
        "words": "wte",
        "positions": "wpe",
        "blocks.{}.attention_norm": "h.{}.ln_1",
        "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
        "blocks.{}.attention.out": "h.{}.attn.c_proj",
        "blocks.{}.feed_forward_norm": "h.{}.ln_2",
        "blocks.{}.feed_forward.up": "h.{}.mlp.c_fc",
        "blocks.{}.feed_forward.down": "h.{}.mlp.c_proj",
        "norm": "ln_f",
    },
    draw=_draw,
    transposed=True,
    heads={
        "causal-lm": plain_language_head("GPT2LMHeadModel"),
        "sequence-classification": last_token_head("GPT2ForSequenceClassification"),
        "token-classification": HeadSpec("GPT2ForTokenClassification", TokenHead, {"classifier": "classifier"}),
        "question-answering": HeadSpec("GPT2ForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
    },
    leftovers=r"h\.\d+\.attn\.(masked_)?bias|multiple_choice_head\.summary\.(weight|bias)",
)
