"""Tiny random checkpoints that transformers writes, and PyTorch's answers for them.

Biases and norm scales are random and several matrices are square, since zeros, ones and unequal shapes
hide most conversion faults. A registered family joins by itself, with usual sizes and a tokenizer of bytes. Give it a
line in CONFIGS that takes its own settings off their defaults, and then run `make answers`.
"""

import copy
import functools
import json
import string
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformers.models.registry import ARCHITECTURES
from tests.answers import recorded
from tests.resources import reference
from tests.tiny_tokenizers import NEW_TOKENIZERS, write_gemma, write_llama, write_marian, write_nllb, write_t5

FAMILIES = {name: family for name, family in ARCHITECTURES.items() if family.reads == "input_ids"}
"""Those that read text. tests/media has the others."""
VOCAB, WINDOW, WIDTH = 300, 48, 32
END = 256
# The characters that stand for bytes in GPT-2's vocabulary.
_BYTES = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]

_DECODER = {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": WINDOW}
_ENCODER = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": WIDTH,
    "max_position_embeddings": WINDOW,
}
# Two rows of the position table come before the first token's, and there is one segment.
_ROBERTA = _ENCODER | {"max_position_embeddings": WINDOW + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_MODERNBERT_IDS = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
# Two key heads for four query heads.
_LLAMA = _ENCODER | {"num_key_value_heads": 2, "bos_token_id": END, "eos_token_id": END}
_SECOND_LAYER_LOCAL = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
# Rows pass the distance from which all share a bucket.
_T5 = {"d_model": WIDTH, "d_kv": 6, "d_ff": WIDTH, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_BART = {"d_model": WIDTH, "max_position_embeddings": WINDOW} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", WIDTH))
}
_MARIAN_IDS = {"pad_token_id": VOCAB - 1, "decoder_start_token_id": VOCAB - 1}
_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# What the relatives of Llama and of BERT share, each off its default.
_UNUSUAL = _LLAMA | {"intermediate_size": 40, "rms_norm_eps": 1e-3, "rope_theta": 300.0, "pad_token_id": END}
_UNUSUAL_ENCODER = _ENCODER | {"intermediate_size": 40, "layer_norm_eps": 1e-3, "type_vocab_size": 3}
_MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2}
_ORIGINAL = 12
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.4, 3.0, 9.0]}
CONFIGS = {
    "bert": _ENCODER,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": WIDTH, "max_position_embeddings": WINDOW},
    "gpt2": _DECODER | {"n_inner": WIDTH, "bos_token_id": END, "eos_token_id": END},
    "ctrl": _DECODER | {"dff": WIDTH},
    "camembert": _ROBERTA,
    "mpnet": _ENCODER | {"max_position_embeddings": WINDOW + 2},
    # The second layer is local, and sees two tokens on each side.
    "modernbert": _ENCODER | {"local_attention": 4, "classifier_pooling": "mean"} | _MODERNBERT_IDS,
    "albert": _ENCODER | {"embedding_size": 16},
    "electra": _ENCODER | {"embedding_size": 16},
    "clip_text_model": _ENCODER | {"projection_dim": 24, "bos_token_id": VOCAB - 2, "eos_token_id": VOCAB - 1},
    "llama": _LLAMA | {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True},
    "mistral": _LLAMA | {"bos_token_id": 1, "eos_token_id": 2, "sliding_window": 4},
    "qwen2": _LLAMA | _SECOND_LAYER_LOCAL,
    "qwen3": _LLAMA | _SECOND_LAYER_LOCAL | {"head_dim": 12},
    "gpt_neox": _ENCODER | {"rotary_pct": 0.5, "bos_token_id": END, "eos_token_id": END},
    "t5": _T5,
    "mt5": _T5 | {"feed_forward_proj": "gated-gelu"},
    "bart": _BART | {"decoder_attention_heads": 2, "decoder_ffn_dim": 48},
    "marian": _BART | _MARIAN_IDS | {"scale_embedding": True, "activation_function": "swish"},
    "m2m_100": _BART | {"decoder_attention_heads": 2, "decoder_ffn_dim": 48, "activation_function": "gelu"},
    "gemma3_text": _UNUSUAL
    | _IDS
    | {"head_dim": 12, "query_pre_attn_scalar": 20, "attention_bias": True, "final_logit_softcapping": 4.0}
    | {"sliding_window": 5, "sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "hidden_activation": "gelu"}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "max_position_embeddings": WINDOW // 2},
    # The longest test row passes the original length, and the others do not.
    "phi3": _UNUSUAL
    | {"rope_scaling": _LONGROPE, "original_max_position_embeddings": _ORIGINAL, "partial_rotary_factor": 0.75}
    | {"sliding_window": 7, "tie_word_embeddings": True},
    "granite": _UNUSUAL | _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _UNUSUAL
    | _MULTIPLIERS
    | {"num_local_experts": 0, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
    | {"shared_intermediate_size": 24, "mamba_n_heads": 4, "attention_bias": True},
    "smollm3": _UNUSUAL
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "tie_word_embeddings": False}
    | {"attention_bias": True, "mlp_bias": True},
    "olmo2": _UNUSUAL | {"attention_bias": True, "hidden_act": "gelu"},
    "qwen3_moe": _UNUSUAL
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    | {
        "decoder_sparse_step": 2,
        "head_dim": 12,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 6,
    },
    "qwen3_5_text": _UNUSUAL
    | {"head_dim": 12, "partial_rotary_factor": 0.5, "attention_bias": True, "full_attention_interval": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 8}
    | {"linear_conv_kernel_dim": 3},
    "deberta-v2": _UNUSUAL_ENCODER
    | {"relative_attention": True, "share_att_key": True, "pos_att_type": "p2c|c2p", "norm_rel_ebd": "layer_norm"}
    | {"position_buckets": 8, "max_relative_positions": 11, "conv_kernel_size": 3, "conv_act": "gelu"}
    | {"pooler_hidden_act": "tanh", "hidden_act": "gelu_new"},
    "nomic_bert": _UNUSUAL_ENCODER | {"rope_theta": 300.0, "head_dim": 12, "hidden_act": "gelu"},
    "gte": _UNUSUAL_ENCODER | {"rope_theta": 300.0, "hidden_act": "silu", "pad_token_id": 0},
}


def _usual_sizes(architecture):
    sizes = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
    return {architecture.keys[field][0]: size for field, size in sizes.items() if field in architecture.keys}


CONFIGS = {name: CONFIGS.get(name) or _usual_sizes(architecture) for name, architecture in FAMILIES.items()}
ENCODER_DECODERS = tuple(name for name, architecture in FAMILIES.items() if architecture.decoder)
DECODERS = ("gpt2", "ctrl")
LANGUAGE_MODELS = tuple(name for name, architecture in FAMILIES.items() if "causal-lm" in architecture.heads)
_AUTO_CLASSES = {
    None: "AutoModel",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "encoder": "AutoModelForTextEncoding",
    "causal-lm": "AutoModelForCausalLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "embedding": "CLIPTextModelWithProjection",
}


class Tiny(NamedTuple):
    torch: Any
    folder: Path


def main_head(model_type):
    """The head that the family was trained with."""
    if model_type in ENCODER_DECODERS:
        return "seq2seq-lm"
    return (
        "causal-lm"
        if model_type in LANGUAGE_MODELS
        else "embedding"
        if model_type == "clip_text_model"
        else "masked-lm"
    )


def output_of(head):
    return {"embedding": "embedding", "encoder": "last_hidden_state"}.get(head, "logits")


def inputs(model, ids, mask=None):
    """A call's arguments. An encoder-decoder's two halves are given the same ids, here and in `torch_outputs`."""
    given = {"input_ids": ids, "attention_mask": mask}
    decodes = model.decoder is not None and model.head_name in (None, "seq2seq-lm")
    return given | {f"decoder_{name}": value for name, value in given.items() if decodes}


def settings(model_type, head="lm", **config):
    """(transformers' class, the config's keys). The head "lm" stands for the family's main head."""
    return _AUTO_CLASSES[main_head(model_type) if head == "lm" else head], {"vocab_size": VOCAB} | CONFIGS[
        model_type
    ] | config


def draw(name, shape, seed=0):
    """A weight's values, which need no PyTorch."""
    is_scale = len(shape) == 1 and name.endswith("weight")
    # CTRL multiplies its table by the root of the width, and would then only ever echo its input.
    spread = 0.04 if name.endswith(("w.weight", "shared.weight")) else min(0.25, 1.5 / shape[-1] ** 0.5)
    if name.endswith("Attention.q.weight"):  # T5 does not scale its scores.
        spread /= 2.5
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    values *= spread
    values += is_scale
    return values


def build(model_type, head="lm", seed=0, **config):
    """A PyTorch model."""
    torch, transformers = reference("torch"), reference("transformers")
    auto_class, keys = settings(model_type, head, **config)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))  # It may change them.
    kind = getattr(transformers, auto_class)
    model = (kind.from_config if auto_class.startswith("Auto") else kind._from_config)(
        config, attn_implementation="eager"
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad or "embed_positions" not in name:  # Marian's sinusoids stay.
                weight.copy_(torch.from_numpy(draw(name, tuple(weight.shape), seed)))
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.copy_(torch.from_numpy(draw("bias", tuple(model.final_logits_bias.shape), seed)))
    torch.manual_seed(seed)  # For layers that the caller adds.
    return model.eval()


def write(folder, model_type, head="lm", **config):
    """A checkpoint that the caller may change. It needs PyTorch, which the `checkpoint` fixture does not."""
    model = build(model_type, head, **config)
    model.save_pretrained(folder)
    TOKENIZERS[model_type](folder)
    return Tiny(model, folder)


def write_wordpiece_tokenizer(folder, name="BertTokenizer"):
    pieces = [*string.ascii_lowercase, *string.digits]
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *pieces,
        *(f"##{p}" for p in pieces),
        *".,:?!",
        "the",
        "cat",
    ]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))


