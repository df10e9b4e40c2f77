"""Which of a checkpoint's generation settings a `Generator` follows."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxformers.checkpoints.reading.generation import GENERATION_FILE, settings_in_effect
from jaxformers.checkpoints.reading.keys import KEYS
from jaxformers.decoding.options import Options, parse_options
from jaxformers.errors import CheckpointError, InputError, check_choice
from jaxformers.models.config import Config
from jaxformers.models.registry import ARCHITECTURES

_WITHOUT_THEM = "To do without the checkpoint's settings, give jf.Generator generation_config=False."


class GenerationSettings:
    def __init__(self, config: Config, follows: bool | None) -> None:
        check_choice("generation_config", follows, (None, True, False))
        self._config = config
        self._warns = follows is None and ARCHITECTURES[config.model_type].ignores_generation_config
        self._follows = follows is not False and not self._warns
        self._warned_of: frozenset[str] = frozenset()

    def options(self, given: Mapping[str, Any], *, warns: bool = True) -> Options:
        """The options of a call: those that were given, then the checkpoint's, then our defaults."""
        saved = settings_in_effect(self._config, given)
        if not self._follows:
            options = parse_options(given, self._config, {})
            if self._warns and warns:
                self._warn_once(saved)
            return options
        if refused := {key: saved[key] for key in KEYS[GENERATION_FILE].refused if key in saved}:
            raise CheckpointError(f"{GENERATION_FILE} sets {_listed(refused)}, which is not supported. {_WITHOUT_THEM}")
        try:
            return parse_options(given, self._config, saved)
        except InputError as error:
            if not any(key in str(error) for key in saved):
                raise
            raise InputError(f"{error} {GENERATION_FILE} sets {_listed(saved)}. {_WITHOUT_THEM}") from None

    def _warn_once(self, left_out: Mapping[str, Any]) -> None:
        if news := {key: value for key, value in left_out.items() if key not in self._warned_of}:
            self._warned_of = self._warned_of.union(news)
            warnings.warn(
                f"The checkpoint's generation_config sets {_listed(news)}, which transformers would follow but which "
                "is left out here. Pass the options that you want, or set generation_config to True to follow them.",
                stacklevel=4,
            )


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r:.60}" for key, value in settings.items())
