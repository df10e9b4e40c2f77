"""What a checkpoint's small JSON files say about its tokenizer, read as transformers reads them."""

from dataclasses import dataclass
from typing import Any

from jaxformers.errors import check_integer
from jaxformers.hub.sources import MANIFEST, ModelFiles, is_saved
from jaxformers.text.backend import Spec
from jaxformers.text.classes import BY_MODEL_TYPE, BY_NAME, DISTRUSTED_MODEL_TYPES, TokenizerClass
from jaxformers.text.keys import KEYS, is_followed, refuse_keys
from jaxformers.text.transformer_stage import TransformerStage

# transformers has no setting that lowercases for GPT-2 or CTRL, so a saved copy records it here.
LOWERCASE_KEY = "jaxformers_lowercase"

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer without one.


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any]  # tokenizer_config.json, under special_tokens_map.json and `arguments`.
    arguments: dict[str, Any]  # What a sentence-transformers stage gives its tokenizer.
    model: dict[str, Any]  # config.json
    old_added: dict[str, int]  # added_tokens.json

    @property
    def declared(self) -> str | None:
        """The tokenizer class that the files name, or else the model type."""
        return self.config.get("tokenizer_class") or self.model.get("model_type")

    @property
    def tokenizer_class(self) -> TokenizerClass | None:
        """The transformers class whose rules apply. Without one, tokenizer.json stands as it is."""
        usual = BY_MODEL_TYPE.get(self.model.get("model_type", ""))
        if self.model.get("model_type") in DISTRUSTED_MODEL_TYPES:
            return usual
        name = self.config.get("tokenizer_class")
        return BY_NAME.get(name.removesuffix("Fast")) if name else usual

    def gives_segments(self, default: bool) -> bool:
        """Whether a batch has token_type_ids. `default` is the class's answer."""
        usual = BY_MODEL_TYPE.get(self.model.get("model_type", ""))
        if usual and not usual.segments and (self.model.get("type_vocab_size") or 0) < 2:
            return False  # Such a model may come with BERT's tokenizer, but has no second segment.
        names = self.config.get("model_input_names")
        if names is None:
            return default
        if not isinstance(names, list):
            raise ValueError(f"model_input_names is {names!r}, but should be a list")
        return "token_type_ids" in names

    def on_left(self, action: str, spec: Spec, usually: bool = False) -> bool:
        """The side for "truncation" or "padding", which tokenizer.json gives where the config does not."""
        usual = "left" if usually else "right"
        side = self.config.get(f"{action}_side") or (spec.get(action) or {}).get("direction", usual).lower()
        if side not in ("left", "right"):
            raise ValueError(f"{action}_side is {side!r}, but should be 'left' or 'right'")
        return side == "left"

    @property
    def max_length(self) -> int | None:
        limit = self.config.get("model_max_length", self.config.get("max_len"))
        if limit is None:
            return None
        if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 1:
            raise ValueError(f"the length limit is {limit!r}, but should be a positive whole number")
        return int(limit) if limit < _NO_LIMIT else None

    @property
    def sentinels(self) -> list[str]:
        """T5's tokens for the gaps in a text."""
        if not (self.tokenizer_class and self.tokenizer_class.stages == "t5"):
            return []
        count = check_integer("extra_ids", self.config.get("extra_ids", 100), 0, 100_000)
        return [f"<extra_id_{number}>" for number in range(count)]

    def roles(self, defaults: dict[str, str]) -> dict[str, Spec]:
        """The special token for each of "eos", "mask" and so on."""
        named = {role: self.config.get(f"{role}_token", defaults.get(role)) for role in _ROLES}
        known = self.tokenizer_class
        if known and known.mask_takes_spaces and named["mask"] and isinstance(named["mask"], str):
            named["mask"] = {"content": named["mask"], "lstrip": True}
        return {role: _added_token(token, special=True) for role, token in named.items() if token}

    def added_tokens(self, stored: list[Spec], vocab: dict[str, int], roles: dict[str, Spec]) -> list[Spec]:
        """Every token that is matched whole, with its id. `stored` are those of tokenizer.json."""
        specials = [*roles.values(), *(_added_token(token, special=True) for token in self._other_specials())]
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

    def named_specials(self) -> dict[str, str | Spec]:
        """Those with a name of the model's own, such as image_token."""
        config = self.config
        standard = {f"{role}_token" for role in _ROLES}
        named = {key: token for key, token in config.items() if key.endswith("_token") and key not in standard}
        named |= config.get("model_specific_special_tokens") or {}
        if isinstance(extra := config.get("extra_special_tokens"), dict):
            named |= extra
        # A key such as add_bos_token holds no token.
        return {name: token for name, token in named.items() if token and isinstance(token, str | dict)}

    def _other_specials(self) -> list[str | Spec]:
        """Those with a name, and then those with none."""
        extra = self.config.get("extra_special_tokens")
        usual = self.tokenizer_class.more_tokens if self.tokenizer_class else ()
        unnamed = (None if isinstance(extra, dict) else extra) or self.config.get("additional_special_tokens") or usual
        return [
            *self.named_specials().values(),
            *self.sentinels,
            *(token for token in unnamed if token and isinstance(token, str | dict)),
        ]


def read_settings(files: ModelFiles, stage: TransformerStage) -> Settings:
    def read(name: str) -> dict[str, Any]:
        return files.json(stage.prefix + name, optional=True)

    model = (read(MANIFEST).get("config") or {}) if is_saved(files, stage.prefix) else read("config.json")
    config = read("tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read("special_tokens_map.json")
    config["tokenizer_class"] = config.get("tokenizer_class") or model.get("tokenizer_class")

    refused = list(KEYS["tokenizer_config.json"].refused)
    if model.get("model_type") not in (None, "mistral"):
        refused.remove("fix_mistral_regex")  # transformers applies it to Mistral's models alone.
    if stage.prefix + "tokenizer.json" in files:
        for key in ("add_bos_token", "add_eos_token", "vocab", "merges"):  # That file has the last word on these.
            config.pop(key, None)
    refuse_keys("tokenizer_config.json", config, refused)

    given = stage.settings.get("processor_kwargs", {})
    refuse_keys(f"{stage.file}", given, refused + KEYS["tokenizer_args"].refused)
    refuse_keys(f"{stage.file}", stage.settings, ["tokenizer_name_or_path"])
    arguments = {key: value for key, value in given.items() if is_followed(key) and key != "tokenizer_class"}
    if stage.settings.get("max_seq_length"):
        arguments.setdefault("model_max_length", stage.settings["max_seq_length"])
    return Settings(config | arguments, arguments, model, read("added_tokens.json"))


def _added_token(token: str | Spec, special: bool) -> Spec:
    given: Spec = {"content": token} if isinstance(token, str) else token
    special = special or given.get("special", False)
    flags = {flag: given.get(flag, False) for flag in _FLAGS}
    normalized = given.get("normalized", not special)
    return {"content": given["content"], **flags, "normalized": normalized, "special": special}
