"""What every registered family that reads sound or images can do, and a whole CLIP."""

import itertools
import shutil

import jax
import numpy as np
import pytest
from flax import serialization, traverse_util
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.checkpoints.names import stored_weights
from jaxformers.checkpoints.reading.filling import by_plain_name
from jaxformers.checkpoints.tensors import in_memory
from jaxformers.checkpoints.writing.stablehlo import input_names, run_exported
from jaxformers.cli import main
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights, with_weights
from tests import tiny
from tests.resources import reference
from tests.tiny_media import FAMILIES, checkpoint, photo, speech

each_family = pytest.mark.parametrize("family", FAMILIES)
TEXTS = np.array([[298, 5, 9, 299], [298, 7, 299, 299], [298, 3, 4, 299]])


def inputs(family):
    processor = jf.load_processor(checkpoint(family).folder)
    if family != "whisper":
        return processor([photo(0), photo(1)])
    return processor([speech(3), speech(1, 1)]) | {"decoder_input_ids": np.array(tiny.random_rows([7, 7]))}


def in_pytorch(model, given, **options):
    torch = reference("torch")
    return model(**{name: torch.tensor(np.asarray(value)) for name, value in given.items()}, **options)


def expected(model, given):
    out = in_pytorch(model, given)
    return out.get("logits", out.get("logits_per_image", out.get("image_embeds"))).detach().numpy()


def result(out):
    return out.embedding if out.logits is None else out.logits


def by_our_path(model, named):
    tensors = by_plain_name(itertools.starmap(in_memory, named), ARCHITECTURES[model.config.model_type], "PyTorch")
    return {
        path: one.join(
            [
                tensors[name].read() if name in tensors else np.zeros(shape, "f")
                for name, shape in one.part_shapes.items()
            ]
        )
        for path, one in stored_weights(model).items()
    }


def with_random_lora(model):
    model, rng = jf.training.add_lora(model, key=jax.random.key(0), rank=2), np.random.default_rng(0)
    shapes = {name: weight.shape for name, weight in jf.training.trainable(model).items()}
    return with_weights(model, {name: jax.numpy.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()})


@pytest.mark.parametrize("family", [*FAMILIES, "clip"])
def test_every_layer_is_pytorchs(family):
    report = jf.check_parity(checkpoint(family).folder)
    assert report.passed, report
    names = {one.name for one in report.differences}
    assert {"whisper": "encoder layer 1", "clip": "vision embedding"}.get(family, "layer 1") in names


@each_family
def test_outputs_from_a_folder_a_live_model_and_one_row(family):
    (original, folder), given = checkpoint(family), inputs(family)
    model, wanted = jf.from_torch(original), expected(original, given)
    tiny.assert_close(result(jax.jit(lambda model: model(**given))(jf.load(folder))), wanted, 1e-4)
    tiny.assert_close(result(model(**{name: value[1] for name, value in given.items()})), wanted[1], 1e-4)


@pytest.mark.parametrize(
    ("family", "torch_class", "changes"),
    [
        ("vit", "ViTModel", {"qkv_bias": True}),
        ("dinov2", "Dinov2Model", {"use_swiglu_ffn": False, "qkv_bias": False}),
        ("clip_vision_model", "CLIPVisionModel", {}),
    ],
)
def test_a_backbones_states_and_pooled_output(family, torch_class, changes):
    (original, folder), given = checkpoint(family, torch_class, **changes), inputs(family)
    ours, theirs = jf.load(folder)(**given), in_pytorch(original, given)
    for name in ("last_hidden_state", "pooler_output"):
        tiny.assert_close(getattr(ours, name), theirs[name].detach(), 1e-4)


@pytest.mark.parametrize("size", [(40, 40), (17, 70)])
def test_dinov2_stretches_its_positions(size):
    original, folder = checkpoint("dinov2")
    given = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, *size), np.float32)}
    tiny.assert_close(jf.load(folder)(**given).logits, expected(original, given), 1e-4)


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        ("vit", {"pixel_values": np.zeros((1, 24, 32, 3))}, r"Give \[batch, 3, 24, 32\]"),
        ("vit", {"pixel_values": np.zeros((1, 3, 24, 32), np.uint8)}, "must be floats, not uint8"),
        ("vit", {"input_ids": [[1]]}, "takes pixel_values, not input_ids"),
        ("dinov2", {"pixel_values": np.zeros((1, 3, 4, 40))}, r"Give \[batch, 3, y, x\]"),
        ("whisper", {"input_features": np.zeros((1, 20, 299))}, r"Give \[batch, 20, 300\]"),
        ("whisper", {"input_features": np.zeros((1, 20, 300))}, "needs decoder_input_ids"),
        ("whisper", {}, "Pass input_features"),
    ],
)
def test_wrong_arguments_are_named(family, given, message):
    with pytest.raises(jf.InputError, match=message):
        jf.load(checkpoint(family).folder)(**given)


