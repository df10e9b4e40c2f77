"""Each setting of a tokenizer's files, against transformers and sentence-transformers."""

import ast
import inspect
import json
import re
import textwrap
from pathlib import Path

import pytest

import jaxformers as jf
from jaxformers.hub.sources import open_source
from jaxformers.text.classes import CLASSES
from jaxformers.text.keys import KEYS
from jaxformers.text.loading import has_tokenizer
from jaxformers.text.tokenizer import codec_of
from jaxformers.text.transformer_stage import SETTINGS_FILES, transformer_stage
from tests import tiny
from tests.resources import reference
from tests.text.samples import tiny_bert, tiny_ctrl, tiny_gpt2, write_files
from tests.tiny_tokenizers import NEW_TOKENIZERS

TEXTS = ["The Café [SEP] cats ' a . <x> ab <y> <|endoftext|> <mask> <unk> b", "ab"]
PAIRS = ["a b c d e", "b"]
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
NO_SEGMENTS = {"model_input_names": ["input_ids", "attention_mask"]}
SEGMENTS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
SPLIT = {"split_special_tokens": True}
CLEAN = {"clean_up_tokenization_spaces": True}
CUT_LEFT = {"truncation": {"direction": "Left", "max_length": 5, "strategy": "OnlyFirst", "stride": 1}}
PADDING = {"strategy": {"Fixed": 99}, "pad_to_multiple_of": 8, "pad_id": 4, "pad_type_id": 1, "pad_token": "[MASK]"}
PAD_LEFT = {"padding": PADDING | {"direction": "Left"}}


def change(file, values):
    """An object among `values` is merged into the one that is there."""
    content = json.loads(file.read_text()) if file.exists() else {}
    for key, value in values.items():
        content[key] = content[key] | value if isinstance(content.get(key), dict) and value else value
    file.write_text(json.dumps(content))


def saved_by_transformers(folder, kind):
    folder.mkdir(exist_ok=True)
    if kind == "bert":
        tiny_bert(folder, tokenizer_config_json={"tokenizer_class": "BertTokenizer"})
    elif kind == "gpt2":
        tiny_gpt2(folder, tokenizer_config_json={"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|endoftext|>"})
    elif kind == "ctrl":
        tiny_ctrl(folder, tokenizer_config_json={"tokenizer_class": "CTRLTokenizer", "pad_token": "<unk>"})
        return folder
    elif kind in NEW_TOKENIZERS:
        NEW_TOKENIZERS[kind](folder)
    elif kind == "roberta":
        tiny.write_roberta_tokenizer(folder)
    else:
        tiny.write_unigram_tokenizer(folder)
    reference("transformers").AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def assert_same(ours, theirs):
    for texts, limit in [((TEXTS,), 200), ((TEXTS,), 6), ((TEXTS, PAIRS), 12)]:
        expected = theirs(*texts, padding=True, truncation=True, max_length=limit)
        assert {name: array.tolist() for name, array in ours(*texts, max_length=limit).items()} == dict(expected)
    ids = theirs.encode(TEXTS[0])
    for skip in (False, True):
        assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize(
    ("kind", "config", "spec"),
    [
        *((kind, config, {}) for kind in NEW_TOKENIZERS for config in ({}, SPLIT | CLEAN | SEGMENTS)),
        ("mpnet", {"do_lower_case": False}, {}),
        ("albert", {"do_lower_case": False}, {}),
        ("albert", {"keep_accents": True, "add_prefix_space": False}, {}),
        ("albert", SEGMENTS, {"post_processor": None}),
        ("camembert", {"add_prefix_space": False}, {}),
        ("clip_text_model", {"pad_token": "!"}, {}),
        ("bert", NO_SEGMENTS, {}),
        ("bert", GENERIC, {}),
        ("bert", {"tokenizer_class": "TokenizersBackend"}, {}),
        ("bert", GENERIC | SEGMENTS, {}),
        ("bert", {"tokenizer_class": "DistilBertTokenizerFast"} | SEGMENTS, {}),
        ("roberta", SEGMENTS, {}),
        *((kind, SPLIT, {}) for kind in ("bert", "gpt2", "roberta", "xlm-roberta", "ctrl")),
        (
            "gpt2",
            SPLIT | {"added_tokens_decoder": {260: {"content": "<x>", "special": True}, 261: {"content": "<y>"}}},
            {},
        ),
        ("ctrl", SPLIT | {"added_tokens_decoder": {7: {"content": "<y>"}}}, {}),
        ("bert", {}, CUT_LEFT),
        ("bert", GENERIC, CUT_LEFT),
        ("bert", {"truncation_side": "right"}, CUT_LEFT),
        ("gpt2", {"padding_side": "left"}, {}),
        ("bert", {}, PAD_LEFT),
        ("bert", {"image_token": "<y>", "extra_special_tokens": ["<x>"]}, {}),
        ("bert", {"extra_special_tokens": {"image_token": "<y>"}, "additional_special_tokens": ["<x>"]}, {}),
        ("bert", {"model_specific_special_tokens": {"image_token": "<y>"}}, {}),
        ("gpt2", {"add_bos_token": True}, {"post_processor": None}),
        *((kind, CLEAN, {}) for kind in ("bert", "gpt2", "xlm-roberta")),
        ("gpt2", CLEAN | {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}, {}),
        ("bert", {}, {"model": {"max_input_chars_per_word": 2, "continuing_subword_prefix": "@@"}}),
        ("bert", GENERIC, {"model": {"max_input_chars_per_word": 2}}),
        ("gpt2", {}, {"model": {"dropout": 1.0}}),
        ("bert", {"do_basic_tokenize": False, "never_split": ["<x>"], "max_length": 3, "never_heard_of": 1}, {}),
        ("bert", {"pad_to_multiple_of": 8, "pad_token_type_id": 1, "init_inputs": [], "vocab_file": "x.txt"}, {}),
    ],
)
def test_a_setting_is_followed_and_survives_saving(kind, config, spec, tmp_path):
    folder = saved_by_transformers(tmp_path / "original", kind)
    change(folder / "tokenizer_config.json", config)
    if spec:
        change(folder / "tokenizer.json", spec)
    expected = reference("transformers").AutoTokenizer.from_pretrained(folder)
    assert_same(jf.load_tokenizer(folder), expected)
    codec_of(jf.load_tokenizer(folder)).save(tmp_path)
    assert_same(jf.load_tokenizer(tmp_path), expected)


