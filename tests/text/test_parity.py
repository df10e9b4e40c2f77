"""Real tokenizers against transformers.

transformers cannot be installed beside tokenizers 1.x. So its results are kept as digests, which one
test checks against transformers where it is present, and another against ours everywhere.
"""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest

from jaxformers.hub.sources import open_source
from jaxformers.text import pieces, repeats
from jaxformers.text.loading import load_tokenizer
from jaxformers.text.tokenizer import codec_of
from tests.resources import MINILM, data_path, on_hub, reference
from tests.text.samples import FROM_HUB, REAL, awkward_texts, corpus, ours, source, theirs

DIGESTS = Path(__file__).with_name("transformers_digests.json")
BOOK, UDHR = "war-and-peace.txt", "udhr-18-languages.txt"
PROSE = "A naïve 🤔 reader's  café,\nin 北京: 3.5% <mask> [MASK] <|endoftext|> done…  "


def digest(values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def aligned_texts():
    return [PROSE, *corpus(BOOK)[:20_000].split("\n\n"), *corpus(UDHR).split("\n")[::8]]


def reference_digests(name):
    """Run this to renew the stored digests."""
    tokenizer = theirs(name)
    digests = {file: digest(tokenizer.encode(corpus(file), add_special_tokens=False)) for file in (BOOK, UDHR)}
    digests["awkward"] = digest([tokenizer.encode(text) for text in awkward_texts()])
    if name != "ctrl":  # Its reference has no offsets.
        batch = tokenizer(aligned_texts(), add_special_tokens=False, return_offsets_mapping=True)
        digests["words"] = digest([encoding.word_ids for encoding in batch.encodings])
        digests["starts"] = digest([[start for start, _ in row] for row in batch["offset_mapping"]])
    return digests


def stored(name):
    return json.loads(DIGESTS.read_text())[name]


@pytest.mark.sweep(but="^(bert|gpt2)$")
@pytest.mark.parametrize("name", REAL)
def test_stored_digests_are_transformers(name):
    assert reference_digests(name) == stored(name)


@pytest.mark.slow(but="^(?!ctrl)")
@pytest.mark.sweep(but="udhr")
@pytest.mark.parametrize("file", [BOOK, UDHR])
@pytest.mark.parametrize("name", REAL)
def test_whole_files(name, file):
    ids = ours(name).encode_file(data_path(file)).tolist()
    if (name, file) == ("albert", BOOK):
        # A known difference: these two splits of "ulyulyu" have the same pieces, so rounding picks between them.
        mine, other = (
            " ".join(str(codec_of(ours(name)).token_id(piece)) for piece in split.split())
            for split in ("<unk> ul yu ly u", "<unk> u ly ul yu")
        )
        ids = list(map(int, " ".join(map(str, ids)).replace(f" {mine} ", f" {other} ").split()))
    assert digest(ids) == stored(name)[file]


@pytest.mark.parametrize("name", REAL)
def test_awkward_text(name):
    assert digest([ours(name).encode(text) for text in awkward_texts()]) == stored(name)["awkward"]


@pytest.mark.parametrize("name", FROM_HUB)
def test_words_and_offsets(name):
    tokenizer, texts = ours(name), aligned_texts()
    assert digest([codec_of(tokenizer).word_ids(text) for text in texts]) == stored(name)["words"]
    starts = [[start for start, _ in codec_of(tokenizer).aligner.spans(text)] for text in texts]
    assert digest(starts) == stored(name)["starts"]


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        # From the tests of guillaume-be/rust-tokenizers and wbrown/gpt_bpe.
        ("ctrl", "…", [15347]),
        (
            "ctrl",
            "This is a sample sentence to be toke\u0301nized",
            [93, 8, 5, 10165, 3870, 3, 22, 2169, 3479, 88010, 2388, 16431],
        ),
        (
            "ctrl",
            "Wondering how this will get tokenized 🤔 ?",
            [192851, 162, 32, 57, 213, 113421, 13389, 246532, 415],
        ),
        pytest.param("gpt2", "… …", [1399, 3926], marks=pytest.mark.hub),
        pytest.param(
            "gpt2", " <|endoftext|>\n<|endoftext|>foo", [220, 50256, 198, 50256, 21943], marks=pytest.mark.hub
        ),
    ],
)
def test_published_ids(name, text, ids):
    assert ours(name).encode(text) == ids


@pytest.mark.parametrize("name", REAL)
def test_a_file_gives_the_same_ids_wherever_it_is_cut(name, tmp_path, monkeypatch):
    text = "x" + "".join(awkward_texts(150, seed=1))
    expected = ours(name).encode(text, add_special_tokens=False)
    (tmp_path / "text.txt").write_bytes(text.encode())
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1)
    monkeypatch.setattr(repeats, "_MOST_WORDS", 100)
    for block in (61, 1000):
        monkeypatch.setattr(pieces, "BLOCK_CHARACTERS", block)
        assert len(list(codec_of(ours(name)).stream_file(tmp_path / "text.txt"))) > 3
        assert ours(name).encode_file(tmp_path / "text.txt").tolist() == expected