@pytest.mark.slow
@each_family
def test_gradients_are_pytorchs(family):
    torch, (original, folder), given = reference("torch"), checkpoint(family), inputs(family)
    model, out = jf.load(folder), in_pytorch(original, given)
    named = {name: one for name, one in original.named_parameters(remove_duplicate=False) if one.requires_grad}
    slopes = torch.autograd.grad(out[0].square().mean(), list(named.values()), materialize_grads=True)
    wanted = by_our_path(model, zip(named, (slope.numpy() for slope in slopes), strict=True))
    actual = jax.jit(jax.grad(lambda model: (result(model(**given)) ** 2).mean()))(model)
    for path, slope in named_weights(actual).items():
        if (family, path) != ("whisper", "backbone.positions.weight"):  # PyTorch does not train it.
            tiny.assert_close(slope.get_value(), wanted[path], 1e-3 * np.abs(wanted[path]).max())


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "cosine"), [("bfloat16", 0.999), ("int8", 0.999), ("int4", 0.9)])
@pytest.mark.parametrize("family", ["whisper", "dinov2", "clip"])
def test_each_type_is_close_and_loads_as_it_was_saved(family, dtype, cosine, tmp_path):
    (original, folder), given = checkpoint(family), inputs(family)
    model = jf.load(folder, dtype=dtype)
    jf.save(model, tmp_path / "saved")
    again = jf.load(tmp_path / "saved")
    assert again.dtype == dtype and (family != "clip" or again.vision.dtype == dtype)
    assert jax.tree.structure(again) == jax.tree.structure(model)
    assert all(map(np.array_equal, jax.tree.leaves(again), jax.tree.leaves(model)))
    np.testing.assert_equal(*(jf.load_processor(one).__dict__ for one in (tmp_path / "saved", folder)))
    theirs = in_pytorch(original.vision_model if family == "clip" else original.base_model, given).last_hidden_state
    assert tiny.cosines(again(**given).last_hidden_state, theirs.detach()).mean() > cosine


def test_calibrating_on_ones_own_images():
    model, given = jf.load(checkpoint("vit").folder), inputs("vit")
    shifted = {"pixel_values": given["pixel_values"] + 30}
    centres = [
        jf.quantize(model, one).backbone.blocks[0].attention.qkv.weight.get_value().center for one in (given, shifted)
    ]
    assert np.abs(centres[0] - centres[1]).max() > 0.1
    with pytest.raises(jf.InputError, match="calibrated on images"):
        jf.quantize(model, ["A text."])


@pytest.mark.parametrize("family", [*FAMILIES, "clip"])
def test_transformers_loads_an_export_and_a_merged_adapter(family, tmp_path):
    (original, folder), given = checkpoint(family), inputs(family) | ({"input_ids": TEXTS} if family == "clip" else {})
    model = with_random_lora(jf.load(folder))
    jf.export(jf.training.merge_lora(model), tmp_path / "merged")
    loaded, problems = type(original).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(problems.values())
    assert np.abs(expected(loaded, given) - expected(original, given)).max() > 0.05
    tiny.assert_close(result(model(**given)), expected(loaded, given), 1e-4)
    np.testing.assert_equal(*(jf.load_processor(one).__dict__ for one in (tmp_path / "merged", folder)))


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "clip"])
def test_adapters_go_to_peft_and_back(family, tmp_path):
    (original, folder), given = checkpoint(family), inputs(family) | ({"input_ids": TEXTS} if family == "clip" else {})
    model = with_random_lora(jf.load(folder))
    jf.training.save_lora(model, tmp_path / "ours", format="peft")
    adapted = reference("peft").PeftModel.from_pretrained(type(original).from_pretrained(folder), tmp_path / "ours")
    wanted = expected(adapted, given)
    tiny.assert_close(result(model(**given)), wanted, 1e-4)
    adapted.save_pretrained(tmp_path / "theirs")
    tiny.assert_close(result(jf.load(tmp_path / "theirs")(**given)), wanted, 1e-4)
    jf.training.save_lora(model, tmp_path / "one.safetensors")
    tiny.assert_close(
        result(jf.training.load_lora(jf.load(folder), tmp_path / "one.safetensors")(**given)), wanted, 1e-4
    )


@pytest.mark.slow
@each_family
def test_a_stablehlo_program(family, tmp_path):
    (original, folder), given = checkpoint(family), inputs(family)
    assert main(["convert", str(folder), "-o", str(tmp_path / "model.stablehlo")]) == 0
    batch = given | {"decoder_attention_mask": np.ones((2, 7), np.int32)}
    found = run_exported(tmp_path / "model.stablehlo", input_names(jf.load(folder)), batch)
    tiny.assert_close(found.get("logits", found.get("embedding")), expected(original, given), 1e-4)


