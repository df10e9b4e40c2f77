"""What an adapter_config.json says. Modules go by PyTorch's names here, as the adapter's file spells them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jaxformers.checkpoints.reading.keys import check_keys
from jaxformers.errors import InputError, check_choice, check_integer, check_number
from jaxformers.hub.adapters import ADAPTER_CONFIG

TASK_TYPES = {
    "causal-lm": "CAUSAL_LM",
    "seq2seq-lm": "SEQ_2_SEQ_LM",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
}
# The other ways to start an adapter, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_KINDS: dict[str, tuple[type, ...]] = {
    "target_modules": (str, list),
    "exclude_modules": (str, list),
    "layers_to_transform": (int, list),
    "rank_pattern": (dict,),
    "alpha_pattern": (dict,),
    "auto_mapping": (dict,),
    "use_rslora": (bool,),
    "use_dora": (bool,),
    "modules_to_save": (list,),
}


def check_dropout(name: str, value: Any) -> float:
    if not 0 <= check_number(name, value) < 1:
        raise InputError(f"{name}={value!r} is out of range. Give a number from 0 to below 1.")
    return float(value)


class Settings:
    """Raises InputError for what it cannot follow."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        check_choice("peft_type", given.get("peft_type"), ("LORA",))
        check_keys(ADAPTER_CONFIG, given, "It")
        self._given = given = {key: value for key, value in given.items() if value is not None}
        check_choice("init_lora_weights", given.get("init_lora_weights", True), _PLAIN_STARTS)
        check_choice("task_type", given.get("task_type"), (None, "FEATURE_EXTRACTION", *TASK_TYPES.values()))
        for key, kinds in _KINDS.items():
            if key in given and not isinstance(given[key], kinds):
                raise InputError(f"{key}={given[key]!r} should be a {' or '.join(kind.__name__ for kind in kinds)}.")
        self.dropout = check_dropout("lora_dropout", given.get("lora_dropout", 0.0))
        self.head = next((head for head, task in TASK_TYPES.items() if task == given.get("task_type")), None)
        self.ties_tables = bool(given.get("ensure_weight_tying"))
        """Whether targeting one of two tied tables gives both an adapter."""
        self.has_lengths = bool(given.get("use_dora"))
        self.torch_class = given.get("auto_mapping", {}).get("base_model_class")

    def rank(self, module: str) -> int:
        return check_integer("r", self._by_pattern("rank_pattern", module, self._given.get("r", 8)), 1)

    def scale(self, module: str) -> float:
        alpha = check_number("lora_alpha", self._by_pattern("alpha_pattern", module, self._given.get("lora_alpha", 8)))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._given.get("use_rslora") else rank)

    def saves_copy(self, module: str) -> bool:
        return self._lists("modules_to_save", module)

    def check_target(self, module: str) -> None:
        """peft would pass over an adapter that the config leaves out, which only an edited config does."""
        targets, layers = self._given.get("target_modules", "all-linear"), self._given.get("layers_to_transform", [])
        layers = layers if isinstance(layers, list) else [layers]
        is_named_in_full = isinstance(targets, list) and module in targets
        in_layers = any(str(layer) in module.split(".") for layer in layers)
        leaves_out = {
            "target_modules": str(targets).lower() != "all-linear" and not self._lists("target_modules", module),
            "exclude_modules": self._lists("exclude_modules", module),
            "layers_to_transform": bool(layers) and not in_layers and not is_named_in_full,
        }
        if key := next(filter(leaves_out.get, leaves_out), None):
            raise InputError(f"It holds an adapter for {module}, which its {key} leaves out.")

    def _lists(self, key: str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list holds the ends of names."""
        listed = self._given.get(key, [])
        if isinstance(listed, str):
            return _matches(key, listed, module)
        return any(f".{module}".endswith(f".{end}") for end in listed)

    def _by_pattern(self, key: str, module: str, default: Any) -> Any:
        """The value of the first pattern that matches the end of the name."""
        patterns = self._given.get(key, {}).items()
        return next((value for end, value in patterns if _matches(key, rf"(.*\.)?({end})", module)), default)


def _matches(key: str, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise InputError(f"{key} is no regular expression: {error}.") from None
