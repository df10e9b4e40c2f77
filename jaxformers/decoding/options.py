"""Generation options, under transformers' names, and their checks."""

import dataclasses
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxformers.decoding.logprobs import MOST_ALTERNATIVES
from jaxformers.errors import InputError, check_choice, check_integer, check_number, suggest
from jaxformers.models.config import Config

Mode = Literal["greedy", "sample", "beam", "beam-sample"]

# A plain continuation has no natural end, unlike a reply or a translation.
CONTINUATION_TOKENS = 64
MOST_BEAMS = 256
_MOST_SEQUENCES = 100_000
_MOST_STOP_BYTES = 1000
# What other libraries and services call our options.
_OTHER_NAMES = {
    "max_length": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_length": "min_new_tokens",
    "stop": "stop_strings",
    "stop_sequences": "stop_strings",
    "n": "num_return_sequences",
    "beam_size": "num_beams",
    "logit_bias": "sequence_bias",
    "top_logprobs": "logprobs",
    "response_format": "json_schema",
    "guided_json": "json_schema",
    "logits_processors": "logits_processor",
    "enable_thinking": 'chat_template_kwargs={"enable_thinking": ...}',
}
EXTRAS = (
    *("cache_salt", "control_code", "decoder_input_ids", "replace", "capture", "logits_processor"),
    *("src_lang", "tgt_lang"),
    *("continue_final_message", "chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls"),
    *("json_schema", "regex", "choices", "grammar"),
)
"""What a call may ask for beside its `Options`."""
CHECKPOINT_ONLY = ("max_length", "min_length", "renormalize_logits")
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "seed")
_BEAMS_ONLY = ("length_penalty", "early_stopping")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int | None = None
    """None where neither the caller nor the checkpoint sets a length."""
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    logprobs: int | None = None
    max_length: int = 2**30
    """Unlike `max_new_tokens`, it counts the prompt. So does `min_length`."""
    min_length: int = 0
    renormalize_logits: bool = False

    @property
    def mode(self) -> Mode:
        if self.num_beams > 1:
            return "beam-sample" if self.do_sample else "beam"
        return "sample" if self.do_sample else "greedy"

    @property
    def results_a_request(self) -> int:
        """Beams are one request, whereas each sample is its own."""
        return self.num_return_sequences if self.num_beams > 1 else 1

    def limit(self, prompt_length: int, is_reply: bool) -> int | None:
        """The length at which a text ends, if the model's window lasts. None for a reply that runs to its end."""
        if self.max_new_tokens is not None:
            return min(prompt_length + self.max_new_tokens, self.max_length)
        return None if is_reply else max(prompt_length + max(CONTINUATION_TOKENS, self.min_new_tokens), self.min_length)


def parse_options(
    given: Mapping[str, Any], config: Config, saved: Mapping[str, Any], chat_ends: Sequence[int] = ()
) -> Options:
    """Check what a user asked for, over the checkpoint's `saved` settings.

    None leaves an option at our default, but turns `top_k` and the end token off. `chat_ends` are the
    tokenizer's end tokens, which count beside the config's.
    """
    defaults = dataclasses.asdict(Options())
    offered = [name for name in defaults if name not in CHECKPOINT_ONLY]
    if unknown := given.keys() - offered:
        name = min(unknown)
        mend = f" Use {_OTHER_NAMES[name]}." if name in _OTHER_NAMES else suggest(name, [*offered, *EXTRAS])
        raise InputError(f"There is no generation option {name!r}.{mend}")
    ends = tuple(dict.fromkeys([*config.eos_token_ids, *chat_ends]))
    defaults |= {"eos_token_id": ends, "seed": secrets.randbits(63)}
    off = {name: value for name, value in (("top_k", 0), ("eos_token_id", ())) if name in given}
    stated = {name: value for name, value in given.items() if value is not None}
    values: dict[str, Any] = {**defaults, **saved, **off, **stated}
    if "max_length" in saved:
        values["max_new_tokens"] = check_integer("max_length", saved["max_length"], 2, 2**30) - 1

    _check_numbers(values, config, min_is_saved="min_new_tokens" in saved)
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    options = Options(**values | _with_ids_checked(values, config))
    changed = {name for name in stated if getattr(options, name) != defaults[name]}
    if options.temperature == 0:
        options, changed = dataclasses.replace(options, do_sample=False, temperature=1.0), changed - {*_SAMPLING_ONLY}
    _check_together(options, changed, config)
    return options


