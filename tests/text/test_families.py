"""Tiny tokenizers of MPNet, ModernBERT, ALBERT, ELECTRA, CamemBERT and CLIP, and padding, against transformers."""

import json

import pytest

import jaxformers as jf
from jaxformers.text import pieces
from jaxformers.text.backend import BYTE_ALPHABET, COMPILES
from jaxformers.text.tokenizer import codec_of
from tests.resources import reference
from tests.text.samples import awkward_texts, tiny_bert, write_files
from tests.tiny import write_generic_tokenizer
from tests.tiny_tokenizers import NEW_TOKENIZERS, write_deberta, write_gemma, write_llama, write_nllb

TEXTS = [
    "Say ``the cat'' and '''ab ````a",
    "a   [MASK]  b  <mask> <MASK> <S> c <s>NOTUSED",
    "<|startoftext|>It's THE caf\xe9's cat!! 12 <|ENDOFTEXT|>\n ",
    *awkward_texts(200),
]
# What docs/tokenizers.md says that offsets treat differently: marks that merge into a letter, and U+2581.
PLACED_DIFFERENTLY = set("\u0301\u094d\u200d\uff9e\u2581")
# In transformers, their words begin at the space before them.
KEEP_THEIR_SPACES = ("DebertaV2", "Nllb")


def whole_clip(folder, **files):
    """As in the published one, every byte is a token, within a word and at its end."""
    merges = [("t", "h"), ("th", "e</w>"), ("\xc3", "\xa9</w>"), ("'", "s</w>"), ("!", "!</w>"), ("1", "2</w>")]
    tokens = [*BYTE_ALPHABET, *(byte + "</w>" for byte in BYTE_ALPHABET), *map("".join, merges)]
    vocab = {token: id for id, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    lines = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges)
    return write_files(folder, vocab_json=vocab, merges_txt=lines, **files)


def assert_same(folder, *, words=True):
    ours, theirs = jf.load_tokenizer(folder), reference("transformers").AutoTokenizer.from_pretrained(folder)
    assert ours.vocab_size == len(theirs)
    for role in ("bos", "eos", "mask", "pad"):
        assert getattr(ours, f"{role}_token_id") == getattr(theirs, f"{role}_token_id")
    assert as_lists(ours(TEXTS, TEXTS[::-1])) == dict(theirs(TEXTS, TEXTS[::-1], padding=True))
    for text in TEXTS:
        ids, expected = theirs.encode(text), theirs(text, add_special_tokens=False).encodings[0]
        assert ours.encode(text) == ids, text
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)
        if words:
            assert codec_of(ours).word_ids(text) == expected.word_ids, text
        if not PLACED_DIFFERENTLY & set(text) and type(theirs).__name__.startswith(KEEP_THEIR_SPACES):
            pairs = zip(codec_of(ours).aligner.spans(text), expected.offsets, expected.tokens, strict=True)
            words_only = [(text[a:b], text[c:d]) for (a, b), (c, d), token in pairs if token[1:].isalpha()]
            assert all(found.strip() == wanted.strip() and found[0] != " " for found, wanted in words_only), text
        elif not PLACED_DIFFERENTLY & set(text):
            assert codec_of(ours).aligner.spans(text) == expected.offsets, text


def as_lists(batch):
    return {name: array.tolist() for name, array in batch.items()}


@pytest.mark.parametrize("model_type", NEW_TOKENIZERS)
def test_a_family_matches_as_written_and_as_transformers_saves_it(model_type, tmp_path):
    NEW_TOKENIZERS[model_type](tmp_path)
    # This CLIP lacks some bytes, and an unknown token does not say whether it ends a word.
    words = model_type != "clip_text_model"
    assert_same(tmp_path, words=words)
    reference("transformers").AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert_same(tmp_path / "saved", words=words)


@pytest.mark.parametrize("model_type", ["mpnet", "albert", "electra", "camembert"])
def test_the_model_type_alone_gives_the_class_and_its_special_tokens(model_type, tmp_path):
    NEW_TOKENIZERS[model_type](tmp_path)
    write_files(tmp_path, tokenizer_config_json={}, config_json={"model_type": model_type})
    if (spec := tmp_path / "tokenizer.json").exists():
        spec.write_text(json.dumps(json.loads(spec.read_text()) | {"added_tokens": []}))
    assert_same(tmp_path)


@pytest.mark.parametrize("config", [{}, {"pad_token": "!"}])
def test_clip_with_every_byte(config, tmp_path):
    assert_same(whole_clip(tmp_path, config_json={"model_type": "clip"}, tokenizer_config_json=config))


@pytest.mark.parametrize("files", [{}, {"config_json": {"model_type": "clip_text_model"}}])
def test_clips_older_files_need_no_class_name(files, tmp_path):
    tokenizer = jf.load_tokenizer(whole_clip(tmp_path, **files))
    ids = [518, 513, ord("a"), 256 + ord("b"), 256 + ord("1"), 256 + ord("2"), 519]
    assert tokenizer.encode(" THE\n ab12") == ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the ab 1 2"
    assert tokenizer.windows(" THE\n ab12", max_length=9)[0].offsets[1:-1] == [(1, 4), (6, 7), (7, 8), (8, 9), (9, 10)]


