"""Generating, scoring, zero-shot classifying and training with encoder-decoders, against transformers."""

import copy
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.decoding.transcript import Answer
from tests import tiny
from tests.answers import recorded
from tests.decoding.expected import assert_same_generations, torch_target_scores, transformers_generate
from tests.resources import reference

SOURCES, TARGETS = tiny.random_rows([30, 2, 11, 7, 19]), tiny.random_rows([3, 12, 1, 7, 5], seed=1)
# A tiny model repeats one token unless it is forbidden to.
VARIED = {"max_new_tokens": 14, "no_repeat_ngram_size": 1}


def labelled(*labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {label: id for id, label in enumerate(labels)}}


ENTAILMENT = labelled("contradiction", "neutral", "entailment")


def assert_as_transformers(generator, original, **options):
    for source, ours in zip(SOURCES, generator.generate(SOURCES, **options), strict=True):
        assert_same_generations(ours, transformers_generate(original, source, **options))


@pytest.mark.sweep(but="t5-1|bart-3")
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_a_batch_gives_each_source_transformers_tokens(checkpoint, family, beams):
    original, folder = checkpoint(family)
    assert_as_transformers(jf.Generator(folder), original, num_beams=beams, **VARIED)


@pytest.mark.slow
def test_rows_that_end_early_leave_and_the_cache_grows(checkpoint):
    original, folder = checkpoint("t5")
    options = {"max_new_tokens": 140, "no_repeat_ngram_size": 1}
    rows = [transformers_generate(original, source, eos_token_id=None, **options)[0][0] for source in SOURCES]
    ends = [token for row in rows[1:] for token in row if token not in rows[0]]
    expected = [row[: 1 + next((at for at, token in enumerate(row) if token in ends), 140)] for row in rows]
    assert len(expected[0]) == 140 and max(map(len, expected[1:])) < 100
    ours = jf.Generator(folder).generate(SOURCES, eos_token_id=ends, **options)
    assert [one.token_ids for one in ours] == expected


def test_the_checkpoints_settings_apply(checkpoint, tmp_path):
    original, folder = checkpoint("bart")
    settings = {"num_beams": 3, "min_length": 6, "max_length": 9, "forced_bos_token_id": 0, "length_penalty": 2.0}
    settings |= {"no_repeat_ngram_size": 2, "decoder_start_token_id": 7, "forced_eos_token_id": 2}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    generator = jf.Generator(tmp_path)
    result = generator.generate(SOURCES[0])
    assert_same_generations(result, transformers_generate(original, SOURCES[0], **settings))
    assert list(generator.stream(SOURCES[0])) == [result.text]


def test_an_end_token_that_a_forced_one_bans_is_no_result(checkpoint):
    original, folder = checkpoint("bart")
    options = {"num_beams": 2, "num_return_sequences": 2, "early_stopping": True, "forced_bos_token_id": 0}
    options |= {"eos_token_id": 1, "sequence_bias": [[[1], 20.0]], "max_new_tokens": 12}
    ours = jf.Generator(folder).generate(SOURCES[0], **options)
    assert_same_generations(ours, transformers_generate(original, SOURCES[0], **options))


@recorded
def text_in_transformers(folder, ids, **options):
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(folder)
    return tokenizer.decode(ids, skip_special_tokens=True, **options)


def test_text_streamed_and_from_the_command(checkpoint, capsys):
    _, folder = checkpoint("marian")
    generator = jf.Generator(folder)
    result = generator.generate("the cat", **VARIED)
    assert result.text == text_in_transformers(folder, result.token_ids)
    assert "".join(generator.stream("the cat", **VARIED)) == result.text
    flags = ["--max-new-tokens", "14", "--no-repeat-ngram-size", "1"]
    assert main(["generate", "the cat", "--model", str(folder), *flags]) == 0
    assert capsys.readouterr().out == result.text + "\n"


