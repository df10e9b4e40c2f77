"""sentence-transformers folders, through `Embedder`, against that library."""

import json
import shutil

import numpy as np
import pytest

import jaxformers as jf
from tests.resources import reference
from tests.tiny import assert_close

TEXTS = ["the cat", "", "a b c d e f g h i j k l m n o p q r s", "Why not?"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
pytestmark = pytest.mark.filterwarnings("ignore:.*cut to the model's limit")


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    """A folder as that library saves it today, with every kind of stage."""
    library, torch = reference("sentence_transformers"), reference("torch")
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    torch.manual_seed(0)
    stages = [
        Transformer(str(checkpoint("bert", None).folder), max_seq_length=12),
        Pooling(32, MODES, include_prompt=False),
        Dense(192, 24),
        Dense(24, 24, bias=False, activation_function=None),
        Normalize(),
    ]
    model = library.SentenceTransformer(
        modules=stages, prompts={"query": "q: ", "long": "the d: "}, default_prompt_name="query"
    )
    folder = tmp_path_factory.mktemp("recipe")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def theirs(folder, texts=TEXTS, **options):
    return reference("sentence_transformers").SentenceTransformer(str(folder)).encode(texts, **options)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("options", [{}, {"prompt_name": "long"}, {"prompt": ""}, {"prompt": "a b "}])
def test_todays_form_with_its_prompts(saved, options):
    assert_close(jf.Embedder(saved).embed(TEXTS, **options), theirs(saved, **options), 1e-5)


def test_the_older_form(folder):
    def old_types(modules):
        return [m | {"type": "sentence_transformers.models." + m["type"].rpartition(".")[2]} for m in modules]

    flags = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    edit(folder / "modules.json", old_types)
    edit(
        folder / "1_Pooling/config.json",
        lambda _: {"word_embedding_dimension": 32} | {f"pooling_mode_{f}": True for f in flags},
    )
    edit(folder / "sentence_bert_config.json", lambda _: {"max_seq_length": 9, "do_lower_case": False})
    (folder / "config_sentence_transformers.json").unlink()
    shutil.rmtree(folder / "4_Normalize")
    expected = theirs(folder)
    assert_close(jf.Embedder(folder).embed(TEXTS), expected, 1e-5)
    assert_close(jf.load(folder)(**jf.load_tokenizer(folder)(TEXTS, truncation=True)).embedding, expected, 1e-5)


def test_the_recipe_travels_through_quantize_and_save(saved, tmp_path):
    tokenizer = jf.load_tokenizer(saved)
    jf.save(jf.quantize(jf.load(saved), tokenizer=tokenizer), tmp_path / "int8", tokenizer=tokenizer)
    assert_close(jf.Embedder(tmp_path / "int8").embed(TEXTS), theirs(saved), 0.02)


def test_results_keep_their_order_over_many_chunks(saved):
    embedder = jf.Embedder(saved)
    with pytest.warns(UserWarning, match="1100 texts were cut to the model's limit of 12 tokens"):
        assert_close(embedder.embed(iter(TEXTS * 1100)), np.tile(theirs(saved), (1100, 1)), 1e-5)
    assert embedder.embed([]).shape == (0, 24) and embedder.embed("the cat").shape == (24,)


def test_fewer_dimensions_are_of_unit_length_again(saved):
    expected = theirs(saved, truncate_dim=5, normalize_embeddings=True)
    assert_close(jf.Embedder(saved).embed(TEXTS, dimensions=5), expected, 1e-5)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda m: [*m, {"type": "sentence_transformers.models.LSTM", "path": "5"}], "'LSTM'"),
        ("modules.json", lambda m: [*m, {"type": "mine.Normalize", "path": "5"}], "'mine.Normalize'"),
        ("1_Pooling/config.json", lambda c: c | {"pooling_mode": "median"}, "'median'"),
        ("2_Dense/config.json", lambda c: c | {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", lambda c: c | {"activation_function": "os.system"}, "os.system"),
    ],
)
def test_an_unknown_stage_is_refused(folder, file, change, message):
    edit(folder / file, change)
    with pytest.raises(ValueError, match=message):
        jf.load(folder)
    assert jf.load(folder, head=None).head_name is None


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prompt_name": "other"}, "'other'.*'query'"), ({"dimensions": 25}, "25.*1 to 24"), ({"texts": [3.5]}, "3.5")],
)
def test_bad_options_are_named(saved, options, message):
    with pytest.raises(ValueError, match=message):
        jf.Embedder(saved).embed(**{"texts": TEXTS} | options)
