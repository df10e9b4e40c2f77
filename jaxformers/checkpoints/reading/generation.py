"""generation_config.json: keeping it with the model, and saying which of its keys bear on a call."""

from collections.abc import Mapping
from typing import Any

from jaxformers.checkpoints.reading.keys import KEYS, UNSET
from jaxformers.decoding.options import Options
from jaxformers.hub.sources import ModelFiles
from jaxformers.models.config import Config, generation_file, with_generation_file

GENERATION_FILE = "generation_config.json"

_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_BEAMS_ONLY = ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")
_GIVES_WAY_TO = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
# The values that change nothing, where they are not null, false, zero or empty.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "max_length": (None, 20),  # transformers' own default, which its older releases wrote into every config.
    "top_k": (None, Options.top_k),
    "forced_bos_token_id": (None,),
    "forced_eos_token_id": (None,),
} | dict.fromkeys(
    """
    num_return_sequences temperature top_p typical_p num_beams length_penalty num_beam_groups
    repetition_penalty encoder_repetition_penalty guidance_scale
    """.split(),  # noqa: SIM905
    (None, 1),
)


def read_generation(files: ModelFiles, prefix: str = "", *, matters: bool = True) -> dict[str, Any] | None:
    """Unless it `matters`, as it does to a model that generates, a file that is out of reach is done without."""
    file = prefix + GENERATION_FILE
    return files.json(file) if (file in files if matters else files.can_get(file)) else None


def with_special_ids(config: dict[str, Any], generation: Mapping[str, Any] | None) -> dict[str, Any]:
    """The generation config's start and end tokens win, as they do in transformers."""
    ids = {key: (generation or {}).get(key) for key in _SPECIAL_IDS}
    return config | {key: value for key, value in ids.items() if value is not None}


def with_generation(config: Config, generation: Mapping[str, Any] | None) -> Config:
    """`config`, carrying the file. Ids that the caller overrode change there too, or an export would undo that."""
    if generation is None:
        return config
    given = config.to_dict()
    ids = {key: given.get(key) for key in _SPECIAL_IDS if generation.get(key) is not None}
    return with_generation_file(config, {**generation, **ids})


def settings_in_effect(config: Config, passed: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's settings that would change the result of a call with the options `passed`."""
    saved = generation_file(config)
    if saved is None:
        saved = config.to_dict() | {"_from_model_config": True}  # Where older checkpoints keep them.
    if saved.pop("force_bos_token_to_be_generated", None) and saved.get("_from_model_config"):
        saved["forced_bos_token_id"] = saved.get("bos_token_id", config.bos_token_id)
    together = {**saved, **passed}
    idle = {*passed, *_SPECIAL_IDS}
    idle.update(key for key, stronger in _GIVES_WAY_TO.items() if together.get(stronger) is not None)
    if not together.get("do_sample"):
        idle.update(_SAMPLING_ONLY)
    if together.get("num_beams") in (None, 1):
        idle.update(_BEAMS_ONLY)
    return {
        key: saved[key]
        for key in KEYS[GENERATION_FILE].followed + KEYS[GENERATION_FILE].refused
        if key not in idle and saved.get(key) not in _NEUTRAL.get(key, UNSET)
    }
