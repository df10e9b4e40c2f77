"""NLLB's and M2M-100's languages."""

import json

import pytest

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.text.tokenizer import codec_of
from tests import tiny
from tests.answers import recorded
from tests.decoding.expected import torch_target_scores, transformers_generate
from tests.resources import reference
from tests.tiny_tokenizers import write_sentencepiece

TEXT, FRENCH = "the cat, at last.", 297


@recorded
def torch_ids(folder, text, source, target):
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(folder, src_lang=source, tgt_lang=target)
    return dict(tokenizer(text, text_target=text))


@pytest.fixture(scope="module")
def nllb(checkpoint):
    return checkpoint("m2m_100")


def test_the_source_begins_with_its_language_and_the_target_is_forced_to(nllb, capsys):
    generator, ids = jf.Generator(nllb.folder), torch_ids(nllb.folder, TEXT, "deu_Latn", "fra_Latn")
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    ((expected, _),) = transformers_generate(nllb.torch, ids["input_ids"], forced_bos_token_id=FRENCH, **options)
    found = generator.generate(TEXT, src_lang="deu_Latn", tgt_lang="fra_Latn", **options)
    assert found.token_ids == expected and expected[0] == FRENCH
    assert found.text == generator.tokenizer.decode(expected, skip_special_tokens=True) and "Latn" not in found.text
    assert "".join(generator.stream(TEXT, src_lang="deu_Latn", tgt_lang="fra_Latn", **options)) == found.text

    scores = generator.score(TEXT, TEXT, src_lang="deu_Latn", tgt_lang="fra_Latn")
    tiny.assert_close(scores, torch_target_scores(nllb.torch, ids["input_ids"], ids["labels"]))
    flags = "--src-lang deu_Latn --tgt-lang fra_Latn --max-new-tokens 6 --min-new-tokens 6"
    main(["generate", TEXT, "--model", str(nllb.folder), *flags.split()])
    assert capsys.readouterr().out.strip() == found.text.strip()


def test_a_tokenizers_languages_are_the_defaults_and_are_saved(nllb, tmp_path):
    tokenizer = jf.load_tokenizer(nllb.folder, src_lang="deu_Latn", tgt_lang="fra_Latn")
    jf.save(jf.load(nllb.folder), tmp_path / "saved", tokenizer=tokenizer)
    generator = jf.Generator(tmp_path / "saved")
    assert generator.tokenizer.encode(TEXT) == torch_ids(nllb.folder, TEXT, "deu_Latn", "fra_Latn")["input_ids"]
    assert generator.generate(TEXT, max_new_tokens=2).token_ids[0] == FRENCH
    begun = generator.generate(TEXT, decoder_input_ids="the", max_new_tokens=2)
    assert (
        begun.token_ids
        == generator.generate(
            TEXT, decoder_input_ids=[FRENCH, *tokenizer.encode("the")[1:-1]], max_new_tokens=2
        ).token_ids
    )


def test_a_language_that_is_unknown_or_missing_is_an_error(nllb, checkpoint):
    generator = jf.Generator(nllb.folder)
    with pytest.raises(jf.InputError, match="tgt_lang='fra' is none of .* languages.*fra_Latn"):
        generator.generate(TEXT, tgt_lang="fra")
    with pytest.raises(jf.InputError, match="src_lang='</s>'"):
        jf.load_tokenizer(nllb.folder, src_lang="</s>")
    for call in (generator.generate, lambda text: generator.score(text, text)):
        with pytest.raises(jf.InputError, match="Give tgt_lang"):
            call(TEXT)
    with pytest.raises(jf.InputError, match="no tokens for languages"):
        jf.Generator(checkpoint("t5").folder).generate(TEXT, tgt_lang="fra_Latn")


def test_m2m_100s_own_tokenizer(tmp_path):
    transformers = reference("transformers")
    pieces = [*"abcdefghijklmnopqrstuvwxyz,.", "\u2581", "\u2581the", "\u2581cat"]
    write_sentencepiece(tmp_path / "pieces.model", pieces)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *reversed(pieces[1:])]
    (tmp_path / "tokens.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    codes = reference("transformers.models.m2m_100.tokenization_m2m_100").FAIRSEQ_LANGUAGE_CODES["m2m100"]
    theirs = transformers.M2M100Tokenizer(str(tmp_path / "tokens.json"), str(tmp_path / "pieces.model"), "fr", "zu")
    folder = tmp_path / "published"
    folder.mkdir()
    (tmp_path / "tokens.json").rename(folder / "vocab.json")
    (tmp_path / "pieces.model").rename(folder / "sentencepiece.bpe.model")
    (folder / "special_tokens_map.json").write_text(
        json.dumps({"additional_special_tokens": [f"__{code}__" for code in codes]})
    )
    ours, expected = jf.load_tokenizer(folder, src_lang="fr", tgt_lang="zu"), theirs(TEXT, text_target=TEXT)
    assert ours.encode(TEXT) == expected["input_ids"]
    assert codec_of(ours).for_targets.encode_rows(TEXT).ids == [expected["labels"]]
    assert ours.decode(ours.encode("the, the."), skip_special_tokens=True) == "the, the."
