"""Tiny vocabularies whose ids are worked by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import open_source
from jaxformers.text import pieces
from jaxformers.text.loading import load_tokenizer, tokenizer_from
from jaxformers.text.tokenizer import codec_of
from jaxformers.text.windows import Window
from tests.text.samples import tiny_bert, tiny_ctrl, tiny_gpt2, write_files

CLS, SEP, THE, CAT, A, B, C, D, E = 2, 3, 5, 6, 12, 13, 14, 15, 16


@pytest.fixture
def bert(tmp_path):
    return load_tokenizer(tiny_bert(tmp_path / "bert"))


@pytest.fixture
def gpt2(tmp_path):
    return load_tokenizer(tiny_gpt2(tmp_path / "gpt2"))


@pytest.fixture
def ctrl(tmp_path):
    return load_tokenizer(tiny_ctrl(tmp_path / "ctrl"))


def test_wordpiece(bert):
    assert bert.encode("The cats. Café dog") == [CLS, THE, CAT, 8, 9, 11, 1, SEP]
    assert bert.tokenize("cats") == ["cat", "##s"]
    assert bert.decode(np.array([CLS, THE, CAT, 8, 9]), skip_special_tokens=True) == "the cats."
    assert [codec_of(bert).spelling(id) for id in (CAT, 8, 9, 99)] == [b" cat", b"s", b".", b""]
    assert codec_of(bert).word_ids("the cats.") == [0, 1, 1, 2]


def test_byte_level(gpt2):
    assert gpt2.encode("ab ab é<|endoftext|>") == [256, 257, 32, 0xC3, 0xA9, 259]
    assert [codec_of(gpt2).spelling(id) for id in (257, 0xC3, 260)] == [b" ab", b"\xc3", b""]
    assert (gpt2.eos_token_id, gpt2.pad_token_id, gpt2.max_length, gpt2.vocab_size) == (259, None, None, 260)


def test_ctrl(ctrl):
    # "ba" is a merge that the vocabulary lacks.
    assert ctrl.encode("ab aab bab? b\n") == [4, 1, 4, 5, 3, 5, 3, 6]
    assert ctrl.decode([4, 1, 4]) == "ab aab"
    assert [codec_of(ctrl).spelling(id) for id in (1, 4)] == [b"a", b"ab "]
    assert ctrl.windows("ab  bab?", max_length=9)[0].offsets == [(0, 2), (4, 6), (6, 7), (7, 8)]
    assert codec_of(ctrl).word_ids("ab aab\nb") == [0, 1, 1, 1, 1, 2]


def test_a_batch_is_padded_on_the_right(bert, gpt2):
    batch = bert(["a b", "c"], ["d", "e"])
    assert batch["input_ids"].tolist() == [[CLS, A, B, SEP, D, SEP], [CLS, C, SEP, E, SEP, 0]]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]
    assert batch["attention_mask"].tolist() == [[1] * 6, [1] * 5 + [0]]
    assert {array.dtype for array in batch.values()} == {np.dtype(np.int32)}
    assert list(gpt2("ab", "ab")) == ["input_ids", "attention_mask"]
    assert bert([])["input_ids"].shape == (0, 0)


@pytest.mark.parametrize(
    ("truncation", "first", "second"),
    [
        ("longest_first", [A, B, C], [E, D]),
        ("only_first", [A, B], [E, D, C]),
        ("only_second", [A, B, C, D], [E]),
    ],
)
def test_truncation(bert, truncation, first, second):
    rows = codec_of(bert).encode_rows(["a b c d", "a"], ["e d c", "b"], max_length=8, truncation=truncation)
    assert rows.ids == [[CLS, *first, SEP, *second, SEP], [CLS, A, SEP, B, SEP]]
    assert rows.truncated == 1


def test_the_checkpoints_limit_and_side(tmp_path):
    config = {"model_max_length": 4, "truncation_side": "left"}
    tokenizer = load_tokenizer(tiny_bert(tmp_path, tokenizer_config_json=config))
    for options in ({"truncation": True}, {"truncation": "longest_first"}, {"max_length": 4}):
        assert tokenizer("a b c", **options)["input_ids"].tolist() == [[CLS, B, C, SEP]]
    with pytest.raises(InputError, match="Row 1 has 5 tokens, over the limit of 4"):
        tokenizer(["a", "a b c"])
    with pytest.raises(InputError, match="Row 0 has 5 tokens, over the limit of 4"):
        tokenizer("a", "b", padding="max_length")
    assert tokenizer("a b c", truncation=None)["input_ids"].tolist() == [[CLS, A, B, C, SEP]]


def test_threads_with_different_limits(bert):
    def width(limit):
        return bert(["a " * 50] * 4, max_length=limit)["input_ids"].shape[1]

    limits = list(range(3, 50)) * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(width, limits)) == limits


def test_windows(bert):
    none = (0, 0)
    assert bert.windows("a", "Café 🤔 cats", max_length=7, stride=1) == [
        Window(
            [CLS, A, SEP, 11, 1, CAT, SEP],
            [0, 0, 0, 1, 1, 1, 1],
            [*[none] * 3, (0, 4), (5, 6), (7, 10), none],
        ),
        Window([CLS, A, SEP, CAT, 8, SEP], [0, 0, 0, 1, 1, 1], [*[none] * 3, (7, 10), (10, 11), none]),
    ]
    assert bert.windows("", max_length=5) == [Window([CLS, SEP], [0, 0], [none, none])]


def test_a_prefix_space_is_in_no_offset(tmp_path):
    tokenizer = load_tokenizer(tiny_gpt2(tmp_path, tokenizer_config_json={"add_prefix_space": True}))
    (window,) = tokenizer.windows("ab ab<|endoftext|>ab", max_length=9)
    assert (window.ids, window.offsets) == ([257, 257, 259, 257], [(0, 2), (2, 5), (5, 18), (18, 20)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tok: tok(["a", None]), r"texts\[1\] should be a string, not NoneType"),
        (lambda tok: tok(b"a"), "not bytes"),
        (lambda tok: tok.encode("a\ud83d"), "lone surrogate"),
        (lambda tok: tok(["a", "b"], ["c"]), "2 texts but 1 pairs"),
        (lambda tok: tok("a", max_length=1), "max_length=1 .* at least 2"),
        (lambda tok: tok("a b", max_length=3, truncation=None), "4 tokens, over the limit of 3"),
        (lambda tok: tok("a b c", "d", max_length=5, truncation="only_second"), "leave nothing"),
        (lambda tok: tok("a", truncation="longest"), "'longest_first'"),
        (lambda tok: tok.windows("a b c d", max_length=4, stride=2), "max_length above 4"),
        (lambda tok: tok.decode([17]), "17 .* 0 to 16"),
        (lambda tok: tok.decode([-1]), "-1"),
        (lambda tok: tok.decode([[1]]), "one row"),
        (lambda tok: tok.trim("a", 1, keep="middle"), "'start', 'end'"),
    ],
)
def test_bad_input(bert, call, message):
    with pytest.raises(InputError, match=message):
        call(bert)


@pytest.mark.parametrize(
    ("budget", "options", "expected"),
    [
        (9, {}, "a b. c\nd. e a."),
        (8, {}, "a b. c\nd."),
        (5, {}, "a b."),
        (2, {}, ""),
        (6, {"keep": "end"}, "c\nd. e a."),
        (5, {"boundary": "line"}, "a b. c"),
        (5, {"boundary": "line", "keep": "end"}, "d. e a."),
        (2, {"boundary": "word"}, "a"),
    ],
)
def test_trim(bert, budget, options, expected):
    assert bert.trim("a b. c\nd. e a.", budget, **options) == expected


def test_added_tokens_are_never_cut(tmp_path, monkeypatch):
    added = {"260": {"content": "New York"}, "261": {"content": "<x>", "special": True, "rstrip": True}}
    tokenizer = load_tokenizer(tiny_gpt2(tmp_path, tokenizer_config_json={"added_tokens_decoder": added}))
    (tmp_path / "text.txt").write_bytes(b"New York ab<x>  ab\r\n" * 20)
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1)
    for block in range(1, 24):
        monkeypatch.setattr(pieces, "BLOCK_CHARACTERS", block)
        assert tokenizer.encode_file(tmp_path / "text.txt").tolist() == [260, 257, 261, 256, 13, 10] * 20
    assert tokenizer.decode([260, 261], skip_special_tokens=True) == "New York"


def test_a_prefix_space_is_added_once_however_a_file_is_cut(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(tiny_gpt2(tmp_path, tokenizer_config_json={"add_prefix_space": True}))
    (tmp_path / "text.txt").write_bytes(b"ab" + b"\nab, ab" * 30)
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1)
    assert tokenizer.encode_file(tmp_path / "text.txt").tolist() == [257, *[10, 256, 44, 257] * 30]


def test_a_file_without_spaces_is_cut_or_refused(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 10)
    monkeypatch.setattr(pieces, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(pieces, "LONGEST_UNCUT", 300)
    file = tmp_path / "text.txt"
    file.write_text("你好。" * 500, encoding="utf-8")
    assert gpt2.encode_file(file).tolist() == list(file.read_bytes())
    file.write_text("z" * 1000)
    with pytest.raises(InputError, match="text.txt runs for more than 300 characters"):
        gpt2.encode_file(file)


@pytest.mark.parametrize(
    ("make", "files", "lowercase", "ids", "limit"),
    [
        (tiny_bert, {}, False, [CLS, 10, SEP], None),
        (tiny_bert, {"tokenizer_config_json": {"do_lower_case": False}}, None, [CLS, 10, SEP], None),
        (tiny_bert, {"tokenizer_config_json": {"do_lower_case": False}}, True, [CLS, THE, SEP], None),
        (tiny_gpt2, {}, True, list(b"the"), None),
        (
            tiny_bert,
            {
                "tokenizer_config_json": {"do_lower_case": False, "model_max_length": 512},
                "sentence_bert_config_json": {"do_lower_case": True, "max_seq_length": 7},
            },
            None,
            [CLS, THE, SEP],
            7,
        ),
    ],
)
def test_case_and_limit_survive_saving(make, files, lowercase, ids, limit, tmp_path):
    original, copy = make(tmp_path / "original", **files), write_files(tmp_path / "copy")
    tokenizer = load_tokenizer(original, lowercase=lowercase)
    codec_of(tokenizer).save(copy)
    for each in (tokenizer, load_tokenizer(copy)):
        assert (each.encode("The"), each.max_length) == (ids, limit)
    vocabulary = next(original.glob("vocab.*"))
    assert (copy / vocabulary.name).read_bytes() == vocabulary.read_bytes()


def test_a_tokenizer_json_of_no_known_family_stands_as_it_is(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "one": 1, "Two": 2}, "unk_token": "?"}
    truncation = {"max_length": 1, "strategy": "LongestFirst", "stride": 0}
    spec = {
        "version": "1.0",
        "truncation": truncation,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    (window,) = load_tokenizer(write_files(tmp_path, tokenizer_json=spec)).windows("Two six  one", max_length=9)
    assert (window.ids, window.offsets) == ([2, 0, 1], [(0, 3), (4, 7), (9, 12)])


def test_a_saved_models_config_says_that_it_has_no_segments(tmp_path):
    folder = tiny_bert(tmp_path, jaxformers_json={"config": {"model_type": "distilbert"}})
    assert list(load_tokenizer(folder)("a", "b")) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab_json": {"a": 0}}, "has no tokenizer"),
        ({"tokenizer_json": "{"}, "not valid JSON"),
        ({"tokenizer_json": {}}, "'model' is missing"),
        ({"vocab_txt": "a\nb\n"}, r"lacks its unknown token, \[UNK\]"),
        ({"vocab_txt": "[UNK]\n", "tokenizer_config_json": {"model_max_length": "long"}}, "limit is 'long'"),
        ({"vocab_txt": "[UNK]\n", "config_json": {"model_type": "esm"}}, "esm tokenizer"),
    ],
)
def test_unusable_files(files, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(write_files(tmp_path, **files))


def test_an_unusable_setting_names_its_tokenizer_however_short_the_name(tmp_path, monkeypatch):
    (tmp_path / "t").mkdir()
    write_files(tmp_path / "t", vocab_txt="[UNK]\n", tokenizer_config_json={"model_max_length": "long"})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="The tokenizer of t .*limit is 'long'"):
        load_tokenizer("t")


def test_a_side_file_that_only_saving_needs_is_fetched(tmp_path):
    class Remote:
        """Has the files of a folder, none of which is in its own."""

        name, folder = "owner/bert", tmp_path / "cache"

        def __contains__(self, file):
            return file in origin

        def __getattr__(self, method):
            return getattr(origin, method)

    files = {"tokenizer_config_json": {"added_tokens_decoder": {}}, "special_tokens_map_json": {}}
    origin = open_source(tiny_bert(tmp_path / "origin", chat_template_jinja="{{ messages }}", **files))
    write_files(tmp_path / "origin" / "additional_chat_templates", tool_use_jinja="{{ tools }}")
    codec_of(tokenizer_from(Remote())).save(tmp_path)
    assert (tmp_path / "special_tokens_map.json").read_text() == "{}"
    assert (tmp_path / "chat_template.jinja").read_text() == "{{ messages }}"
    assert (tmp_path / "additional_chat_templates" / "tool_use.jinja").read_text() == "{{ tools }}"


@pytest.mark.parametrize(("words", "ids"), [(["the", "The", "T"], [6, 5]), (["the", "cat"], [5, 5])])
def test_a_bare_vocabulary_shows_whether_it_is_cased(tmp_path, words, ids):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    tokenizer = load_tokenizer(tmp_path)
    (tmp_path / "copy").mkdir()
    codec_of(tokenizer).save(tmp_path / "copy")
    for one in (tokenizer, load_tokenizer(tmp_path / "copy")):
        assert one.encode("The the", add_special_tokens=False) == ids