def write_byte_tokenizer(folder, name="GPT2Tokenizer"):
    """Every byte, the end token, and a few tokens of two letters."""
    merges = [(a, b) for a in "\u0120tae" for b in "abcdefghijk"][: VOCAB - END - 1]
    tokens = [*_BYTES, "<|endoftext|>", *(a + b for a, b in merges)]
    _write_bpe(folder, tokens, merges, name)


def write_generic_tokenizer(folder):
    """Every byte and the end token, in a tokenizer.json that stands as it is."""
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate([*_BYTES, "<|endoftext|>"])}, "merges": []}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": step, "decoder": step, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_roberta_tokenizer(folder):
    merges = [("\u0120", letter) for letter in string.ascii_lowercase]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *_BYTES, *(a + b for a, b in merges), "<mask>"]
    _write_bpe(folder, tokens, merges, "RobertaTokenizer")


def write_unigram_tokenizer(folder):
    pieces = [*string.ascii_letters, *string.digits, *".,:?!\u2581", *(f"\u2581{c}" for c in string.ascii_letters)]
    vocab = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")] + [(piece, -3.0) for piece in pieces]
    vocab.append(("<mask>", 0.0))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}
    start, end = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ("<s>", "</s>"))
    first, second = ({"Sequence": {"id": part, "type_id": 0}} for part in "AB")
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": t, **flags} for i, (t, _) in enumerate(vocab) if t.startswith("<")],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first, end],
            "pair": [start, first, end, end, second, end],
            "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for i, t in ((0, "<s>"), (2, "</s>"))},
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocab, "byte_fallback": False},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "XLMRobertaTokenizer"}))