@pytest.mark.hub
def test_byte_level_decodes_to_the_exact_input():
    for text in [*awkward_texts(), corpus(UDHR)]:
        assert ours("gpt2").decode(ours("gpt2").encode(text)) == text


@pytest.mark.parametrize("name", REAL)
def test_offsets_are_ordered_and_cover_every_letter(name):
    for text in awkward_texts():
        spans = codec_of(ours(name)).aligner.spans(text)
        assert all(0 <= start <= end <= len(text) for start, end in spans), text
        assert [start for start, _ in spans] == sorted(start for start, _ in spans), text
        covered = {at for start, end in spans for at in range(start, end)}
        dropped = "\uff9e" if name == "albert" else ""  # A letter to Python, which ALBERT strips as an accent.
        assert covered >= {at for at, char in enumerate(text) if char.isalpha() and char not in dropped}, text


@pytest.mark.parametrize("name", REAL)
def test_decoding_and_special_tokens_match(name):
    mine, expected = ours(name), theirs(name)
    for text in awkward_texts(100):
        ids = expected.encode(text)
        assert mine.tokenize(text) == expected.convert_ids_to_tokens(expected.encode(text, add_special_tokens=False))
        for skip in (False, True):
            assert mine.decode(ids, skip_special_tokens=skip) == expected.decode(ids, skip_special_tokens=skip)
    for role in ("bos", "eos", "mask", "pad"):
        assert getattr(mine, f"{role}_token_id") == getattr(expected, f"{role}_token_id")
    # MPNet and ModernBERT have special tokens with no role, which decoding skips as well.
    special = {id for id, token in expected.added_tokens_decoder.items() if token.special}
    assert (mine.vocab_size, codec_of(mine).special_ids) == (len(expected), special | set(expected.all_special_ids))


@pytest.mark.sweep(but="^(bert|gpt2|ctrl)$")
@pytest.mark.parametrize("name", REAL)
def test_truncated_pairs_match(name):
    rng = random.Random(0)
    for _ in range(150):
        first, second = (" ".join(rng.choices("abcdefg", k=rng.randint(1, 12))) for _ in range(2))
        limit = rng.randint(6, 20)
        expected = theirs(name)(first, second, max_length=limit, truncation="longest_first")
        batch = ours(name)(first, second, max_length=limit)
        assert batch["input_ids"].tolist() == [expected["input_ids"]]
        if name.startswith("bert"):
            assert batch["token_type_ids"].tolist() == [expected["token_type_ids"]]
        else:
            assert "token_type_ids" not in batch


@pytest.mark.parametrize("name", FROM_HUB)
def test_windows_match(name):
    question, text = "Who reads?", PROSE * 4
    options = {"max_length": 24, "stride": 5}
    expected = theirs(name)(
        question, text, truncation="only_second", return_overflowing_tokens=True, **options
    ).encodings
    windows = ours(name).windows(question, text, **options)
    assert [window.ids for window in windows] == [encoding.ids for encoding in expected]
    for window, encoding in zip(windows, expected, strict=True):
        spans = zip(encoding.offsets, encoding.sequence_ids, strict=True)
        assert window.offsets == [span if which == 1 else (0, 0) for span, which in spans]


@pytest.mark.hub
def test_stored_padding_and_truncation_are_ignored_but_the_recipes_limit_is_not():
    tokenizer = load_tokenizer(on_hub(MINILM))
    assert tokenizer.encode("a") == [101, 1037, 102]
    assert len(tokenizer.encode("a " * 300)) == 302
    assert tokenizer("a " * 300, truncation=True)["input_ids"].shape == (1, 256)
    with pytest.raises(ValueError, match="1202 tokens, over the limit of 256"):
        tokenizer("a " * 1200)


@pytest.mark.hub
@pytest.mark.parametrize(("name", "files"), [("bert", ["vocab.txt"]), ("gpt2", ["vocab.json", "merges.txt"])])
def test_the_older_files_give_the_same_ids(name, files, tmp_path):
    for file in files:
        (tmp_path / file).write_bytes(open_source(source(name)).path(file).read_bytes())
    tokenizer = load_tokenizer(tmp_path)
    assert digest([tokenizer.encode(text) for text in awkward_texts()]) == stored(name)["awkward"]


@pytest.mark.parametrize("name", [FROM_HUB[0], FROM_HUB[2], "ctrl"])
def test_transformers_loads_a_saved_copy(name, tmp_path):
    codec_of(ours(name)).save(tmp_path)
    copy = reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    np.testing.assert_array_equal(copy.encode(PROSE), theirs(name).encode(PROSE))
