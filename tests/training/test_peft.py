"""Adapters go from peft to here and back, and give the same logits."""

import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxformers as jf
from jaxformers.checkpoints.reading.keys import KEYS
from jaxformers.checkpoints.reading.peft.settings import TASK_TYPES
from jaxformers.cli import main
from tests import tiny
from tests.resources import MINILM, needs_pytorch, on_hub, reference
from tests.training.test_lora import with_random_adapters

pytestmark = [pytest.mark.slow, needs_pytorch, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

KEY = jax.random.key(0)
ROWS = tiny.random_rows([9, 9], vocab=tiny.VOCAB - 2)
ROWS = [[*row, 2] for row in ROWS]  # BART classifies a row at its end token.
IDS = np.array(ROWS)
QV = {"target_modules": ["q_proj", "v_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.1\..*q_proj": 5}, "alpha_pattern": {"0.self_attn.q_proj": 3}}


def peft_adapter(model, base, folder, head, **settings):
    """Saves a random adapter on a copy of the PyTorch `model`, and returns that."""
    torch, peft = reference("torch"), reference("peft")
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": TASK_TYPES.get(head)} | settings)
    model = copy.deepcopy(model)
    model.name_or_path = model.config.name_or_path = str(base)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if weight.requires_grad:
                weight += torch.from_numpy(tiny.draw(f"{name}.change", tuple(weight.shape))) / 2
    adapted.save_pretrained(folder)
    return adapted


def ours(model):
    return np.asarray(getattr(model(**tiny.inputs(model, IDS)), output_of(model)))


def output_of(model):
    others = {None: "last_hidden_state", "question-answering": "end_logits"}
    return others.get(model.head_name) or tiny.output_of(model.head_name)


def theirs(adapted, like):
    torch, inputs = reference("torch"), tiny.inputs(like, IDS, np.ones_like(IDS))
    with torch.no_grad():
        outputs = adapted(**{name: torch.tensor(value) for name, value in inputs.items()})
    return outputs["text_embeds" if like.head_name == "embedding" else output_of(like)].numpy()


def in_peft(model, torch_base, folder):
    jf.training.save_lora(model, folder, format="peft")
    return reference("peft").PeftModel.from_pretrained(copy.deepcopy(torch_base), folder).eval()


def assert_same(actual, expected, record_property):
    record_property("error", float(np.abs(actual - expected).max()))
    tiny.assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("bert", "sequence-classification", {"target_modules": ["query", "value", "dense"]}),
        ("gpt2", "causal-lm", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["ln_f"]}),
        ("llama", "causal-lm", {"target_modules": ["q_proj", "v_proj", "up_proj"], **PATTERNS}),
        ("t5", "seq2seq-lm", {"target_modules": r".*(SelfAttention\.q|EncDecAttention\.v|wi)"}),
        ("bert", "masked-lm", {"target_modules": ["key"], "bias": "all"}),
        ("bert", "masked-lm", {"target_modules": ["key"], "bias": "lora_only", "modules_to_save": ["cls"]}),
        ("bert", "question-answering", {"target_modules": ["key"], "modules_to_save": ["value"]}),
        ("modernbert", "sequence-classification", {"target_modules": "all-linear"}),
        ("roberta", "sequence-classification", {"layers_to_transform": 0, "target_modules": ["value"]}),
        ("gpt_neox", "causal-lm", {"target_modules": ["query_key_value"], "modules_to_save": ["lm_head"]}),
        ("llama", "causal-lm", QV | {"modules_to_save": ["lm_head"]}),
        ("llama", "causal-lm", QV | {"modules_to_save": ["embed_tokens"]}),
        ("llama", "causal-lm", QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", "causal-lm", {"target_modules": ["k_proj", "embed_tokens"], "ensure_weight_tying": True}),
        ("llama", "causal-lm", {"target_modules": ["k_proj", "embed_tokens", "lm_head"]}),
        ("t5", "seq2seq-lm", {"target_modules": ["k", "lm_head"], "exclude_modules": ".*encoder.*"}),
        ("llama", "causal-lm", {"target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"], "use_dora": True}),
        ("gpt2", "causal-lm", {"target_modules": ["c_attn", "wte"], "use_dora": True}),
        ("phi3", "causal-lm", {"target_modules": ["qkv_proj", "gate_up_proj"], "use_dora": True}),
    ],
)
def test_pefts_adapter_gives_its_logits_here_and_goes_back(
    checkpoint, family, head, settings, tmp_path, record_property
):
    base = checkpoint(family, head)
    adapted = peft_adapter(*base, tmp_path / "peft", head, **settings)
    model = jf.load(tmp_path / "peft")
    expected = theirs(adapted, model)
    assert np.abs(expected - theirs(base.torch, model)).max() > 0.05
    assert_same(ours(model), expected, record_property)
    tiny.assert_close(ours(jf.training.load_lora(jf.load(base.folder), tmp_path / "peft")), expected)

    tiny.assert_close(theirs(in_peft(model, base.torch, tmp_path / "back"), model), expected)
    tiny.assert_close(ours(jf.load(tmp_path / "back")), expected)
    jf.training.save_lora(model, tmp_path / "own.safetensors")
    tiny.assert_close(ours(jf.training.load_lora(jf.load(base.folder), tmp_path / "own.safetensors")), expected)
    jf.export(jf.training.merge_lora(model), tmp_path / "merged")
    tiny.assert_close(theirs(type(base.torch).from_pretrained(tmp_path / "merged"), model), expected)


