"""The settings in sentence-transformers' files, against that library."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxformers as jf
from tests import tiny
from tests.fixtures.make_recipes import FOLDER, QUERY, TEXTS, library_answers, library_models
from tests.resources import reference
from tests.tiny import assert_close

KINDS = ("embedding", "pooled", "prompted")
STAGE, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*cut to the model's limit")]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return library_models(tmp_path_factory.mktemp("library"))


@pytest.fixture
def edited(originals, tmp_path):
    """A copy of one of them, with keys added to some files."""

    def copy(kind, changes):
        folder = shutil.copytree(originals[kind], tmp_path / "edited")
        for file, keys in changes.items():
            (folder / file).write_text(json.dumps(read(folder / file) | keys))
        return folder

    return copy


def read(path):
    return json.loads(path.read_text())


def ours(kind, source, **options):
    if kind == "embedding":
        return jf.Embedder(source, **options).embed(TEXTS)
    ranking = jf.Reranker(source, **options).rerank(QUERY, TEXTS)
    return [one.score for one in sorted(ranking, key=lambda one: one.index)]


def assert_follows(kind, folder, tmp_path):
    """As it is, once saved, and once exported."""
    expected, model, tokenizer = library_answers(kind, folder), jf.load(folder), jf.load_tokenizer(folder)
    assert_close(ours(kind, folder), expected, 1e-5)
    jf.save(model, tmp_path / "saved", tokenizer=tokenizer)
    assert_close(ours(kind, tmp_path / "saved"), expected, 1e-5)
    jf.export(jf.load(tmp_path / "saved"), tmp_path / "exported", tokenizer=jf.load_tokenizer(tmp_path / "saved"))
    assert_close(library_answers(kind, tmp_path / "exported"), expected, 1e-5)
    assert_close(ours(kind, tmp_path / "exported"), expected, 1e-5)
    return expected


@pytest.mark.parametrize("kind", KINDS)
def test_layer_norms_truncation_and_cross_encoders_are_followed(originals, kind, tmp_path):
    assert_follows(kind, originals[kind], tmp_path)


@pytest.mark.sweep(but="embedding")
@pytest.mark.parametrize("kind", KINDS)
def test_they_survive_int8(originals, kind, tmp_path):
    tokenizer = jf.load_tokenizer(originals[kind])
    jf.save(jf.quantize(jf.load(originals[kind]), TEXTS, tokenizer=tokenizer), tmp_path / "int8", tokenizer=tokenizer)
    assert_close(ours(kind, tmp_path / "int8"), library_answers(kind, originals[kind]), 0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_stored_folders_open(kind):
    assert_close(ours(kind, FOLDER / kind), read(FOLDER / "expected.json")[kind], 1e-5)


@pytest.mark.parametrize(
    ("kind", "head", "stages"),
    [
        ("embedding", "embedding", ["layer_norm", "dense", "layer_norm", "normalize", "truncate"]),
        ("pooled", "sequence-classification", ["dense", "layer_norm", "dense"]),
        ("prompted", "sequence-classification", []),
    ],
)
def test_the_manifest_is_of_todays_format_and_lists_the_stages(originals, tmp_path, kind, head, stages):
    jf.save(jf.load(originals[kind]), tmp_path / "saved")
    manifest = read(tmp_path / "saved/jaxformers.json")
    assert (manifest["format_version"], manifest["head"]) == (2, head)
    assert [stage["kind"] for stage in manifest["recipe"]["stages"]] == stages
    assert manifest["recipe"].keys() == read(FOLDER.with_name("saved-v1") / "float32/jaxformers.json")["recipe"].keys()


def test_a_cross_encoders_prompt_is_not_left_out_of_ids(originals):
    classifier = jf.Classifier(originals["prompted"])
    with pytest.raises(jf.InputError, match="prompt 'the q: ' cannot be put before token ids"):
        classifier.classify(classifier.tokenizer([QUERY], TEXTS[:1]))


@pytest.mark.parametrize("kind", ["embedding", "pooled"])
def test_parity_compares_the_last_stage(edited, kind):
    report = jf.check_parity(edited(kind, {STAGE: {"config_kwargs": {"hidden_act": "relu"}}}))
    assert report.passed and report.differences[-1].name == ("embedding" if kind == "embedding" else "logits")


def test_dimensions_take_the_place_of_a_saved_truncate_dim(originals):
    library = reference("sentence_transformers").SentenceTransformer(str(originals["embedding"]))
    embedder = jf.Embedder(originals["embedding"])
    expected = library.encode(TEXTS, truncate_dim=9, normalize_embeddings=True)
    assert_close(embedder.embed(TEXTS, dimensions=9), expected, 1e-5)
    assert embedder.embed([]).shape == (0, 7)


@pytest.mark.parametrize("kind", ["pooled", "prompted"])
def test_a_classifier_prompts_pairs(originals, kind):
    library = reference("sentence_transformers").CrossEncoder(str(originals[kind]))
    expected = library.predict([(QUERY, text) for text in TEXTS], activation_fn=reference("torch").nn.Sigmoid())
    results = jf.Classifier(originals[kind]).classify([QUERY] * len(TEXTS), TEXTS)
    assert_close([result.score for result in results], expected, 1e-5)


def test_a_pooling_cross_encoder_takes_another_classifier_only_with_a_key():
    with pytest.raises(jf.CheckpointError, match="gives 1 scores, but the config has 3 labels"):
        jf.load(FOLDER / "pooled", config={"num_labels": 3})
    model = jf.load(FOLDER / "pooled", config={"num_labels": 3}, key=jax.random.key(0))
    assert jax.eval_shape(lambda: model([[2, 5, 3]]).logits).shape == (1, 3)


NINE = {"processing_kwargs": {}, "max_seq_length": 9}


@pytest.mark.parametrize("kind", ["embedding", "prompted"])
@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer_config.json": {"model_max_length": 9}, STAGE: {"processing_kwargs": {}}},
        {"tokenizer_config.json": {"model_max_length": 5}, STAGE: NINE},
        {STAGE: NINE | {"max_seq_length": 5, "tokenizer_args": {"model_max_length": 9}}},
        {STAGE: {"processor_kwargs": {"model_max_length": 5}, "processing_kwargs": {"text": {"max_length": 9}}}},
        {STAGE: {"processing_kwargs": {"text": {"max_length": 12, "truncation": True}, "common": {"max_length": 9}}}},
    ],
)
def test_the_strongest_length_limit_wins(edited, tmp_path, kind, changes):
    with pytest.warns(UserWarning, match="limit of 9 tokens"):
        assert_follows(kind, edited(kind, changes), tmp_path)


@pytest.mark.parametrize(("kind", "name"), [("embedding", "config_args"), ("prompted", "config_kwargs")])
def test_a_stages_config_arguments_are_followed(edited, originals, tmp_path, kind, name):
    arguments = {"hidden_act": "relu", "no_such_key": 1, "revision": "x"}
    folder = edited(kind, {STAGE: {name: arguments, "model_args": {"attn_implementation": "eager"}}})
    expected = assert_follows(kind, folder, tmp_path)
    assert np.abs(expected - library_answers(kind, originals[kind])).max() > 1e-3
    assert not {"no_such_key", "revision"} & read(tmp_path / "exported/config.json").keys()
    assert jf.load(folder, config={"hidden_act": "silu"}).config.hidden_act == "silu"


@pytest.mark.parametrize("kind", KINDS)
def test_a_transformer_in_a_subfolder_with_an_older_file_name(edited, tmp_path, kind):
    folder = edited(kind, {STAGE: NINE})
    (folder / "0_Transformer").mkdir()
    for path in list(folder.iterdir()):
        if path.is_file() and path.name not in ("modules.json", SETTINGS):
            path.rename(folder / "0_Transformer" / path.name.replace("_bert_", "_distilbert_"))
    first, *others = read(folder / "modules.json")
    (folder / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, *others]))
    assert_follows(kind, folder, tmp_path)
    if kind == "embedding":
        assert_close(ours(kind, folder, dtype="int8"), library_answers(kind, folder), 0.02)
        assert jf.check_parity(folder).passed


def test_an_export_keeps_lowercasing(checkpoint, tmp_path):
    library, modules = reference("sentence_transformers"), reference("sentence_transformers.models")
    stage = modules.Transformer(str(checkpoint("roberta", None).folder), max_seq_length=40)
    library.SentenceTransformer(modules=[stage, modules.Pooling(tiny.WIDTH)]).save(
        str(folder := tmp_path / "source"), create_model_card=False
    )
    cased = library_answers("embedding", folder)
    (folder / STAGE).write_text(json.dumps({"do_lower_case": True}))
    assert np.abs(assert_follows("embedding", folder, tmp_path) - cased).max() > 1e-3


@pytest.mark.parametrize(
    ("kind", "file", "keys", "message"),
    [
        ("embedding", STAGE, {"model_args": {"variant": "fp16"}}, "model_kwargs in .* sets variant='fp16'"),
        ("embedding", STAGE, {"model_kwargs": {"use_safetensors": False}}, "use_safetensors=False"),
        ("embedding", STAGE, {"model_kwargs": {"novel": 0}}, "novel=0"),
        ("embedding", STAGE, {"config_kwargs": {"gguf_file": "x"}}, "gguf_file"),
        ("embedding", STAGE, {"novel": 1}, "sentence_bert_config.json sets novel=1"),
        ("embedding", STAGE, {"max_seq_length": "9"}, "max_seq_length='9'"),
        ("embedding", STAGE, {"processing_kwargs": {"text": 3}}, "processing_kwargs"),
        ("embedding", STAGE, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ("embedding", STAGE, {"transformer_task": "fill-mask"}, "transformer_task='fill-mask'"),
        ("embedding", SETTINGS, {"truncate_dim": 0}, "truncate_dim=0"),
        ("embedding", SETTINGS, {"model_type": "SparseEncoder"}, "SpladePooling"),
        ("embedding", SETTINGS, {"model_type": "Another"}, "model_type='Another'"),
        ("embedding", "1_Pooling/config.json", {"novel": True}, "1_Pooling/config.json sets novel"),
        ("embedding", "3_Dense/config.json", {"module_output_name": "scores"}, "module_output_name='scores'"),
        ("prompted", STAGE, {"processing_kwargs": {"common": {"truncation": "only_second"}}}, "only_second"),
        ("prompted", STAGE, {"processing_kwargs": {"text": {"truncation": None}}}, "truncation=None"),
        ("prompted", STAGE, {"query_length": 4}, "query_length=4"),
        ("prompted", SETTINGS, {"default_prompt_name": "absent"}, "default_prompt_name='absent'"),
        ("pooled", STAGE, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "include_prompt=False"),
        ("pooled", "4_Dense/config.json", {"module_output_name": None}, "module_output_name='scores'"),
        ("pooled", "4_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(edited, kind, file, keys, message):
    folder = edited(kind, {file: keys})
    with pytest.raises(jf.CheckpointError, match=message):
        jf.load(folder)
    assert jf.load(folder, head=None).head is None


@pytest.mark.parametrize(
    ("stage", "message"),
    [({"name": "1", "type": "sentence_transformers.models.Dense"}, "Transformer and Dense"), ({}, "one name")],
)
def test_a_stage_after_a_classifier_is_refused(edited, stage, message):
    folder = edited("prompted", {})
    (first,) = read(folder / "modules.json")
    (folder / "modules.json").write_text(json.dumps([first, first | stage]))
    with pytest.raises(jf.CheckpointError, match=message):
        jf.Reranker(folder)


@pytest.mark.parametrize("path", ["torch.nn.modules.activation.ReLU", "mine.Identity"])
def test_an_unknown_activation_is_refused_at_once(edited, path):
    with pytest.raises(jf.CheckpointError, match=f"activation_fn='{path}'"):
        jf.Reranker(edited("prompted", {SETTINGS: {"activation_fn": path}}))


@pytest.mark.parametrize("name", ["other.safetensors", "other.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read(edited, originals, tmp_path, name):
    files = reference("safetensors.numpy")
    folder = edited("embedding", {"config.json": {"transformers_weights": name}})
    other = {key: -value for key, value in files.load_file(folder / "model.safetensors").items()}
    files.save_file(other, folder / "other.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(other, "other.safetensors")}
    (folder / "other.safetensors.index.json").write_text(json.dumps(index))
    expected = assert_follows("embedding", folder, tmp_path)
    assert np.abs(expected - library_answers("embedding", originals["embedding"])).max() > 0.01
    assert "transformers_weights" not in read(tmp_path / "exported/config.json")


@pytest.mark.parametrize("name", ["absent.safetensors", "pytorch_model.bin", 3])
def test_named_weights_that_cannot_be_read_are_refused(edited, name):
    with pytest.raises(jf.CheckpointError, match=f"transformers_weights.*{name}"):
        jf.load(edited("embedding", {"config.json": {"transformers_weights": name}}))