def test_modernbert_has_the_generic_class_whatever_its_files_name(tmp_path):
    folder = write_files(tmp_path / "original", config_json={"model_type": "modernbert"})
    NEW_TOKENIZERS["modernbert"](folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    write_files(folder, tokenizer_config_json=config | {"tokenizer_class": "BertTokenizerFast"})
    assert_same(folder)
    codec_of(jf.load_tokenizer(folder)).save(tmp_path)
    assert jf.load_tokenizer(tmp_path).encode(TEXTS[0]) == jf.load_tokenizer(folder).encode(TEXTS[0])


@pytest.mark.parametrize("model_type", ["mpnet", "albert"])
def test_a_lowercase_override_reaches_transformers(model_type, tmp_path):
    NEW_TOKENIZERS[model_type](write_files(tmp_path / "original"))
    cased = jf.load_tokenizer(tmp_path / "original", lowercase=False)
    assert cased.encode("Cat") != cased.encode("cat")
    codec_of(cased).save(tmp_path)
    assert reference("transformers").AutoTokenizer.from_pretrained(tmp_path).encode("Cat") == cased.encode("Cat")


@pytest.mark.parametrize("model_type", NEW_TOKENIZERS)
def test_a_file_gives_the_same_ids_wherever_it_is_cut(model_type, tmp_path, monkeypatch):
    NEW_TOKENIZERS[model_type](tmp_path)
    tokenizer, text = jf.load_tokenizer(tmp_path), "".join(TEXTS)
    expected = tokenizer.encode(text, add_special_tokens=False)
    (tmp_path / "text.txt").write_bytes(text.encode())
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1)
    monkeypatch.setattr(pieces, "BLOCK_CHARACTERS", 200)
    assert len(list(codec_of(tokenizer).stream_file(tmp_path / "text.txt"))) > 3
    assert tokenizer.encode_file(tmp_path / "text.txt").tolist() == expected


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "max_length"},
        {"padding": "max_length", "max_length": 6},
        {"padding": "max_length", "max_length": 15, "truncation": None, "pad_to_multiple_of": 4},
        {"pad_to_multiple_of": 8},
        {"pad_to_multiple_of": 3, "max_length": 6},
        {"pad_to_multiple_of": 7, "truncation": None},
        {"padding_side": "left"},
        {"padding_side": "right", "padding": "max_length"},
    ],
)
def test_padding_matches(options, side, tmp_path):
    config = {"tokenizer_class": "BertTokenizer", "model_max_length": 24, "padding_side": side, "pad_token": "[MASK]"}
    theirs = reference("transformers").AutoTokenizer.from_pretrained(tiny_bert(tmp_path, tokenizer_config_json=config))
    given = {"padding": "longest", "truncation": "longest_first"} | options
    given["truncation"] = given["truncation"] or False
    for texts in [(["the cats sat", "a"],), (["the cats sat", "a"], ["a b c", "d"])]:
        assert as_lists(jf.load_tokenizer(tmp_path)(*texts, **options)) == dict(theirs(*texts, **given))


def test_padding_by_hand(tmp_path):
    tokenizer = jf.load_tokenizer(tiny_bert(tmp_path))
    batch = tokenizer("the", "cat", padding="max_length", max_length=7, padding_side="left")
    assert batch["input_ids"].tolist() == [[0, 0, 2, 5, 3, 6, 3]]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 0, 1, 1]]
    assert tokenizer("the", pad_to_multiple_of=4)["attention_mask"].tolist() == [[1, 1, 1, 0]]
    assert tokenizer([], padding="max_length", max_length=7)["input_ids"].shape == (0, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": True}, "padding=True.*'longest', 'max_length'"),
        ({"padding_side": "up"}, "padding_side='up'"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of=0"),
        ({"padding": "max_length"}, "needs a max_length"),
        ({"padding": "max_length", "max_length": 3, "truncation": None}, "over the limit of 3"),
        ({"pad_to_multiple_of": 8, "max_length": 12}, "a multiple of 8"),
    ],
)
def test_padding_that_cannot_be_given_is_refused(options, message, tmp_path):
    with pytest.raises(jf.InputError, match=message):
        jf.load_tokenizer(tiny_bert(tmp_path))("the cat", **options)


@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizer"])
def test_the_byte_level_classes_of_language_models(name, tmp_path):
    NEW_TOKENIZERS["modernbert"](tmp_path)
    assert_same(
        write_files(tmp_path, tokenizer_config_json={"tokenizer_class": name, "pad_token": "[PAD]"}),
        words=name != "Qwen2Tokenizer",
    )


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("llama", {}), ("llama", {"legacy": True}), ("llama", {"add_prefix_space": False}), ("mistral", {})],
)
def test_byte_fallback(model_type, config, tmp_path):
    write_llama(tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer", "pad_token": "</s>"} | config
    assert_same(
        write_files(tmp_path, tokenizer_config_json=config, config_json={"model_type": model_type}), words=False
    )
    assert codec_of(jf.load_tokenizer(tmp_path)).word_ids("the c\xe9")[-4:] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("write", "config"),
    [
        (write_gemma, {}),
        (write_nllb, {}),
        (write_nllb, {"src_lang": "deu_Latn", "legacy_behaviour": True}),
        (write_deberta, {"do_lower_case": True, "split_by_punct": True, "add_prefix_space": False}),
        (write_generic_tokenizer, {"tokenizer_class": "Qwen3_5Tokenizer"}),
    ],
)
def test_the_ids_and_texts_of_later_classes(write, config, tmp_path):
    write(tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if COMPILES and config.get("split_by_punct"):
        with pytest.raises(jf.CheckpointError, match="split_by_punct needs tokenizers 0.x"):
            jf.load_tokenizer(tmp_path)
        return
    ours, theirs = jf.load_tokenizer(tmp_path), reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert as_lists(ours(TEXTS, TEXTS[::-1])) == dict(theirs(TEXTS, TEXTS[::-1], padding=True))
    for text in TEXTS:
        assert ours.encode(text) == (ids := theirs.encode(text)), text
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
