"""Words end where Unicode's word rules (UAX 29) allow, whatever the vocabulary."""

import unicodedata

import pytest

from jaxformers.text.backend import BYTE_ALPHABET, byte_level_spec
from jaxformers.text.loading import load_tokenizer
from jaxformers.text.tokenizer import codec_of
from tests.text import samples

GOMEZ = "Go\u0301mez"
WHOLE = {
    "accent": GOMEZ,
    "last accent": "Jose\u0301",
    "two accents": "Nguye\u0302\u0303n",
    "devanagari": "नरेन्द्र",
    "tamil": "சென்னை",
    "arabic vowels": "مُحَمَّد",
    "hangul jamo": unicodedata.normalize("NFD", "서울"),
    "non-joiner": "علی\u200cرضا",
    "joiner": "ශ්\u200dරී",
    "soft hyphen": "Ham\xadburg",
    "word joiner": "Ham\u2060burg",
    "variation selector": "葛\U000e0100",
    "emoji style": "\u2764\ufe0f",
    "skin tone": "\U0001f44d\U0001f3fd",
    "emoji sequence": "\U0001f469\u200d\U0001f4bb",
    "flag": "\U0001f1f3\U0001f1f4",
    "tag sequence": "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "keycap": "#\ufe0f\u20e3",
}


@pytest.fixture(params=["bytes", "composing bytes", *samples.REAL])
def tokenizer(request, tmp_path):
    if request.param == "bytes":
        return load_tokenizer(samples.tiny_gpt2(tmp_path))
    if request.param == "composing bytes":
        spec = byte_level_spec({char: byte for byte, char in enumerate(BYTE_ALPHABET)}, [])
        return load_tokenizer(samples.write_files(tmp_path, tokenizer_json=spec | {"normalizer": {"type": "NFC"}}))
    return samples.ours(request.param)


def words(tokenizer, text):
    codec = codec_of(tokenizer)
    return [text[word.start : word.end] for word in codec.words(text, codec.aligner.spans(text))]


@pytest.mark.sweep(but="^bytes$")
def test_marks_joiners_and_emoji_sequences_stay_in_their_word(tokenizer):
    found = {name: words(tokenizer, f"to {word} and {word}") for name, word in WHOLE.items()}
    assert found == {name: ["to", word, "and", word] for name, word in WHOLE.items()}


def test_a_word_still_ends_after_a_mark(tokenizer):
    assert words(tokenizer, f"Jose\u0301, {GOMEZ} Ruiz") == ["Jose\u0301", ",", GOMEZ, "Ruiz"]


def test_neighbouring_emoji_and_letters_are_words_of_their_own(tmp_path):
    parts = [WHOLE["flag"], WHOLE["flag"], WHOLE["emoji style"], "Oslo", "\u2139\ufe0f", "Rome", "葛\U000e0100", "城"]
    assert words(load_tokenizer(samples.tiny_gpt2(tmp_path)), "".join(parts)) == parts


def test_words_never_overlap(tokenizer):
    codec = codec_of(tokenizer)
    for text in samples.awkward_texts(150):
        edges = [edge for word in codec.words(text, codec.aligner.spans(text)) for edge in (word.start, word.end)]
        assert edges == sorted(edges), ascii(text)