def test_the_generic_class_takes_its_pad_token_from_tokenizer_json(tmp_path):
    folder = write_files(saved_by_transformers(tmp_path, "bert"), tokenizer_config_json=GENERIC)
    change(folder / "tokenizer.json", PAD_LEFT)
    assert_same(jf.load_tokenizer(folder), reference("transformers").AutoTokenizer.from_pretrained(folder))


def test_split_special_tokens_in_a_file_and_in_offsets(tmp_path):
    tokenizer, text = jf.load_tokenizer(tiny_gpt2(tmp_path, tokenizer_config_json=SPLIT)), "<|endoftext|>"
    (tmp_path / "text.txt").write_text(text)
    assert tokenizer.encode_file(tmp_path / "text.txt").tolist() == list(text.encode())
    assert tokenizer.windows(text, max_length=20)[0].offsets == [(at, at + 1) for at in range(len(text))]


@pytest.mark.parametrize("config", [NO_SEGMENTS, GENERIC])
def test_runners_give_no_segments_where_transformers_gives_none(config, tmp_path):
    transformers = reference("transformers")
    model = tiny.build("bert", "sequence-classification", num_labels=1).eval()
    model.save_pretrained(saved_by_transformers(tmp_path, "bert"))
    change(tmp_path / "tokenizer_config.json", config)
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)(["the cat"], ["a b c"], return_tensors="pt")
    expected = model(**batch).logits.sigmoid().item()
    assert jf.Reranker(tmp_path).rerank("the cat", ["a b c"])[0].score == pytest.approx(expected, abs=1e-4)
    tokenizer = jf.load_tokenizer(tmp_path)
    assert codec_of(tokenizer).encode_rows(["a"], ["b"]).types is None
    assert not any(tokenizer.windows("a", "b c", max_length=9)[0].token_type_ids)


@pytest.mark.parametrize(("segments", "given"), [(1, False), (2, True)])
def test_roberta_with_berts_tokenizer_gets_the_segments_that_it_has(segments, given, tmp_path):
    model = {"model_type": "roberta", "type_vocab_size": segments, "tokenizer_class": "BertTokenizer"}
    assert ("token_type_ids" in jf.load_tokenizer(tiny_bert(tmp_path, config_json=model))("a", "b")) == given