def _check_numbers(values: dict[str, Any], config: Config, min_is_saved: bool) -> None:
    for name in ("min_length", "top_k", "no_repeat_ngram_size"):
        check_integer(name, values[name], 0, 2**30)
    most = 2**30
    if values["max_new_tokens"] is not None:
        most = values["max_new_tokens"] = check_integer("max_new_tokens", values["max_new_tokens"], 1, most)
    check_integer("num_return_sequences", values["num_return_sequences"], 1, _MOST_SEQUENCES)
    check_integer("min_new_tokens", values["min_new_tokens"], 0, 2**30 if min_is_saved else most)
    check_integer("num_beams", values["num_beams"], 1, min(MOST_BEAMS, config.vocab_size // 2))
    check_integer("seed", values["seed"], 0, 2**64 - 1)
    if values["logprobs"] is not None:
        check_integer("logprobs", values["logprobs"], 0, MOST_ALTERNATIVES)
    if check_number("temperature", values["temperature"]) < 0:
        raise InputError(f"temperature={values['temperature']} is out of range. Give 0 for greedy search, or more.")
    check_number("repetition_penalty", values["repetition_penalty"], above=0)
    check_number("top_p", values["top_p"], above=0, most=1)
    if check_number("min_p", values["min_p"], most=1) < 0:
        raise InputError(f"min_p={values['min_p']} is out of range. Give a number from 0 to 1.")
    for name in ("presence_penalty", "frequency_penalty"):
        check_number(name, values[name], above=-1e6, most=1e6)
    check_number("length_penalty", values["length_penalty"], above=-10, most=10)
    check_choice("do_sample", values["do_sample"], (True, False))
    check_choice("renormalize_logits", values["renormalize_logits"], (True, False))
    check_choice("early_stopping", values["early_stopping"], (True, False, "never"))


def _with_ids_checked(values: dict[str, Any], config: Config) -> dict[str, Any]:
    """The options that hold ids or texts, as tuples."""
    found: dict[str, Any] = {}
    for name in ("eos_token_id", "forced_eos_token_id"):
        found[name] = _ids(name, values[name] if hasattr(values[name], "__len__") else [values[name]], config)
    if values["forced_bos_token_id"] is not None:
        check_integer("forced_bos_token_id", values["forced_bos_token_id"], 0, config.vocab_size - 1)
    found["suppress_tokens"] = _ids("suppress_tokens", values["suppress_tokens"], config)
    words = _listed("bad_words_ids", values["bad_words_ids"])
    found["bad_words_ids"] = tuple(_ids("Each word of bad_words_ids", word, config) for word in words)
    found["sequence_bias"] = _biases(values["sequence_bias"], config)
    stops = values["stop_strings"]
    found["stop_strings"] = tuple([stops] if isinstance(stops, str) else _listed("stop_strings", stops))
    return found


def _biases(given: Any, config: Config) -> tuple[tuple[tuple[int, ...], float], ...]:
    biases = {}
    for pair in given.items() if isinstance(given, Mapping) else _listed("sequence_bias", given):
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and hasattr(pair[0], "__len__") and len(pair[0])):
            raise InputError(f"sequence_bias holds {pair!r:.60}. Give runs of ids with a bias: [[[13, 198], -2.5]].")
        bias = pair[1] if pair[1] == -math.inf else check_number("A bias", pair[1], above=-1e30, most=1e30)
        biases[_ids("Each run of sequence_bias", pair[0], config)] = bias
    return tuple(biases.items())


def _listed(name: str, values: Any) -> Sequence[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | set | range):
        raise InputError(f"{name} must be a list, not {values!r:.60}.")
    return list(values)


def _ids(name: str, values: Any, config: Config) -> tuple[int, ...]:
    return tuple(check_integer(name, one, 0, config.vocab_size - 1) for one in _listed(name, values))


def _check_together(options: Options, changed: set[str], config: Config) -> None:
    if not options.do_sample and (idle := changed.intersection(_SAMPLING_ONLY)):
        raise InputError(f"{min(idle)} applies to sampling only. Add do_sample=True, or leave it out.")
    if options.num_beams == 1 and (idle := changed.intersection(_BEAMS_ONLY)):
        raise InputError(f"{min(idle)} applies to beam search only. Add num_beams=4, or leave it out.")
    if options.mode != "sample" and options.num_return_sequences > options.num_beams:
        raise InputError(
            f"num_return_sequences={options.num_return_sequences} is above num_beams={options.num_beams}. "
            "Use more beams, or do_sample=True with no beams and a temperature above 0."
        )
    if not all(options.bad_words_ids):
        raise InputError("bad_words_ids holds an empty word. Give each at least one id.")
    banned = {*options.suppress_tokens, *(word[0] for word in options.bad_words_ids if len(word) == 1)}
    if len(banned) == config.vocab_size:
        raise InputError("suppress_tokens and bad_words_ids ban the whole vocabulary. Leave at least one token.")
    if not all(isinstance(stop, str) and stop for stop in options.stop_strings):
        raise InputError(f"stop_strings={options.stop_strings!r} must hold texts that are not empty.")
    if (size := len("".join(options.stop_strings).encode())) > _MOST_STOP_BYTES:
        raise InputError(f"stop_strings total {size} bytes, but the limit is {_MOST_STOP_BYTES}. Shorten them.")
