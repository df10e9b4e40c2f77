"""CTRL's BPE, restated so that the tokenizers library can run it.

CTRL's vocabulary marks the pieces that continue a word (`x@@`), while its merges mark those that
end one (`x</w>`). The library needs both in the second form, and every merge part in the vocabulary.
"""

import numpy as np

from jaxformers.text.backend import Spec, new_spec

WORD_END = "</w>"
CONTINUES = "@@"

_WORD = r"\S+\n?"


def looks_like_ctrl(vocab: dict[str, int], merges: list[list[str]]) -> bool:
    marks_ends = any(second.endswith(WORD_END) for _, second in merges)
    return marks_ends and any(token.endswith(CONTINUES) for token in vocab)


def ctrl_spec(
    vocab: dict[str, int], merges: list[list[str]], added: list[Spec], unknown: str
) -> tuple[Spec, np.ndarray]:
    """The library's tokenizer, and the table that turns its ids into CTRL's."""
    public = vocab | {token["content"]: token["id"] for token in added}
    whole = {token["content"] for token in added}
    private = [token if token in whole else _private_name(token) for token in public]
    parts = (part for first, second in merges for part in (first, second, first + second))
    numbered = {token: index for index, token in enumerate(dict.fromkeys([*private, *parts]))}
    table = [public.get(token if token in whole else _public_name(token), public[unknown]) for token in numbered]
    # Of a merge that is listed twice, CTRL takes the later rank.
    ranked = list(dict.fromkeys(map(tuple, reversed(merges))))[::-1]
    model = {
        "type": "BPE",
        "vocab": numbered,
        "merges": ranked,
        "unk_token": unknown,
        "fuse_unk": False,
        "end_of_word_suffix": WORD_END,
    }
    spec = new_spec(
        model,
        pre_tokenizer={"type": "Split", "pattern": {"Regex": _WORD}, "behavior": "Removed", "invert": True},
        added_tokens=[token | {"id": numbered[token["content"]]} for token in added],
    )
    return spec, np.array(table, np.int32)


def _private_name(token: str) -> str:
    return token.removesuffix(CONTINUES) if token.endswith(CONTINUES) else token + WORD_END


def _public_name(token: str) -> str:
    return token.removesuffix(WORD_END) if token.endswith(WORD_END) else token + CONTINUES
