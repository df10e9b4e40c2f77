"""Real tokenizers, tiny ones that can be worked by hand, and awkward text."""

import functools
import json
import random

import pytest

from jaxformers.text.backend import BYTE_ALPHABET
from jaxformers.text.loading import load_tokenizer
from tests.resources import BERT, GPT2, data_path, on_hub, reference

HUB = {
    "bert": BERT,
    "bert-cased": "google-bert/bert-base-cased",
    "gpt2": GPT2,
    "roberta": "FacebookAI/roberta-base",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "modernbert": "answerdotai/ModernBERT-base",
    "albert": "albert/albert-base-v2",
}
FROM_HUB = [pytest.param(name, marks=pytest.mark.hub) for name in HUB]
REAL = [*FROM_HUB, "ctrl"]

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "cat",
    "sat",
    "##s",
    ".",
    "The",
    "cafe",
    *"abcde",
]

_FRAGMENTS = [
    *["the", "The", "tokenized", "naïve", "e\u0301", "İstanbul", "ΟΔΟΣ", "straße", "ﬁn", "½", "x" * 101],
    *["'s", "'ll", "n't", "'", "2024", "a1", "٣", "...", ",", ".", "?!", '"', "/", "##", "@@", "</w>", "_"],
    *["你好", "。", "，", "カﾞ", "한국어", "हिन्दी", "ภาษาไทย", "مرحبا", "🤔", "👩\u200d💻", "\U000e0041", "▁"],
    *[" ", " ", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\u2028", "\x85"],
    *["\x1c", "\x00", "\x7f", "\u200b", "\ufeff", "\ufffd", "\xad"],
    *["<|endoftext|>", "[MASK]", "[UNK]", "[SEP]", "<mask>", "</s>", "<unk>"],
]


def source(name):
    return data_path("ctrl-tokenizer") if name == "ctrl" else on_hub(HUB[name])


@functools.cache
def ours(name):
    return load_tokenizer(source(name))


@functools.cache
def theirs(name):
    transformers = reference("transformers")
    loader = transformers.CTRLTokenizer if name == "ctrl" else transformers.AutoTokenizer
    return loader.from_pretrained(source(name))


def corpus(name):
    return data_path(name).read_bytes().decode("utf-8-sig")


def awkward_texts(count=400, seed=0):
    """Seeded mixtures of scripts, spaces, controls, special tokens and random characters."""
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.1:  # Blocks that every Unicode version in use agrees on.
            low, high = rng.choice([(0, 0x24F), (0x391, 0x3A1), (0x400, 0x4FF), (0x2000, 0x2064), (0x4E00, 0x9FA5)])
            return chr(rng.randint(low, high))
        return _FRAGMENTS[int(rng.random() * len(_FRAGMENTS))]

    return ["".join(fragment() for _ in range(rng.randrange(14))) for _ in range(count)]


def write_files(folder, **files):
    """Write each `name_ext=content` as name.ext, as JSON unless it is a string."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / ".".join(name.rsplit("_", 1))).write_text(text, encoding="utf-8")
    return folder


def tiny_bert(folder, **files):
    return write_files(folder, vocab_txt="\n".join(WORDS) + "\n", **{"tokenizer_config_json": {}} | files)


def tiny_gpt2(folder, **files):
    """A byte's id is its value. 256 is "ab", 257 is " ab", 258 two line breaks, and 259 ends a text."""
    tokens = [*BYTE_ALPHABET, "ab", "Ġab", "ĊĊ", "<|endoftext|>"]
    vocab = {token: id for id, token in enumerate(tokens)}
    return write_files(folder, vocab_json=vocab, merges_txt="#version: 0.2\na b\nĠ ab\nĊ Ċ\n", **files)


def tiny_ctrl(folder, **files):
    vocab = {"a": 0, "a@@": 1, "b": 2, "b@@": 3, "ab": 4, "<unk>": 5, "\n": 6}
    return write_files(folder, vocab_json=vocab, merges_txt="#version: 0.1\na b</w>\nb a\n", **files)