@pytest.mark.sweep(but="^(bert|qwen3|bart)$")
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_every_product_of_every_family(checkpoint, family, tmp_path, record_property):
    base = checkpoint(family)
    has_experts = "num_experts" in tiny.CONFIGS[family]
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if has_experts else "all-linear"
    adapted = peft_adapter(*base, tmp_path / "peft", tiny.main_head(family), target_modules=targets)
    model = jf.load(tmp_path / "peft")
    expected = theirs(adapted, model)
    assert np.abs(expected - theirs(base.torch, model)).max() > 0.05
    assert_same(ours(model), expected, record_property)
    tiny.assert_close(theirs(in_peft(model, base.torch, tmp_path / "back"), model), expected)


def trained(model, data):
    return jf.training.fit(model, data, epochs=4, learning_rate=2e-2, progress=False).model


@pytest.mark.sweep(but="bert|llama")
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5"])
def test_an_adapter_trained_here_gives_its_logits_in_peft(checkpoint, family, tmp_path, record_property, monkeypatch):
    folder, options, data = checkpoint(family).folder, {}, {"text": ROWS}
    if family == "bert":  # Its checkpoint has neither a classifier nor a pooler.
        options = {"head": "sequence-classification", "key": KEY, "config": {"id2label": dict(enumerate("abc"))}}
        data["label"] = ["c", "a"]
    elif family == "t5":
        data = {"source": ROWS, "target": ROWS[::-1]}
    base = jf.load(folder, **options)
    model = trained(jf.training.add_lora(base, key=KEY, rank=4, alpha=6, dropout=0.1), data)
    assert np.abs(ours(model) - ours(base)).max() > 0.05

    jf.training.save_lora(model, tmp_path / "peft", format="peft")
    auto = {"bert": "SequenceClassification", "t5": "Seq2SeqLM"}.get(family, "CausalLM")
    labels = {"num_labels": 3} if family == "bert" else {}
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "peft")  # PEFT follows the way to the base from the working folder.
        adapted = getattr(reference("peft"), f"AutoPeftModelFor{auto}").from_pretrained(".", **labels)
    assert adapted.peft_config["default"].lora_dropout == 0.1
    assert_same(ours(model), theirs(adapted.eval(), model), record_property)
    again = jf.load(tmp_path / "peft")
    tiny.assert_close(ours(again), ours(model), 1e-4)
    assert again.config.labels == model.config.labels


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    """An adapter on the queries and values: peft's model, and its folder."""
    folder = tmp_path_factory.mktemp("adapter")
    return tiny.Tiny(peft_adapter(*checkpoint("llama"), folder, "causal-lm", **QV, **PATTERNS), folder)


def test_gradients_are_pefts_and_leave_the_keys_alone(llama, tmp_path):
    torch, adapted, model = reference("torch"), copy.deepcopy(llama.torch), jf.load(llama.folder)
    adapted(torch.tensor(IDS)).logits.square().mean().backward()
    torch.optim.SGD(adapted.parameters(), lr=1.0).step()
    adapted.save_pretrained(tmp_path / "theirs")

    optimizer = optax.sgd(1.0)
    step = jf.training.make_step(lambda model, ids, key: (model(ids).logits ** 2).mean(), optimizer)
    model = step(model, optimizer.init(jf.training.trainable(model)), IDS)[0]
    jf.training.save_lora(model, tmp_path / "ours", format="peft")
    actual, expected = (load_file(tmp_path / side / "adapter_model.safetensors") for side in ("ours", "theirs"))
    assert actual.keys() == expected.keys()
    for name in expected:
        tiny.assert_close(actual[name], expected[name], 1e-4)
    tiny.assert_close(ours(model), theirs(adapted, model))


