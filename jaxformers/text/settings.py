"""What a checkpoint's small JSON files say about its tokenizer, read as transformers reads them."""

from dataclasses import dataclass
from typing import Any

from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles
from jaxformers.text.backend import Spec

# transformers has no setting that lowercases for GPT-2 or CTRL, so a saved copy records it here.
LOWERCASE_KEY = "jaxformers_lowercase"

_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA = {
    "bos": "<s>",
    "eos": "</s>",
    "unk": "<unk>",
    "sep": "</s>",
    "pad": "<pad>",
    "cls": "<s>",
    "mask": "<mask>",
}
_DEFAULT_TOKENS = {
    "Bert": _BERT,
    "DistilBert": _BERT,
    "GPT2": dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>"),
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "CTRL": {"unk": "<unk>"},
}
_FAMILIES = {family.lower(): family for family in _DEFAULT_TOKENS} | {"electra": "Bert"}
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer without one.


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any]  # tokenizer_config.json, with special_tokens_map.json merged in.
    recipe: dict[str, Any]  # sentence_bert_config.json
    model_type: str | None
    old_added: dict[str, int]  # added_tokens.json

    @property
    def declared(self) -> str | None:
        """The tokenizer class or model type that the files name, as a bare lowercase word."""
        name = self.config.get("tokenizer_class") or self.model_type
        return name and name.removesuffix("Fast").removesuffix("Tokenizer").replace("-", "").lower()

    @property
    def family(self) -> str | None:
        """The transformers class whose rules apply. Without one, tokenizer.json stands as it is."""
        return _FAMILIES.get(self.declared or "")

    @property
    def max_length(self) -> int | None:
        config = self.config
        limit = self.recipe.get("max_seq_length") or config.get("model_max_length", config.get("max_len"))
        if limit is None:
            return None
        if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 1:
            raise CheckpointError(f"the length limit is {limit!r}, but should be a positive whole number")
        return int(limit) if limit < _NO_LIMIT else None

    def roles(self, family: str | None) -> dict[str, Spec]:
        """The special token for each of "eos", "mask" and so on."""
        defaults = _DEFAULT_TOKENS.get(family or "", {})
        named = {role: self.config.get(f"{role}_token", defaults.get(role)) for role in _ROLES}
        return {role: _added_token(token, special=True) for role, token in named.items() if token}

    def added_tokens(self, stored: list[Spec], vocab: dict[str, int], roles: dict[str, Spec]) -> list[Spec]:
        """Every token that is matched whole, with its id. `stored` are those of tokenizer.json."""
        extra = self.config.get("extra_special_tokens") or self.config.get("additional_special_tokens") or []
        extra = extra.values() if isinstance(extra, dict) else extra
        specials = [*roles.values(), *(_added_token(token, special=True) for token in extra)]
        special_names = {token["content"] for token in specials}
        numbered = [
            *((id, _added_token(name, name in special_names)) for name, id in self.old_added.items()),
            *((token["id"], token) for token in stored),
            *self.config.get("added_tokens_decoder", {}).items(),
        ]
        added = {token["content"]: _added_token(token, False) | {"id": int(id)} for id, token in numbered}
        free = max([*vocab.values(), *(token["id"] for token in added.values())]) + 1
        for token in specials:
            name = token["content"]
            if name in added:
                added[name]["special"] = True
            else:
                added[name] = token | {"id": vocab.get(name, free)}
                free += name not in vocab
        return sorted(added.values(), key=lambda token: token["id"])


def read_settings(files: ModelFiles) -> Settings:
    model = files.json("jaxformers.json", optional=True).get("config") or files.json("config.json", optional=True)
    config = files.json("tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in config:
        config |= files.json("special_tokens_map.json", optional=True)
    return Settings(
        config={"tokenizer_class": model.get("tokenizer_class")} | config,
        recipe=files.json("sentence_bert_config.json", optional=True),
        model_type=model.get("model_type"),
        old_added=files.json("added_tokens.json", optional=True),
    )


def _added_token(token: str | Spec, special: bool) -> Spec:
    given: Spec = {"content": token} if isinstance(token, str) else token
    special = special or given.get("special", False)
    flags = {flag: given.get(flag, False) for flag in _FLAGS}
    normalized = given.get("normalized", not special)
    return {"content": given["content"], **flags, "normalized": normalized, "special": special}
