"""T5's and Marian's tokenizers, and checkpoints that have a SentencePiece file but no tokenizer.json."""

import json
import pydoc_data.topics
import shutil
import string
import sys

import jax
import pytest
import sentencepiece

import jaxformers as jf
from jaxformers.decoding.transcript import Answer
from jaxformers.text.tokenizer import codec_of
from tests import tiny
from tests.resources import reference
from tests.text.test_families import TEXTS, assert_same
from tests.tiny_tokenizers import write_marian, write_t5

LINES = pydoc_data.topics.topics["types"].splitlines()
T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
ALBERT_IDS = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": ["[CLS]", "[SEP]", "[MASK]"]}
DEBERTA_IDS = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
DEBERTA_IDS |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}


def train(path, lines=LINES, size=400, **options):
    with path.open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=stream, vocab_size=size, minloglevel=2, **options
        )


def test_t5(tmp_path):
    write_t5(tmp_path)
    assert_same(tmp_path)
    theirs, text = reference("transformers").AutoTokenizer.from_pretrained(tmp_path), "a <extra_id_1>cat <extra_id_0>."
    assert jf.load_tokenizer(tmp_path).encode(text) == theirs.encode(text)


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("T5Tokenizer", "spiece.model", T5_IDS),
        ("AlbertTokenizer", "spiece.model", ALBERT_IDS),
        ("XLMRobertaTokenizer", "sentencepiece.bpe.model", {}),
        ("CamembertTokenizer", "sentencepiece.bpe.model", {}),
        ("DebertaV2Tokenizer", "spm.model", DEBERTA_IDS),
        ("LlamaTokenizer", "tokenizer.model", {"model_type": "bpe", "byte_fallback": True, "size": 600}),
    ],
)
def test_a_sentencepiece_file_alone_gives_transformers_ids(tmp_path, name, file, options):
    train(tmp_path / file, **options)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    ours, theirs = jf.load_tokenizer(tmp_path), reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS, *LINES[:50], "<extra_id_3> </s> <mask> [MASK]"]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_and_its_saved_copy(tmp_path):
    write_marian(tmp_path)
    train(tmp_path / "source.spm")
    train(tmp_path / "target.spm", [line[::-1] for line in LINES])
    models = [sentencepiece.SentencePieceProcessor(str(tmp_path / f"{side}.spm")) for side in ("source", "target")]
    pieces = [model.id_to_piece(id) for model in models for id in range(3, 390)]
    tokens = dict.fromkeys(["</s>", "<unk>", ">>fr<<", "\xe9", *pieces, "<pad>"])
    (tmp_path / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    (tmp_path / "copy").mkdir()
    codec_of(jf.load_tokenizer(tmp_path)).save(tmp_path / "copy")

    theirs = reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    ours = jf.load_tokenizer(tmp_path / "copy")
    for text in [*TEXTS, *LINES[:50], ">>fr<< the end", ">>xx<<a", "a </s> b<pad>"]:
        expected = theirs(text, text_target=text)
        assert ours.encode(text) == expected["input_ids"], text
        assert codec_of(ours).for_targets.encode_rows(text).ids == [expected["labels"]], text
    for text in LINES[:50]:
        ids = theirs.encode(text)
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.encode("a", "b") == theirs.encode("a", "b")


def marian_with(folder, **options):
    write_marian(folder)
    train(folder / "source.spm", size=600, **options)
    shutil.copy(folder / "source.spm", folder / "target.spm")
    model = sentencepiece.SentencePieceProcessor(str(folder / "source.spm"))
    tokens = ["</s>", "<unk>", *map(model.id_to_piece, range(3, len(model))), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    return jf.load_tokenizer(folder), model


def test_marian_decodes_bytes_as_sentencepiece_does(tmp_path):
    tokenizer, model = marian_with(tmp_path, byte_fallback=True)
    text = "caf\xe9 \U0001f600"
    assert "<0xC3>" in model.encode(text, out_type=str) and model.decode(model.encode(text)) == text
    ids, answer = tokenizer.encode(text), Answer(tokenizer, (), ())
    assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert "".join(answer.add([id], final=False) for id in ids) + answer.add([], final=True) == text


def test_marian_follows_rules_that_mark_capitals(tmp_path):
    rules = [(f"{ord(letter):X}", f"B0 {ord(letter.lower()):X}") for letter in string.ascii_uppercase]
    (tmp_path / "in.tsv").write_text("".join(f"{capital}\t{marked}\n" for capital, marked in rules))
    (tmp_path / "out.tsv").write_text("".join(f"{marked}\t{capital}\n" for capital, marked in rules))
    files = {"normalization_rule_tsv": str(tmp_path / "in.tsv"), "denormalization_rule_tsv": str(tmp_path / "out.tsv")}
    (tokenizer, model), text = marian_with(tmp_path, **files), "The Type is None"
    assert "\xb0" in "".join(model.encode(text, out_type=str)) and model.decode(model.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text

    config = tiny.settings("marian", vocab_size=600, pad_token_id=599, eos_token_id=0)[1] | {"model_type": "marian"}
    generator = jf.Generator(jf.init(config, key=jax.random.key(0), head="seq2seq-lm"), tokenizer=tokenizer)
    ids = tokenizer.encode("None")
    says_it = {tuple(ids[:end]): 50 * end for end in range(1, len(ids) + 1)}
    assert generator.generate("a", sequence_bias=says_it).text == "None"
    assert "".join(generator.stream("a", sequence_bias=says_it)) == "None"


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    write_marian(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(jf.CheckpointError, match=r'install "\.\[sentencepiece\]"'):
        patch.setitem(sys.modules, "sentencepiece", None)
        jf.load_tokenizer(tmp_path)
    (tmp_path / "target.spm").write_bytes(b"damaged")
    with pytest.raises(jf.CheckpointError, match="target.spm"):
        jf.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"separate_vocabs": true}')
    with pytest.raises(jf.CheckpointError, match="separate_vocabs"):
        jf.load_tokenizer(tmp_path)
