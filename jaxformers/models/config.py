"""A checkpoint's config, checked and put in one vocabulary for all architectures."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxformers.errors import InputError, check_choice, check_integer, check_number

# transformers' names for the activations. Its several tanh GELUs are one formula.
ACTIVATION_NAMES = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

# Far above any real model, and low enough that a damaged config is refused before anything is built.
_LARGEST = {
    "vocab_size": 2**24,
    "hidden_size": 2**16,
    "embedding_size": 2**16,
    "num_hidden_layers": 512,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_dim": 2**12,
    "intermediate_size": 2**18,
    "max_position_embeddings": 2**20,
    "type_vocab_size": 2**16,
}
_MOST_LABELS = 2**20
_OPTIONAL = ("intermediate_size", "num_key_value_heads", "head_dim", "classifier_dropout", "pad_token_id")
_ORIGIN_KEYS = ("_name_or_path", "transformers_version", "transformers_weights")

SHARED_KEYS = {
    "initializer_range": ("initializer_range", 0.02),
    "tie_word_embeddings": ("tie_word_embeddings", True),
    "problem_type": ("problem_type", None),
}
"""Fields that every architecture reads, as `field: (key in config.json, default)`."""

OTHER_KEYS = (
    "model_type",
    "architectures",
    "num_labels",
    "id2label",
    "label2id",
    "bos_token_id",
    "eos_token_id",
    "decoder_start_token_id",
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes and choices that define a model, under BERT's names.

    >>> config = jf.load("sentence-transformers/all-MiniLM-L6-v2").config
    >>> config.hidden_size, config.max_length
    (384, 512)
    """

    model_type: str
    vocab_size: int = 0
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 0
    embedding_size: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    layer_norm_eps: float = 1e-12
    hidden_act: str = "relu"
    type_vocab_size: int = 0
    types_are_words: bool = False
    ignores_types: bool = False
    first_position: int = 0
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    classifier_dropout: float | None = None
    span_dropout: float = 0.0
    initializer_range: float
    tie_word_embeddings: bool
    problem_type: str | None
    labels: tuple[str, ...]
    pad_token_id: int | None = None
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    decoder_start_token_id: int | None = None
    _json: str = field(repr=False)
    _generation_json: str = field(default="null", repr=False)
    _processor_json: str = field(default="null", repr=False)

    @property
    def max_length(self) -> int:
        """The most tokens that one row can hold."""
        return self.max_position_embeddings - self.first_position

    def to_dict(self) -> dict[str, Any]:
        """The config under the checkpoint's own key names, as `config.json` holds it.

        >>> jf.load("distilbert/distilgpt2").config.to_dict()["n_embd"]
        768
        """
        return json.loads(self._json)


def generation_file(config: Config) -> dict[str, Any] | None:
    """What the checkpoint's generation_config.json holds, if it has one."""
    return json.loads(config._generation_json)


def with_generation_file(config: Config, content: Mapping[str, Any]) -> Config:
    return replace(config, _generation_json=json.dumps(content, sort_keys=True))


def processor_file(config: Config) -> dict[str, Any] | None:
    """What the checkpoint's preprocessor_config.json holds, if it has one."""
    return json.loads(config._processor_json)


def with_processor_file(config: Config, content: Mapping[str, Any] | None) -> Config:
    return replace(config, _processor_json=json.dumps(content, sort_keys=True))


def with_tying(config: Config, tied: bool) -> Config:
    if tied == config.tie_word_embeddings:
        return config
    keys = config.to_dict() | {"tie_word_embeddings": tied}
    return replace(config, tie_word_embeddings=tied, _json=json.dumps(keys, sort_keys=True))


def parse_config(given: Mapping[str, Any], keys: Mapping[str, tuple[str, Any]]) -> Config:
    """Read each field from its key in `given`, naming that key if its value cannot be used."""
    fields = {name: checked_field(name, key, given.get(key, default)) for name, (key, default) in keys.items()}
    if fields.get("intermediate_size") is None:
        fields["intermediate_size"] = 4 * fields["hidden_size"]
    heads, kv_heads = fields["num_attention_heads"], fields.get("num_key_value_heads") or 1
    if heads % kv_heads:
        raise InputError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={kv_heads}.")
    if fields["hidden_size"] % heads and not fields.get("head_dim"):
        raise InputError(
            f"{keys['hidden_size'][0]}={fields['hidden_size']} is not a multiple of "
            f"{keys['num_attention_heads'][0]}={fields['num_attention_heads']}."
        )
    bos, eos = (_token_ids(given, key, fields.get("vocab_size", 0)) for key in ("bos_token_id", "eos_token_id"))
    # Two checkpoints that differ only in where they came from share their compiled programs.
    kept = {key: value for key, value in given.items() if key not in _ORIGIN_KEYS}
    return Config(
        model_type=given["model_type"],
        labels=_labels(given),
        bos_token_id=bos[0] if bos else None,
        eos_token_ids=eos,
        _json=json.dumps(kept, sort_keys=True),
        **fields,
    )


def checked_field(name: str, key: str, value: Any) -> Any:
    """`value`, if it suits the field `name`. A name that no rule covers is a switch."""
    if value is None and name in _OPTIONAL:
        return None
    if name in _LARGEST:
        return check_integer(key, value, int(name != "type_vocab_size"), _LARGEST[name])
    if name == "pad_token_id":
        return check_integer(key, value, -1, _LARGEST["vocab_size"])
    if name.endswith("dropout"):
        if not 0 <= check_number(key, value) < 1:
            raise InputError(f"{key}={value} is out of range. Give a rate from 0 to below 1.")
        return float(value)
    if name in ("layer_norm_eps", "initializer_range"):
        return check_number(key, value, above=0)
    problems = (None, "regression", "single_label_classification", "multi_label_classification")
    choices: dict[str, Any] = {"hidden_act": ACTIVATION_NAMES, "problem_type": problems}
    check_choice(key, value, choices.get(name, (True, False)))
    return value


def _token_ids(given: Mapping[str, Any], key: str, vocab_size: int) -> tuple[int, ...]:
    value = given.get(key)
    ids = [check_integer(key, one, -1) for one in (value if isinstance(value, list) else [value]) if one is not None]
    # A smaller model often keeps GPT-2's default id, which it can never produce.
    return tuple(one for one in ids if 0 <= one < vocab_size)


def _labels(given: Mapping[str, Any]) -> tuple[str, ...]:
    names = given.get("id2label") or {}
    if not isinstance(names, dict) or {str(key) for key in names} != set(map(str, range(len(names)))):
        raise InputError("id2label must map each number from 0 up to a label.")
    count = check_integer("num_labels", given.get("num_labels", len(names) or 2), 1, _MOST_LABELS)
    if count != len(names):
        return tuple(f"LABEL_{index}" for index in range(count))
    return tuple(str(names[key]) for key in sorted(names, key=int))