def test_a_runner_takes_the_folder_with_its_bases_tokenizer(llama, checkpoint):
    ids = jf.load_tokenizer(checkpoint("llama").folder).encode("the cat")
    assert jf.load_tokenizer(llama.folder).encode("the cat") == ids
    expected = llama.torch.generate(input_ids=reference("torch").tensor([ids]), max_new_tokens=4, do_sample=False)
    assert (
        list(jf.Generator(llama.folder).generate("the cat", max_new_tokens=4).token_ids)
        == expected[0, len(ids) :].tolist()
    )


def test_other_types_a_mesh_and_converting(llama, tmp_path):
    expected = theirs(llama.torch, jf.load(llama.folder))
    for dtype in ("bfloat16", "int8"):
        model = jf.load(llama.folder, dtype=dtype)
        assert model.dtype == dtype
        assert tiny.cosines(ours(model), expected).min() > 0.99
    tiny.assert_close(ours(jf.load(llama.folder, mesh=jax.make_mesh((2, 2), ("data", "model")))), expected)
    main(["convert", str(llama.folder), "--output", str(tmp_path / "merged")])
    tiny.assert_close(ours(jf.load(tmp_path / "merged")), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
def test_an_adapter_may_add_words(checkpoint, family, tmp_path):
    base = checkpoint(family)
    larger = copy.deepcopy(base.torch)
    larger.resize_token_embeddings(tiny.VOCAB + 4, mean_resizing=False)
    adapted = peft_adapter(
        larger, base.folder, tmp_path, "causal-lm", **QV, modules_to_save=["embed_tokens", "lm_head"]
    )
    model = jf.load(tmp_path)
    tiny.assert_close(ours(model), theirs(adapted, model))
    with pytest.raises(jf.CheckpointError, match="vocabulary"):
        jf.training.load_lora(jf.load(base.folder), tmp_path)


@pytest.mark.parametrize(("family", "saved"), [("t5", None), ("t5", ["lm_head"]), ("bart", None)])
def test_an_encoder_decoders_adapter_may_add_words(checkpoint, family, saved, tmp_path):
    base, targets = checkpoint(family), ["q", "q_proj"]
    larger = copy.deepcopy(base.torch)
    larger.resize_token_embeddings(tiny.VOCAB + 4, mean_resizing=False)
    adapted = peft_adapter(
        larger, base.folder, tmp_path / "peft", "seq2seq-lm", target_modules=targets, modules_to_save=saved
    )
    model = jf.load(tmp_path / "peft")
    assert model.config.vocab_size == tiny.VOCAB + 4
    tiny.assert_close(ours(model), expected := theirs(adapted, model))
    tiny.assert_close(theirs(in_peft(model, larger, tmp_path / "back"), model), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
def test_an_adapter_of_the_output_table_alone(checkpoint, family, tmp_path):
    base = checkpoint(family)
    adapted = peft_adapter(*base, tmp_path / "peft", "causal-lm", target_modules=["lm_head"])
    model = jf.load(tmp_path / "peft")
    tiny.assert_close(ours(model), expected := theirs(adapted, model))
    # PEFT stores the table under its LoRA too, which a tied model shares with its words.
    assert list(jf.training.trainable(model)) == ["backbone.words.weight"] * (family == "llama") + [
        "head.decoder.weight"
    ]
    jf.training.save_lora(model, tmp_path / "own.safetensors")
    tiny.assert_close(ours(jf.training.load_lora(jf.load(base.folder), tmp_path / "own.safetensors")), expected)
    jf.save(jf.training.merge_lora(model), tmp_path / "merged")
    tiny.assert_close(ours(jf.load(tmp_path / "merged")), expected)


def test_adapters_of_experts_are_refused_by_name_in_both_directions(checkpoint, tmp_path):
    base = checkpoint("qwen3_moe")
    with pytest.raises(jf.InputError, match="no adapter that experts share"):
        jf.training.save_lora(jf.training.add_lora(jf.load(base.folder), key=KEY), tmp_path / "ours", format="peft")
    peft_adapter(*base, tmp_path / "peft", "causal-lm", **QV, target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(jf.CheckpointError, match="target_parameters"):
        jf.load(tmp_path / "peft")


def test_a_model_beside_the_adapter_is_its_base_and_a_pickle_is_read(llama, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama").folder, tmp_path / "both")
    llama.torch.save_pretrained(folder, safe_serialization=False)
    edit(folder, base_model_name_or_path="./absent")
    model = jf.load(folder)
    tiny.assert_close(ours(model), theirs(llama.torch, model))


def test_parts_that_were_not_asked_for_are_passed_over(checkpoint, tmp_path):
    adapted = peft_adapter(*checkpoint("t5"), tmp_path, "seq2seq-lm")
    model = jf.load(tmp_path, head="encoder")
    tiny.assert_close(ours(model), theirs(adapted.get_encoder(), model))


def test_a_backbone_alone_has_no_prefix_in_peft(checkpoint, tmp_path):
    folder = checkpoint("clip_text_model").folder
    model = with_random_adapters(jf.load(folder, head=None))
    adapted = in_peft(model, reference("transformers").CLIPTextModel.from_pretrained(folder), tmp_path)
    tiny.assert_close(ours(model), theirs(adapted, model))


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora and the tensors of .* disagree"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"lora_dropout": 1}, "lora_dropout=1"),
        ({"lora_alpha": "16"}, "lora_alpha='16'"),
        ({"rank_pattern": ["v_proj"]}, "rank_pattern.*should be a dict"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is no regular expression"),
        ({"r": 4}, "q_proj.lora_A.weight is .3, 32. there"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its target_modules leaves out"),
        ({"layers_to_transform": [1]}, "layers_to_transform leaves out"),
        ({"task_type": "SEQ_CLS"}, "missing: score.weight"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "'seq2seq-lm' head"),
        ({"base_model_name_or_path": None}, "load_lora"),
        ({"base_model_name_or_path": "./absent"}, "adapter for './absent'"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(llama, changes, message, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "edited")
    edit(folder, **changes)
    with pytest.raises(jf.CheckpointError, match=message):
        jf.load(folder)


def test_mistakes_are_named(llama, checkpoint, tmp_path):
    base, folder = checkpoint("llama").folder, shutil.copytree(llama.folder, tmp_path / "edited")
    model, weights = jf.load(folder), folder / "adapter_model.safetensors"
    for other in (checkpoint("gpt2"), checkpoint("llama", num_hidden_layers=1)):
        with pytest.raises(jf.CheckpointError, match="does not fit this model. There is no place for"):
            jf.training.load_lora(jf.load(other.folder), folder)
    with pytest.raises(jf.CheckpointError, match="no file adapter_config.json"):
        jf.training.load_lora(jf.load(base), base)
    with pytest.raises(jf.InputError, match="Give its folder"):
        jf.training.load_lora(jf.load(base), weights)
    with pytest.raises(jf.CheckpointError, match="Merge it"):
        jf.check_parity(folder)
    with pytest.raises(jf.InputError, match="holds a model"):
        jf.training.save_lora(model, shutil.copytree(base, tmp_path / "base"), format="peft", overwrite=True)
    with pytest.raises(jf.InputError, match="overwrite=True"):
        jf.training.save_lora(model, folder, format="peft")
    with pytest.raises(jf.InputError, match="format='gguf'"):
        jf.training.save_lora(model, tmp_path / "new", format="gguf")

    save_file(dict(sorted(load_file(weights).items())[1:]), weights)
    with pytest.raises(jf.CheckpointError, match="only half of the adapter"):
        jf.load(folder)
    edit(folder, base_model_name_or_path=str(folder))
    with pytest.raises(jf.CheckpointError, match="an adapter too"):
        jf.load(folder)


def test_every_key_of_pefts_config_is_listed():
    listed = {key for group in KEYS["adapter_config.json"] for key in group}
    assert {field.name for field in dataclasses.fields(reference("peft").LoraConfig)} <= listed


@pytest.mark.hub
def test_a_sentence_transformer_with_an_adapter(tmp_path, record_property):
    library, peft, texts = reference("sentence_transformers"), reference("peft"), ["A cat sleeps.", "Prices rose."]
    reference("torch").manual_seed(0)
    embedder = library.SentenceTransformer(on_hub(MINILM), device="cpu")
    before = embedder.encode(texts)
    embedder.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", lora_alpha=32, init_lora_weights=False))
    embedder.eval().save(str(tmp_path / "theirs"), create_model_card=False)
    expected = embedder.encode(texts)
    assert np.abs(expected - before).max() > 0.01
    runner = jf.Embedder(tmp_path / "theirs")
    assert_same(runner.embed(texts), expected, record_property)

    jf.training.save_lora(runner.model, tmp_path / "ours", format="peft")
    tiny.assert_close(jf.Embedder(tmp_path / "ours").embed(texts), expected)
    embedder = library.SentenceTransformer(MINILM, device="cpu")
    embedder.load_adapter(str(tmp_path / "ours"))
    tiny.assert_close(embedder.encode(texts), expected)


def test_an_export_holds_no_path_of_this_machine_and_moves_with_its_base(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("llama").folder, tmp_path / "project" / "base")
    model = with_random_adapters(jf.load(base))
    jf.training.save_lora(model, base.with_name("adapter"), format="peft")
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in base.with_name("adapter").iterdir())
    moved = base.parent.rename(tmp_path / "moved")
    tiny.assert_close(ours(jf.load(moved / "adapter")), ours(model), 1e-5)