def write_ctrl_tokenizer(folder):
    codes = ["Ask", "Tip", "Diet"]
    merges = [(code[:i], code[i] + "</w>" * (i == len(code) - 1)) for code in codes for i in range(1, len(code))]
    tokens = ["<unk>", *codes, *string.ascii_letters, *(f"{c}@@" for c in string.ascii_letters)]
    _write_bpe(folder, tokens + [f"w{i}" for i in range(VOCAB - len(tokens))], merges, "CTRLTokenizer")


def _write_bpe(folder, tokens, merges, name):
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))


TOKENIZERS = {
    **dict.fromkeys(FAMILIES, write_generic_tokenizer),
    "bert": write_wordpiece_tokenizer,
    "roberta": write_roberta_tokenizer,
    "xlm-roberta": write_unigram_tokenizer,
    "distilbert": functools.partial(write_wordpiece_tokenizer, name="DistilBertTokenizer"),
    "gpt2": write_byte_tokenizer,
    "ctrl": write_ctrl_tokenizer,
    "qwen2": functools.partial(write_byte_tokenizer, name="Qwen2Tokenizer"),
    "qwen3": functools.partial(write_byte_tokenizer, name="Qwen2Tokenizer"),
    "gpt_neox": functools.partial(write_byte_tokenizer, name="GPTNeoXTokenizer"),
    "t5": write_t5,
    "mt5": write_t5,
    "bart": write_roberta_tokenizer,
    "marian": write_marian,
    "llama": write_llama,
    "mistral": write_llama,
    "gemma3_text": write_gemma,
    "m2m_100": write_nllb,
    "nomic_bert": write_wordpiece_tokenizer,
    "gte": write_unigram_tokenizer,
    "qwen3_moe": functools.partial(write_byte_tokenizer, name="Qwen2Tokenizer"),
    "qwen3_5_text": functools.partial(write_byte_tokenizer, name="Qwen3_5Tokenizer"),
    **NEW_TOKENIZERS,
}


def random_rows(lengths, seed=0, vocab=VOCAB):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, vocab, length).tolist() for length in lengths]


def pad(rows, left=False):
    """(ids, mask)"""
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        place = slice(ids.shape[1] - len(row), None) if left else slice(len(row))
        ids[index, place], mask[index, place] = row, 1
    return ids, mask


@recorded
def torch_outputs(model, ids, mask=None, **inputs):
    """PyTorch's outputs as a dict of NumPy arrays, or of lists of them."""
    torch = reference("torch")
    # Given positions and no mask, transformers takes a row for several packed ones.
    inputs |= {"input_ids": ids, "attention_mask": np.ones(np.shape(ids), int) if mask is None else mask}
    if model.config.is_encoder_decoder and not hasattr(model, "classification_head"):
        inputs = {"decoder_input_ids": ids, "decoder_attention_mask": inputs["attention_mask"]} | inputs
    with torch.no_grad():
        out = model(**{k: v if isinstance(v, bool) else torch.tensor(np.asarray(v)) for k, v in inputs.items()})
    tensors = {name: value for name, value in out.items() if isinstance(value, torch.Tensor | tuple)}
    if "text_embeds" in tensors:
        tensors["embedding"] = tensors.pop("text_embeds")
    return {k: [x.numpy() for x in v] if isinstance(v, tuple) else v.numpy() for k, v in tensors.items()}


def assert_close(actual, expected, tolerance=1e-3):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
