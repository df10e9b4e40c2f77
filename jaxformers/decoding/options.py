"""Generation options, under transformers' names, and their checks."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxformers.errors import InputError, check_choice, check_integer, check_number, suggest
from jaxformers.models.config import Config

Mode = Literal["greedy", "sample", "beam"]

_MOST_BEAMS = 256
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
}
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "seed")
_BEAMS_ONLY = ("length_penalty", "early_stopping")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int = 64
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    eos_token_id: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()

    @property
    def mode(self) -> Mode:
        return "sample" if self.do_sample else "beam" if self.num_beams > 1 else "greedy"


def parse_options(given: Mapping[str, Any], config: Config) -> Options:
    """Check what a user asked for. None leaves an option at its default, but turns `top_k` and the end token off."""
    defaults = dataclasses.asdict(Options())
    if unknown := given.keys() - defaults.keys():
        name = min(unknown)
        mend = f" Use {_OTHER_NAMES[name]}." if name in _OTHER_NAMES else suggest(name, [*defaults, "control_code"])
        raise InputError(f"There is no generation option {name!r}.{mend}")
    defaults |= {"eos_token_id": config.eos_token_ids, "seed": secrets.randbits(63)}
    off = {name: value for name, value in (("top_k", 0), ("eos_token_id", ())) if name in given}
    values: dict[str, Any] = defaults | off | {name: value for name, value in given.items() if value is not None}

    for name, least in (
        ("max_new_tokens", 1),
        ("top_k", 0),
        ("no_repeat_ngram_size", 0),
    ):
        values[name] = check_integer(name, values[name], least, 2**30)
    values["num_return_sequences"] = check_integer(
        "num_return_sequences", values["num_return_sequences"], 1, _MOST_SEQUENCES
    )
    check_integer("min_new_tokens", values["min_new_tokens"], 0, values["max_new_tokens"])
    check_integer("num_beams", values["num_beams"], 1, min(_MOST_BEAMS, config.vocab_size // 2))
    check_integer("seed", values["seed"], 0, 2**64 - 1)
    if check_number("temperature", values["temperature"]) == 0:
        raise InputError(
            "temperature=0 would be greedy search, which is the default. Leave out temperature and do_sample."
        )
    check_number("temperature", values["temperature"], above=0)
    check_number("repetition_penalty", values["repetition_penalty"], above=0)
    check_number("top_p", values["top_p"], above=0, most=1)
    check_number("length_penalty", values["length_penalty"], above=-10, most=10)
    check_choice("do_sample", values["do_sample"], (True, False))
    check_choice("early_stopping", values["early_stopping"], (True, False, "never"))

    eos = values["eos_token_id"]
    values["eos_token_id"] = _ids("eos_token_id", eos if hasattr(eos, "__len__") else [eos], config)
    values["suppress_tokens"] = _ids("suppress_tokens", values["suppress_tokens"], config)
    words = _listed("bad_words_ids", values["bad_words_ids"])
    values["bad_words_ids"] = tuple(_ids("Each word of bad_words_ids", word, config) for word in words)
    stops = values["stop_strings"]
    values["stop_strings"] = tuple([stops] if isinstance(stops, str) else _listed("stop_strings", stops))
    options = Options(**values)
    changed = {name for name in given if given[name] is not None and values[name] != defaults[name]}
    _check_together(options, changed, config)
    return options


def _listed(name: str, values: Any) -> Sequence[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | set | range):
        raise InputError(f"{name} must be a list, not {values!r:.60}.")
    return list(values)


def _ids(name: str, values: Any, config: Config) -> tuple[int, ...]:
    return tuple(check_integer(name, one, 0, config.vocab_size - 1) for one in _listed(name, values))


def _check_together(options: Options, changed: set[str], config: Config) -> None:
    if options.do_sample and options.num_beams > 1:
        raise InputError("do_sample=True does not work with num_beams above 1. Choose sampling or beams.")
    if not options.do_sample and (idle := changed.intersection(_SAMPLING_ONLY)):
        raise InputError(f"{min(idle)} applies to sampling only. Add do_sample=True, or leave it out.")
    if options.num_beams == 1 and (idle := changed.intersection(_BEAMS_ONLY)):
        raise InputError(f"{min(idle)} applies to beam search only. Add num_beams=4, or leave it out.")
    if not options.do_sample and options.num_return_sequences > options.num_beams:
        raise InputError(
            f"num_return_sequences={options.num_return_sequences} is above num_beams={options.num_beams}. "
            "Use more beams, or do_sample=True."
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