def test_a_stream_cleans_spaces_as_decoding_does(checkpoint, tmp_path):
    _, folder = checkpoint("t5")
    shutil.copy(folder / "tokenizer.json", tmp_path)
    settings = {"tokenizer_class": "T5Tokenizer", "clean_up_tokenization_spaces": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = jf.load_tokenizer(tmp_path)
    ids, answer = tokenizer.encode("the cat , a <extra_id_0> cat . the cat ?"), Answer(tokenizer, (), ())
    streamed = "".join(answer.add([token], final=False) for token in ids) + answer.add([], final=True)
    assert (
        streamed == text_in_transformers(folder, ids, clean_up_tokenization_spaces=True) == "the cat, a cat. the cat?"
    )


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_targets_are_scored_given_their_sources(checkpoint, family):
    original, folder = checkpoint(family)
    generator = jf.Generator(folder)
    for source, target, scores in zip(SOURCES, TARGETS, generator.score(SOURCES, TARGETS), strict=True):
        tiny.assert_close(scores, torch_target_scores(original, source, target), 1e-4)
    for call in (generator.score, generator.perplexity):
        with pytest.raises(jf.InputError, match=r"Use score\(texts, targets\)"):
            call("the cat")


@recorded
def steered_in_pytorch(model, source, vector):
    model, vector = copy.deepcopy(model), reference("torch").tensor(vector)
    for layer in (model.model.encoder.layers[0], model.model.decoder.layers[0]):
        layer.register_forward_hook(lambda module, inputs, output: output + vector)
    return transformers_generate(model, source, num_beams=2, **VARIED)


@pytest.mark.slow
@pytest.mark.parametrize("ways", [None, pytest.param((2, 2), marks=pytest.mark.sweep)])
def test_both_halves_can_be_steered(checkpoint, ways):
    original, folder = checkpoint("bart")
    vector = 4 * tiny.draw("vector", (1, 1, tiny.WIDTH))
    replace = {"blocks.0.output": lambda x: x + vector, "cross_attention.*[ey]": lambda x: x, "weights": lambda x: x}
    mesh = ways and Mesh(np.reshape(jax.devices(), ways), ("data", "model"))
    ours = jf.Generator(folder, mesh=mesh).generate(SOURCES[:2], replace=replace, num_beams=2, **VARIED)
    for source, one in zip(SOURCES, ours, strict=False):
        assert_same_generations(one, steered_in_pytorch(original, source, vector))


@pytest.mark.slow
def test_on_a_mesh(checkpoint):
    original, folder = checkpoint("t5")
    generator = jf.Generator(folder, mesh=Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model")))
    assert_as_transformers(generator, original, num_beams=3, **VARIED)
    tiny.assert_close(generator.score(SOURCES[0], TARGETS[0]), torch_target_scores(original, SOURCES[0], TARGETS[0]))


@recorded
def zero_shot_in_transformers(folder, text, labels, **options):
    pipeline = reference("transformers").pipeline("zero-shot-classification", str(folder), device="cpu")
    pipeline.tokenizer.model_max_length = tiny.WINDOW
    found = pipeline(text, labels, **options)
    return dict(zip(found["labels"], found["scores"], strict=True))


@pytest.mark.slow(but="bart")
@pytest.mark.filterwarnings("ignore:.*cut")
@pytest.mark.parametrize(
    ("family", "config"), [("bart", ENTAILMENT), ("bert", labelled("ENTAILMENT", "other", "opposite"))]
)
def test_zero_shot_scores_are_the_pipelines(checkpoint, family, config):
    _, folder = checkpoint(family, "sequence-classification", **config)
    classifier, texts = jf.Classifier(folder), ["the cat", "far too long " * 9]
    template = {"hypothesis_template": "the cat sat on a mat, and is {}", "multi_label": True}
    for labels, options in ((["a", "bc", "d e"], {}), (["a", "bc"], template), (["a"], {})):
        for text, result in zip(texts, classifier.classify(texts, candidate_labels=labels, **options), strict=True):
            expected = zero_shot_in_transformers(folder, text, labels, **options)
            assert result.scores == pytest.approx(expected, abs=1e-5)
            assert list(result.scores) == labels and result.label == max(expected, key=expected.get)


def test_zero_shot_from_the_command_and_its_mistakes(checkpoint, tmp_path, capsys):
    _, folder = checkpoint("bart", "sequence-classification", **ENTAILMENT)
    (tmp_path / "in.txt").write_text("the cat\n")
    flags = ["--candidate-label", "a", "--candidate-label", "bc", "--candidate-label", "d e"]
    assert main(["classify", str(tmp_path / "in.txt"), "--model", str(folder), *flags]) == 0
    expected = zero_shot_in_transformers(folder, "the cat", ["a", "bc", "d e"])
    assert json.loads(capsys.readouterr().out)["scores"] == pytest.approx(expected, abs=1e-5)
    classifier = jf.Classifier(folder)
    for options, message in [
        ({"candidate_labels": "a, b"}, "Give a list"),
        ({"candidate_labels": ["a", "a"]}, "'a' twice"),
        ({"candidate_labels": ["a"], "hypothesis_template": "About it."}, "has no {}"),
        ({"candidate_labels": ["a"], "pairs": "b"}, "Leave pairs out"),
        ({"multi_label": True}, "only with candidate_labels"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            classifier.classify("the cat", **options)
    with pytest.raises(jf.InputError, match="label 'entailment'"):
        jf.Classifier(checkpoint("bert", "sequence-classification").folder).classify("a", candidate_labels=["a"])


@recorded
def losses_in_pytorch(model, sources, targets, steps):
    torch, model = reference("torch"), copy.deepcopy(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    (ids, mask), (labels, real) = tiny.pad(sources), tiny.pad(targets)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.tensor(ids), torch.tensor(mask), labels=torch.tensor(np.where(real, labels, -100))).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_fit_takes_pytorchs_steps(checkpoint):
    original, folder = checkpoint("t5")
    model, data = jf.load(folder, config={"dropout_rate": 0.0}), {"source": SOURCES, "target": TARGETS}
    result = jf.training.fit(model, data, epochs=3, optimizer=optax.sgd(0.1), remat=True, progress=False)
    expected = losses_in_pytorch(original, SOURCES, TARGETS, 4)
    tiny.assert_close(result.losses, expected[:3], 1e-4)
    assert jf.training.evaluate(result.model, data, batch_size=2)["loss"] == pytest.approx(expected[3], abs=1e-4)


@recorded
def pair_in_transformers(folder, source, target):
    return dict(reference("transformers").AutoTokenizer.from_pretrained(folder)(source, text_target=target))


def test_marians_targets_are_split_by_the_target_languages_model(checkpoint):
    original, folder = checkpoint("marian")
    ids = pair_in_transformers(folder, "the cat", "the cat")
    assert ids["input_ids"] != ids["labels"]
    expected, generator = torch_target_scores(original, ids["input_ids"], ids["labels"]), jf.Generator(folder)
    tiny.assert_close(generator.score("the cat", "the cat"), expected, 1e-4)
    data = {"source": ["the cat"], "target": ["the cat"]}
    loss = jf.training.evaluate(generator.model, data, tokenizer=generator.tokenizer)["loss"]
    assert loss == pytest.approx(-expected.mean(), abs=1e-4)
