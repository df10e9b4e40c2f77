"""CTRL's control codes: the first token of a prompt, which names the kind of text to write."""

from collections.abc import Sequence

from jaxformers.errors import InputError, suggest, warn_caller
from jaxformers.models.config import Config
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.text.tokenizer import Tokenizer, codec_of


def control_codes(config: Config, tokenizer: Tokenizer) -> dict[str, int]:
    """The family's codes that this tokenizer knows, with their ids."""
    ids = {code: codec_of(tokenizer).token_id(code) for code in ARCHITECTURES[config.model_type].control_codes}
    return {code: id for code, id in ids.items() if id is not None}


def code_id(code: str, codes: dict[str, int]) -> int:
    if not isinstance(code, str) or code not in codes:
        raise InputError(f"There is no control_code {code!r}.{suggest(code, codes)} The codes: {', '.join(codes)}.")
    return codes[code]


def warn_without_code(prompts: Sequence[Sequence[int]], codes: dict[str, int]) -> None:
    ids = set(codes.values())
    if ids and any(prompt[0] not in ids for prompt in prompts):
        warn_caller(
            "CTRL writes poorly unless a prompt starts with a control code. Start with one of these "
            f"(case matters), or pass it as control_code: {', '.join(codes)}."
        )
