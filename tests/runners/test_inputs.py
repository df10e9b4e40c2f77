"""Padded batches, limits and the messages for mistaken input."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.models.weights import copy_model
from jaxformers.text.codec import Codec
from tests.resources import reference
from tests.tiny import END, WINDOW, assert_close, pad, random_rows, torch_outputs

TEXTS = ["the cat sat on the mat", "hi"]


@pytest.fixture(scope="module")
def generator(checkpoint):
    return jf.Generator(checkpoint("gpt2").folder)


def test_a_generator_takes_the_tokenizers_whole_result(checkpoint, generator):
    batch = generator.tokenizer(TEXTS)
    rows = [generator.tokenizer.encode(text) for text in TEXTS]
    logits = [torch_outputs(checkpoint("gpt2").torch, [row])["logits"][0, -1, :END] for row in rows]
    options = {"max_new_tokens": 1, "suppress_tokens": list(range(END, generator.model.config.vocab_size))}
    left_ids, left_mask = pad(rows, left=True)
    for given in (batch, {"input_ids": left_ids, "attention_mask": left_mask}):
        with warnings.catch_warnings(action="error"):
            results = generator.generate(given, **options)
        assert [one.token_ids for one in results] == [[row.argmax()] for row in logits]
    assert [len(scores) for scores in generator.score(batch)] == [len(row) - 1 for row in rows]
    assert generator.perplexity(generator.tokenizer(TEXTS[0])) == generator.perplexity(TEXTS[0])


def test_segments_in_a_batch_reach_the_model(checkpoint):
    torch_model, folder = checkpoint("bert", "sequence-classification")
    classifier = jf.Classifier(folder)
    batch = classifier.tokenizer(["the cat", "a"], ["b c", "the"])
    ids, mask, types = batch["input_ids"], batch["attention_mask"], batch["token_type_ids"]
    expected = torch_outputs(torch_model, ids, mask, token_type_ids=types, output_hidden_states=True)
    odds = np.exp(expected["logits"])
    assert_close([one.scores["LABEL_1"] for one in classifier.classify(batch)], odds[:, 1] / odds.sum(-1), 1e-5)
    assert_close(jf.Encoder(folder).encode(batch), expected["hidden_states"][-1][:, 0], 1e-4)


def test_padded_ids_without_their_mask_are_refused(generator):
    ids = generator.tokenizer(TEXTS)["input_ids"]
    for given in (ids, ids.tolist(), ids[:, ::-1], ids[1], {"input_ids": ids}):
        with pytest.raises(jf.InputError, match="seem padded.*whole result"):
            generator.score(given)
    with pytest.raises(jf.InputError, match="seem padded"):
        jf.training.evaluate(generator.model, {"text": ids}, tokenizer=generator.tokenizer)
    for given in (np.array(random_rows([ids.shape[1]] * 2)), {"input_ids": ids, "attention_mask": np.ones_like(ids)}):
        assert np.shape(generator.score(given)) == (2, ids.shape[1] - 1)


def test_any_column_of_texts_works_and_a_table_says_to_pick_one(checkpoint):
    pandas, arrow, datasets = map(reference, ("pandas", "pyarrow", "datasets"))
    embedder, columns = jf.Embedder(checkpoint("bert", None).folder, pooling="mean"), {"text": TEXTS, "n": [1, 2]}
    tables = [pandas.DataFrame(columns), arrow.table(columns), datasets.Dataset.from_dict(columns)]
    for column in (*(table["text"] for table in tables), arrow.array(TEXTS), np.array(TEXTS)):
        assert_close(embedder.embed(column), embedder.embed(TEXTS), 0)
        assert_close(embedder.tokenizer(column)["input_ids"], embedder.tokenizer(TEXTS)["input_ids"], 0)
    for table in (*tables, tables[0][["text"]], tables[0].to_records()):
        for method in (embedder.embed, embedder.tokenizer):
            with pytest.raises(jf.InputError, match="Pick a column"):
                method(table)
    for table in (columns, tables[1].to_pylist()):
        with pytest.raises(jf.InputError, match="Pick a column"):
            embedder.embed(table)


def test_a_prompt_is_never_left_out_of_ids(checkpoint):
    embedder = jf.Embedder(checkpoint("bert", None).folder, pooling="mean")
    for given in (embedder.tokenizer(TEXTS), ["a", [2, 5, 3]]):
        with pytest.raises(jf.InputError, match="prompt 'q: ' cannot be put before token ids"):
            embedder.embed(given, prompt="q: ")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "attention_mask and input_ids differ in shape"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 2]]}, "Row 0 of attention_mask"),
        ({"input_ids": [[1, 2]], "position_ids": [[3, 4]]}, "holds 'position_ids'"),
        ({"input_ids": [[1, 2]], "token_type_ids": [[0, 1]]}, "no token_type_ids"),
    ],
)
def test_nothing_in_a_batch_is_ignored(generator, batch, message):
    with pytest.raises(jf.InputError, match=message):
        generator.generate(batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": "."}, "Use stop_strings"),
        ({"max_tokens": 3}, "Use max_new_tokens"),
        ({"temperature": -1, "do_sample": True}, "Give 0 for greedy search"),
        ({"response_format": {}}, "Use json_schema"),
        ({"do_sample": True, "num_return_sequences": 10**9}, "from 1 to 100000"),
    ],
)
def test_a_mistaken_option_says_what_to_use(generator, options, message):
    with pytest.raises(jf.InputError, match=message):
        generator.generate("hi", **options)


def test_beams_that_would_not_fit_are_refused_before_any_cache_is_made(generator, monkeypatch):
    # As deep as the tiny model is narrow: 72 KiB a token, like GPT-2.
    model = copy_model(generator.model)
    model.backbone.spec = dataclasses.replace(model.backbone.spec, schedule=(0,) * 288)
    model.config = dataclasses.replace(model.config, max_position_embeddings=1024)
    monkeypatch.delattr("jaxformers.decoding.pool.Pool.new_memory")
    with pytest.raises(jf.InputError, match=r"600 tokens needs 4\.1 GB of cache, but the limit is 999.*at most 31 "):
        jf.Generator(model, cache_mb=1000).generate([5] * 600, num_beams=128, max_new_tokens=424)


def test_a_huge_text_is_refused_without_tokenizing_it(checkpoint, generator, monkeypatch):
    bare_ids = Codec.bare_ids

    def only_short(codec, texts):
        assert sum(map(len, texts)) < 10_000
        return bare_ids(codec, texts)

    monkeypatch.setattr(Codec, "bare_ids", only_short)
    folder = checkpoint("bert").folder
    for method in (
        generator.generate,
        generator.stream,
        generator.score,
        jf.Encoder(folder).encode,
        jf.MaskFiller(folder).fill,
    ):
        with pytest.raises(jf.InputError, match=f"30,000,000 characters.*limit of {WINDOW} tokens"):
            method("the cat " * 3_750_000)


def test_a_bad_item_is_named_by_its_index(checkpoint, generator):
    folder = checkpoint("bert", "token-classification").folder
    for method in (generator.generate, jf.Encoder(folder).encode, jf.Tagger(folder).tag):
        with pytest.raises(jf.InputError, match="None.* at index 5000"):
            method(["a"] * 5000 + [None])


def test_answer_and_fill_take_lists(checkpoint):
    answerer = jf.Answerer(checkpoint("bert", "question-answering").folder)
    alone = [answerer.answer("who?", text).text for text in TEXTS]
    assert [one.text for one in answerer.answer("who?", TEXTS)] == alone
    assert [one.text for one in answerer.answer(["who?", "who?"], TEXTS)] == alone
    assert len(answerer.answer(["who?", "why?", "what?"], TEXTS[0])) == 3
    with pytest.raises(jf.InputError, match="3 questions but 2 contexts"):
        answerer.answer(["a", "b", "c"], TEXTS)
    filled = jf.MaskFiller(checkpoint("bert").folder).fill(["[MASK] cat [MASK]", " ", "the [MASK]"], top_k=1)
    assert list(map(len, filled)) == [2, 0, 1]


def test_a_command_adds_up_the_cut_texts_of_its_chunks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jaxformers.cli.model_options._CHUNK_CHARACTERS", 1)
    (tmp_path / "texts.txt").write_text("a b c d e f g\n" * 3)
    model = str(Path(__file__).parents[1] / "fixtures" / "saved-v1" / "float32")
    assert main(["embed", str(tmp_path / "texts.txt"), "--model", model]) == 0
    assert capsys.readouterr().err == "Note: 3 texts were cut to the model's limit of 6 tokens.\n"
