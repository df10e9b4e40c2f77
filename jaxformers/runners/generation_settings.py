"""The defaults that a `Generator` takes from its checkpoint."""

from collections.abc import Mapping
from typing import Any

from jaxformers.checkpoints.reading.generation import GENERATION_FILE, settings_in_effect
from jaxformers.checkpoints.reading.keys import KEYS
from jaxformers.decoding.options import Options, parse_options
from jaxformers.errors import CheckpointError, InputError
from jaxformers.models.config import Config
from jaxformers.text.tokenizer import Tokenizer, codec_of

_WITHOUT_THEM = "To do without the checkpoint's settings, give jf.Generator generation_config=False."


def call_options(given: Mapping[str, Any], config: Config, tokenizer: Tokenizer | None, follows: bool) -> Options:
    """Those that were given, then the checkpoint's if the generator `follows` them, then our defaults."""
    saved = settings_in_effect(config, given) if follows else {}
    if refused := {key: saved[key] for key in KEYS[GENERATION_FILE].refused if key in saved}:
        raise CheckpointError(f"{GENERATION_FILE} sets {_listed(refused)}, which is not supported. {_WITHOUT_THEM}")
    ends = _chat_ends(tokenizer, config.vocab_size)
    try:
        return parse_options(given, config, saved, ends)
    except InputError as error:
        if _fails_alike_without_settings(error, given, config, ends):
            raise
        raise InputError(f"{error} {GENERATION_FILE} sets {_listed(saved)}. {_WITHOUT_THEM}") from None


def _fails_alike_without_settings(error: InputError, given: Mapping[str, Any], config: Config, ends: list[int]) -> bool:
    """Then the fault is the caller's own, and the checkpoint's settings are not worth a mention."""
    try:
        parse_options(given, config, {}, ends)
    except InputError as own:
        return own.args == error.args
    return False


def _chat_ends(tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    """Tuning a model for chat often changes its tokenizer and template, and leaves the configs' end token as it was."""
    if tokenizer is None or not codec_of(tokenizer).chats.template.stored:
        return []
    ends = (tokenizer.eos_token_id, codec_of(tokenizer).chats.end_of_reply)
    return [token for token in ends if token is not None and token < vocab_size]


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r:.60}" for key, value in settings.items())
