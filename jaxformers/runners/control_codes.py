"""CTRL's control codes: the first token of a prompt, which names the kind of text to write."""

import warnings
from collections.abc import Sequence

from jaxformers.errors import InputError, suggest
from jaxformers.text.tokenizer import Tokenizer, codec_of

# From Keskar et al. (2019).
_CODES = """
Alone Ask Ass Atheism Books Christianity Computing Confession Confessions Conspiracy Diet Event Explain
Extract Feminism Finance Fitness Funny Gaming Horror Human India Joke Joker Learned Legal Links Movies
Narcissus Netflix News Norman Notion Opinion Politics Pregnancy Questions Relationship Relationships Retail
Reviews Running Saving Scary Science Support Technologies Teenage Thoughts Tip Translation Weight Wikipedia
Writing multilingual
"""


def control_codes(tokenizer: Tokenizer) -> dict[str, int]:
    """The codes that this tokenizer knows, with their ids."""
    return {code: token for code in _CODES.split() if (token := codec_of(tokenizer).token_id(code)) is not None}


def code_id(code: str, codes: dict[str, int]) -> int:
    if not isinstance(code, str) or code not in codes:
        raise InputError(f"There is no control_code {code!r}.{suggest(code, codes)} The codes: {', '.join(codes)}.")
    return codes[code]


def warn_without_code(prompts: Sequence[Sequence[int]], codes: dict[str, int]) -> None:
    ids = set(codes.values())
    if ids and any(prompt[0] not in ids for prompt in prompts):
        warnings.warn(
            "CTRL writes poorly unless a prompt starts with a control code. Start with one of these "
            f"(case matters), or pass it as control_code: {', '.join(codes)}.",
            stacklevel=4,
        )