@pytest.mark.slow
@each_family
def test_on_a_mesh(family):
    (original, folder), given = checkpoint(family), inputs(family)
    model = jf.load(folder, mesh=Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model")))
    tiny.assert_close(result(model(**given)), expected(original, given), 1e-4)


@pytest.mark.slow
@each_family
def test_it_lowers_for_accelerators(family):
    program = jax.jit(lambda model, given: result(model(**given))).trace(
        jf.load(checkpoint(family).folder), inputs(family)
    )
    for platform in ("cuda", "tpu"):
        products = [
            line
            for line in program.lower(lowering_platforms=(platform,)).as_text().splitlines()
            if "dot_general" in line
        ]
        assert products and all("HIGHEST" in line for line in products)


@pytest.mark.slow
@each_family
def test_every_activation_can_be_probed(family):
    (original, folder), given = checkpoint(family), inputs(family)
    model = jf.load(folder)
    seen = jax.jit(lambda model: jf.inspection.probe(model, **given, capture="*")[1])(model)
    assert sorted(seen) == sorted(jf.inspection.activation_names(model))
    theirs = in_pytorch(original, given, output_attentions=True)
    weights = theirs["encoder_attentions" if family == "whisper" else "attentions"]
    tiny.assert_close(seen["backbone.blocks.1.attention.weights"], weights[1].detach(), 1e-4)
    if family == "whisper":
        tiny.assert_close(seen["blocks.1.cross_attention.weights"], theirs["cross_attentions"][1].detach(), 1e-4)


@pytest.mark.slow
@each_family
def test_new_weights_are_drawn_as_transformers_draws_them(family):
    torch, (original, folder) = reference("torch"), checkpoint(family)
    model = jf.init(folder, key=jax.random.key(0), head=jf.load(folder).head_name)
    torch.manual_seed(0)
    fresh = type(original)(original.config).named_parameters(remove_duplicate=False)
    wanted = by_our_path(model, ((name, weight.detach().numpy()) for name, weight in fresh))
    for path, weight in named_weights(model).items():
        ours, theirs = np.asarray(weight.get_value()), wanted[path]
        if (ours.ndim == 1 and "class_token" not in path) or (family, path) == ("whisper", "backbone.positions.weight"):
            tiny.assert_close(ours, theirs, 1e-4)
        else:
            assert ours.std() == pytest.approx(theirs.std(), rel=4 / ours.size**0.5), path


def test_flax_keeps_a_convolutions_axes_in_another_order(tmp_path):
    (original, folder), given = checkpoint("clip_vision_model"), inputs("clip_vision_model")
    flat = {}
    for name, value in original.state_dict().items():
        is_kernel = value.ndim > 1 and "position" not in name
        order = (*range(2, value.ndim), 1, 0) if is_kernel else tuple(range(value.ndim))
        flat[name.replace("weight", "kernel") if is_kernel else name] = value.numpy().transpose(order).copy()
    (tmp_path / "flax_model.msgpack").write_bytes(
        serialization.msgpack_serialize(traverse_util.unflatten_dict(flat, sep="."))
    )
    shutil.copy(folder / "config.json", tmp_path)
    tiny.assert_close(jf.load(tmp_path)(**given).embedding, expected(original, given), 1e-4)


def test_a_new_classifier_learns_from_a_loss_of_ones_own():
    import optax

    model, given = jf.load(checkpoint("vit").folder, num_labels=3), inputs("vit")
    model = jf.training.add_lora(model, key=jax.random.key(0))
    optimizer = optax.adam(0.01)
    step = jf.training.make_step(
        lambda model, batch, key: jf.training.classification_loss(model(**batch).logits, [2, 0]), optimizer
    )
    state = optimizer.init(jf.training.trainable(model))
    for _ in range(20):
        model, state, _ = step(model, state, given, None)
    assert [one.label for one in jf.Classifier(model).classify([photo(0), photo(1)])] == ["LABEL_2", "LABEL_0"]
    with pytest.raises(jf.InputError, match="fit reads texts, but this model takes pixel_values"):
        jf.training.fit(model, {"text": ["a"], "label": [0]})


@pytest.mark.slow
def test_fitting_clip_on_texts_leaves_its_image_tower_out(tmp_path):
    """So a run that began when only the text model was loaded resumes."""
    (original, folder), given = checkpoint("clip"), inputs("clip")
    data = {"text": TEXTS.tolist()[:2] * 2, "pair": [[298, 8, 299], [298, 6, 299]] * 2}
    data["text"] = [row[: row.index(299) + 1] for row in data["text"]]
    options = {"batch_size": 2, "folder": tmp_path, "progress": False, "learning_rate": 0.01}
    whole = jf.load(folder)
    text_alone = jax.tree.map(lambda leaf: leaf, whole)
    del text_alone.vision
    text_alone.vision = None
    first = jf.training.fit(text_alone, data, **options)
    resumed = jf.training.fit(whole, data, **options, on_step=lambda *_: pytest.fail("It began again."))
    assert resumed.losses == first.losses
    wanted = original.get_image_features(reference("torch").tensor(given["pixel_values"])).pooler_output
    tiny.assert_close(resumed.model(**given).embedding, wanted.detach(), 1e-4)


@pytest.mark.parametrize("name", ["inputs_embeds", "input_features", "decoder_input_ids", "cache"])
def test_clip_ignores_no_argument_beside_texts_and_images(name):
    model = jf.load(checkpoint("clip").folder)
    extra = model.init_cache(1, 4) if name == "cache" else np.zeros((1, 1, 32), np.float32)
    with pytest.raises(jf.InputError, match=name):
        model([[1]], pixel_values=np.zeros((1, 3, 24, 24), np.float32), **{name: extra})