def sentence_folder(folder, prefix, file, settings):
    stage = saved_by_transformers(folder / prefix, "bert")
    tiny.build("bert", "sequence-classification").bert.save_pretrained(stage)
    change(stage / "tokenizer_config.json", {"do_lower_case": False})
    change(stage / "special_tokens_map.json", {"pad_token": "[PAD]"})
    change(stage / file, settings)
    module = {"idx": 0, "name": "0", "path": prefix, "type": "sentence_transformers.models.Transformer"}
    return write_files(folder, modules_json=[module])


@pytest.mark.parametrize(
    ("prefix", "file", "settings"),
    [
        ("", "bert", {"tokenizer_args": {"do_lower_case": True, "model_max_length": 9}, "max_seq_length": 7}),
        ("", "bert", {"processor_kwargs": SPLIT | NO_SEGMENTS | {"pad_token": "[MASK]"}, "max_seq_length": 7}),
        ("", "roberta", {"do_lower_case": True, "max_seq_length": 7}),
        ("0_Transformer", "xlnet", {"tokenizer_args": {"truncation_side": "left"}, "max_seq_length": 7}),
    ],
)
def test_a_transformer_stage_reaches_the_tokenizer_and_a_saved_copy(prefix, file, settings, tmp_path):
    folder = sentence_folder(write_files(tmp_path / "original"), prefix, f"sentence_{file}_config.json", settings)
    expected = reference("sentence_transformers").SentenceTransformer(str(folder), device="cpu").tokenizer
    assert has_tokenizer(open_source(folder))
    tokenizer, copy = jf.load_tokenizer(folder), write_files(tmp_path / "copy")
    codec_of(tokenizer).save(copy)
    for each in (tokenizer, jf.load_tokenizer(copy)):
        assert_same(each, expected)
        assert each.max_length == expected.model_max_length
    assert_same(tokenizer, reference("transformers").AutoTokenizer.from_pretrained(copy))


def test_the_stages_files_are_those_of_sentence_transformers():
    stage = reference("sentence_transformers.base.modules.transformer").Transformer
    assert tuple(re.findall(r'"(sentence_[\w-]+\.json)"', inspect.getsource(stage.load_config))) == SETTINGS_FILES


def test_the_stage_gives_its_prefix_and_new_names(tmp_path):
    write_files(tmp_path / "0_T", sentence_albert_config_json={"config_args": {"a": 1}})
    write_files(tmp_path, modules_json=[{"path": "./0_T/", "type": "sentence_transformers.models.Transformer"}])
    expected = ("0_T/", {"config_kwargs": {"a": 1}}, "0_T/sentence_albert_config.json")
    assert transformer_stage(open_source(tmp_path)) == expected


def test_saving_exporting_and_converting_keep_chat_templates(tmp_path):
    from jaxformers.checkpoints.writing.conversion import convert

    auto, source = reference("transformers").AutoTokenizer, tmp_path / "source"
    tiny.write(source, "gpt2")
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    auto.from_pretrained(source, chat_template=templates).save_pretrained(source)
    options = {"dtype": None, "head": None, "calibration": None, "overwrite": False, "progress": print}
    convert(str(source), str(tmp_path / "converted"), "jaxformers", **options)
    model, tokenizer = jf.load(source), jf.load_tokenizer(source)
    jf.save(model, tmp_path / "saved", tokenizer=tokenizer)
    jf.export(model, tmp_path / "exported", tokenizer=tokenizer)
    for name in ("converted", "saved", "exported"):
        assert auto.from_pretrained(tmp_path / name).chat_template == templates


@pytest.mark.parametrize(
    ("files", "message"),
    [
        *(({"tokenizer_config_json": {key: ["x"]}}, f"sets {key},") for key in KEYS["tokenizer_config.json"].refused),
        *(
            ({"sentence_bert_config_json": {"tokenizer_args": {key: "x"}}}, f"sentence_bert_config.json sets {key},")
            for key in KEYS["tokenizer_args"].refused
        ),
        ({"sentence_bert_config_json": {"tokenizer_name_or_path": "x"}}, "sets tokenizer_name_or_path"),
        ({"sentence_bert_config_json": {"tokenizer_args": "x"}}, "tokenizer_args should be a JSON object"),
        ({"tokenizer_config_json": {"padding_side": "up"}}, "padding_side is 'up'"),
        ({"tokenizer_config_json": {"truncation_side": "Left"}}, "truncation_side is 'Left'"),
        ({"tokenizer_config_json": {"model_input_names": "input_ids"}}, "model_input_names is 'input_ids'"),
        ({"tokenizer_json": {"model": {"vocab": {"a": 0}, "merges": [], "dropout": 0.1}}}, "sets dropout"),
        (
            {"tokenizer_json": {}, "sentence_bert_config_json": {"tokenizer_args": {"add_eos_token": True}}},
            "sets add_eos_token",
        ),
        ({"modules_json": [{"type": "Transformer", "path": "../other"}]}, "outside its folder"),
    ],
)
def test_refused_by_name(files, message, tmp_path):
    with pytest.raises(jf.CheckpointError, match=message):
        jf.load_tokenizer(tiny_bert(tmp_path, **files))


