"""The table of keys holds all that upstream saves or accepts, and the docs hold the table."""

import inspect
import json
import re
from pathlib import Path

import pytest

from jaxformers.checkpoints.reading.keys import KEYS
from tests.fixtures.make_recipes import library_models
from tests.resources import reference

STAGES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
STAGE, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"


def assert_listed(table, keys):
    assert keys, "upstream's source has changed, and this test no longer finds its keys"
    assert set(keys) - {key for group in KEYS[table] for key in group} == set()


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return {one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)} - {"self"}


def looked_up(name, *sources):
    """The keys that the code reads from the dict called `name`."""
    text = "".join(map(inspect.getsource, sources))
    return set(re.findall(rf'\b{name}(?:\[|\.get\(|\.pop\()\s*"(\w+)"', text))


def test_every_key_that_sentence_transformers_saves(tmp_path):
    for folder in library_models(tmp_path).values():
        for file in (STAGE, SETTINGS):
            assert_listed(file, json.loads((folder / file).read_text()))
        for module in json.loads((folder / "modules.json").read_text()):
            assert_listed("modules.json", module)
            if module["path"]:
                saved = json.loads((folder / module["path"] / "config.json").read_text())
                assert_listed(module["type"].rpartition(".")[2], saved)


def test_every_key_that_sentence_transformers_accepts():
    library, modules = reference("sentence_transformers"), reference("sentence_transformers.models")
    base = reference("sentence_transformers.base.model").BaseModel
    assert_listed("modules.json", looked_up("module_config", base._load_config_modules, base.save))
    models = (base, library.SentenceTransformer, library.CrossEncoder)
    assert_listed(
        SETTINGS, looked_up("model_config", base._load_config_modules, *(m._parse_model_config for m in models))
    )
    assert_listed(SETTINGS, looked_up("config", *(model._get_model_config for model in models)))

    transformer = modules.Transformer
    assert_listed(STAGE, {*arguments(transformer.__init__), *transformer.config_keys} - {"model_name_or_path"})
    assert_listed(STAGE, re.findall(r'"(\w+_(?:kw)?args)"', inspect.getsource(transformer._load_init_kwargs)))
    assert_listed("processing_kwargs", transformer._VALID_PROCESSING_KWARGS_KEYS)
    for name in STAGES:
        stage = getattr(modules, name)
        assert_listed(name, {*arguments(stage.__init__), *stage.config_keys, *stage.config_key_renames})
    assert_listed("Pooling", inspect.getmodule(modules.Pooling)._LEGACY_POOLING_MODE_KWARGS)


def test_every_argument_that_transformers_takes_from_a_stage():
    transformers = reference("transformers")
    load, call = transformers.PreTrainedModel.from_pretrained, transformers.PreTrainedTokenizerBase.__call__
    taken = arguments(load) | looked_up("kwargs", load)
    assert_listed("model_kwargs", {key for key in taken if key[0] != "_"} - {"pretrained_model_name_or_path"})
    assert_listed("processing_kwargs.text", (arguments(call) | looked_up("kwargs", call)) - {"text"})
    config = transformers.PreTrainedConfig
    taken = arguments(config.from_pretrained) | looked_up("kwargs", config._get_config_dict)
    internal = {"pretrained_model_name_or_path", "_from_auto", "_from_pipeline", "_commit_hash"}
    assert_listed("config_kwargs", taken - internal)


def test_every_key_of_a_generation_config():
    config = reference("transformers").GenerationConfig
    assert_listed("generation_config.json", {*config().to_dict(), *looked_up("kwargs", config.__init__)})


@pytest.mark.parametrize("table", KEYS)
def test_a_key_is_in_one_group(table):
    keys = [key for group in KEYS[table] for key in group]
    assert len(keys) == len(set(keys))


def test_the_docs_hold_the_table():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text().partition("\n## Tokenizers")[0]
    documented, table = set(), None
    for name, group, keys in re.findall(r"^\|(.*?)\| (followed|harmless|refused) \|(.*?)\|", page, re.MULTILINE):
        table = name.strip(" `") or table
        documented |= {(table, group, key) for key in re.findall(r"`(.+?)`", keys)}
    groups = [(table, group, keys) for table in KEYS for group, keys in KEYS[table]._asdict().items()]
    assert documented == {(table, group, key) for table, group, keys in groups for key in keys}
