"""What a Whisper checkpoint says of its tokens and of how to decode. Older ones leave the ids to their tokenizer."""

import re
from typing import Any

import jax
import numpy as np

from jaxformers.checkpoints.reading.generation import GENERATION_FILE, settings_in_effect
from jaxformers.checkpoints.reading.keys import KEYS
from jaxformers.decoding.options import Options, parse_options
from jaxformers.decoding.time_rules import TimeTokens
from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer, check_number
from jaxformers.models.config import Config, generation_file
from jaxformers.text.codec import Codec
from jaxformers.text.spoken_languages import LANGUAGE_NAMES, language_code

TASKS = ("transcribe", "translate")
_MULTILINGUAL_VOCABULARY = 51865
# The window decides the lengths, and the rules for times the first tokens and the bans.
_OURS = ("max_length", "min_length", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id")


class Settings:
    def __init__(self, config: Config, codec: Codec) -> None:
        self._config, self.codec = config, codec
        self._given = config.to_dict() if (own := generation_file(config)) is None else own
        try:
            self._read_tokens()
            self._read_rules()
            self.options(0.0, None, 1)
        except (InputError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"This model's {GENERATION_FILE} cannot be used: {error}") from None

    def _read_tokens(self) -> None:
        given, config = self._given, self._config
        self.start, self.end = self._id("startoftranscript", config.decoder_start_token_id), config.eos_token_ids[:1]
        self.no_timestamps = self._id("notimestamps", given.get("no_timestamps_token_id"))
        # In every Whisper vocabulary, these lie just before it, and the times after.
        self.no_speech, self.first_time = self.no_timestamps - 1, self._id("0.00", self.no_timestamps + 1)
        self.previous = self._id("startofprev", given.get("prev_sot_token_id") or self.no_timestamps - 2)
        if not self.end or self.end[0] >= self.no_speech:
            raise InputError("eos_token_id must be the token that follows the words.")
        self.languages: dict[str, int] = {}
        self.tasks: dict[str, int] = {}
        if given.get("is_multilingual", "lang_to_id" in given or config.vocab_size >= _MULTILINGUAL_VOCABULARY):
            named = given.get("lang_to_id") or {code: self.codec.token_id(f"<|{code}|>") for code in LANGUAGE_NAMES}
            self.languages = {code.strip("<|>"): self._id(code, id) for code, id in named.items() if id is not None}
            self.tasks = {task: self._id(task, (given.get("task_to_id") or {}).get(task)) for task in TASKS}
        forced = dict(given.get("forced_decoder_ids") or ()).get(1)
        stated = given.get("language") or next((code for code, id in self.languages.items() if id == forced), None)
        self._usual_language = stated if self.languages else "en"

    def _read_rules(self) -> None:
        def stated(key: str, default: Any) -> Any:
            return default if self._given.get(key) is None else self._given[key]

        suppressed = np.zeros(self._config.vocab_size, bool)
        suppressed[[self._id("suppress_tokens", id) for id in stated("suppress_tokens", ())]] = True
        latest = check_integer("max_initial_timestamp_index", stated("max_initial_timestamp_index", 50), 0, 2**20)
        self.time_tokens = TimeTokens(
            jax.device_put(suppressed), self.end[0], self.first_time, self.first_time + latest
        )
        self.most_compression, self.least_logprob, self.most_no_speech = (
            check_number(f"{name}_threshold", stated(f"{name}_threshold", default))
            for name, default in (("compression_ratio", 2.4), ("logprob", -1.0), ("no_speech", 0.6))
        )
        # Off, as in transformers: with it, Whisper skips sentences that resemble earlier ones, and errors spread.
        self.reads_previous = bool(stated("condition_on_prev_tokens", False))
        self.alignment_heads = tuple((int(layer), int(head)) for layer, head in stated("alignment_heads", ()))
        self.median_width = check_integer(
            "median_filter_width", self._config.to_dict().get("median_filter_width", 7), 1
        )

    def _id(self, name: str, stated: Any) -> int:
        id = self.codec.token_id(f"<|{name}|>") if stated is None else stated
        return check_integer(f"The id of {name}", id, 0, self._config.vocab_size - 1)

    def language(self, given: str | None, task: str) -> str | None:
        """The code, or None if it is to be detected."""
        check_choice("task", task, TASKS)
        name = self._usual_language if given is None else given
        code = name if name is None or (isinstance(name, str) and name in self.languages) else language_code(name)
        if not self.languages and (code != "en" or task != "transcribe"):
            asked = f"task={task!r}" if code == "en" else f"language={given!r}"
            raise InputError(f"This model knows only English, so it takes no {asked}. Use a multilingual one.")
        if self.languages and code is not None and code not in self.languages:
            raise InputError(f"This model has no token for language={name!r}.")
        return code

    def opening(self, language: str | None, task: str) -> list[int]:
        """What follows the start token."""
        return [self.languages[language or "en"], self.tasks[task]] if self.languages else []

    def prompt_ids(self, prompt: str) -> list[int]:
        """A control token that it spells out stays text."""
        parts = re.split(r"(?<=<)(?=\|)", f" {prompt.strip()}") if prompt.strip() else []
        return [id for ids in self.codec.bare_ids(parts) for id in ids]

    def options(self, temperature: float, num_beams: int | None, length: int) -> Options:
        """Beams stop once as many have ended. With a temperature, the best of five samples is taken."""
        given: dict[str, Any] = {"max_new_tokens": length, "eos_token_id": self.end, "do_sample": temperature > 0}
        if temperature:
            given |= {"temperature": temperature, "top_k": 0, "seed": 0, "num_beams": 1, "num_return_sequences": 5}
        else:
            given |= {"num_return_sequences": 1} | ({} if num_beams is None else {"num_beams": num_beams})
        saved = {key: value for key, value in settings_in_effect(self._config, given).items() if key not in _OURS}
        if refused := saved.keys() & KEYS[GENERATION_FILE].refused:
            raise InputError(f"{min(refused)} is not supported.")
        return parse_options(given, self._config, {"early_stopping": True} | saved)

    def spelt(self, tokens: list[int]) -> bytes:
        return b"".join(self.codec.spelling(token) for token in tokens if token < self.end[0])