def keys_named_in(function):
    """A function's parameters, and the keys that it reads or writes in its kwargs or tokenizer_config."""
    source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    holder = r"\b(?:\w*kwargs|tokenizer_config)"
    keys = re.findall(rf"{holder}(?:\[|\.(?:get|pop|setdefault)\()'(\w+)'", source)
    keys += re.findall(rf"'(\w+)' (?:not )?in {holder}\b", source)
    if function.__name__ == "__init__":
        keys += inspect.signature(function).parameters.keys() - {"self", "args", "kwargs"}
    return {key for key in keys if not key.startswith("_")}


def ungrouped(keys, *files):
    grouped = {key for file in files for group in KEYS[file] for key in group}
    return {key for key in keys if key not in grouped and not key.endswith("_token")}


def test_every_key_that_transformers_reads_is_in_a_group():
    transformers = reference("transformers")
    base, fast = transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend
    classes = [base, transformers.PythonBackend, *(getattr(transformers, row.names[0]) for row in CLASSES)]
    readers = [each.__init__ for each in classes]
    readers += [base._from_pretrained, base.save_pretrained, base.save_chat_templates, fast.convert_to_native_format]
    keys = set().union(*map(keys_named_in, readers))
    assert {"split_special_tokens", "strip_accents", "init_inputs"} <= keys
    assert ungrouped(keys, "tokenizer_config.json") == {"repo_id", "commit_message", "token", "save_jinja_files"}
    arguments = keys_named_in(transformers.AutoTokenizer.from_pretrained)
    assert not ungrouped(arguments, "tokenizer_config.json", "tokenizer_args")


@pytest.mark.parametrize("kind", ["bert", "gpt2", "roberta", "xlm-roberta", "ctrl", *NEW_TOKENIZERS])
def test_every_key_that_transformers_saves_is_in_a_group(kind, tmp_path):
    auto = reference("transformers").AutoTokenizer
    tokenizer = auto.from_pretrained(saved_by_transformers(tmp_path, kind))
    if kind != "ctrl":
        tokenizer(TEXTS, padding=True, truncation=True, max_length=9)  # tokenizer.json records the last call.
        tokenizer.save_pretrained(tmp_path)
        spec = json.loads((tmp_path / "tokenizer.json").read_text())
        nested = [f"{name}.{key}" for name in ("truncation", "padding") for key in spec.pop(name)]
        assert not ungrouped([*spec, *nested], "tokenizer.json")
        tokenizer = auto.from_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert not ungrouped(json.loads((tmp_path / "tokenizer_config.json").read_text()), "tokenizer_config.json")


@pytest.mark.parametrize("row", CLASSES, ids=lambda row: row.names[0])
def test_the_table_of_classes_has_transformers_defaults(row):
    theirs = getattr(reference("transformers"), row.names[0])
    assert row.segments == ("token_type_ids" in theirs.model_input_names)
    parameters = {}
    for each in theirs.__mro__[:2]:
        parameters |= inspect.signature(each.__init__).parameters
    tokens = {name.removesuffix("_token"): p.default for name, p in parameters.items() if name.endswith("_token")}
    assert row.tokens == {role: token for role, token in tokens.items() if token}


def test_the_manual_lists_the_same_keys():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    manual = manual.partition("\n## Tokenizers")[2]
    listed, file = set(), None
    for name, group, keys in re.findall(r"^\|([^|]*)\| (followed|harmless|refused) \|([^|]*)\|", manual, re.MULTILINE):
        file = name.strip(" `") or file
        listed |= {(file, group, key.strip("`")) for key in keys.split()}
    table = {(file, group, key) for file, row in KEYS.items() for group, keys in row._asdict().items() for key in keys}
    assert listed == table
