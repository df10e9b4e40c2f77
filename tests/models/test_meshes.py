"""Data and tensor parallelism on four CPU devices, against one."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxformers as jf
from tests.tiny import assert_close, cosines, pad, random_rows

SHAPES = {"data": {"data": 4}, "model": {"model": 4}, "both": {"data": 2, "model": 2}}
# The mesh with both axes tries the code of each, so those with one are left to the long run.
each_shape = pytest.mark.parametrize(
    "shape", [pytest.param(name, marks=[] if name == "both" else pytest.mark.slow) for name in SHAPES]
)
ROWS = random_rows([9, 1, 5, 30, 7])
IDS, MASK = pad(ROWS[:4])
# Wide enough for int8 matrices to split into whole blocks.
WIDE = {"n_embd": 512, "n_inner": 512, "n_layer": 1}


def make_mesh(shape, explicit=False):
    sizes, names = tuple(SHAPES[shape].values()), tuple(SHAPES[shape])
    return jax.make_mesh(sizes, names) if explicit else Mesh(np.reshape(jax.devices(), sizes), names)


@pytest.mark.slow
@pytest.mark.sweep(but="bert-False-both")
@each_shape
@pytest.mark.parametrize(("model_type", "explicit"), [("bert", False), ("gpt2", True)])
def test_a_model_and_its_gradients_are_one_devices(checkpoint, model_type, shape, explicit):
    folder, mesh = checkpoint(model_type).folder, make_mesh(shape, explicit)
    alone, spread = jf.load(folder), jf.load(folder, mesh=mesh)
    assert_close(spread(IDS[:3], MASK[:3]).logits, alone(IDS, MASK).logits[:3], 1e-4)

    slope = jax.jit(jax.grad(lambda model, ids: (model(ids, MASK).logits ** 2).mean()))
    expected = slope(alone, IDS)
    with jax.set_mesh(mesh):
        grads = slope(spread, jax.device_put(IDS, NamedSharding(mesh, P("data" if shape != "model" else None))))
    for ours, theirs in zip(jax.tree.leaves(grads), jax.tree.leaves(expected), strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.slow
@pytest.mark.sweep(but="both")
@each_shape
def test_runners_give_one_devices_results(checkpoint, shape):
    mesh, bert, gpt2 = make_mesh(shape, explicit=True), checkpoint("bert", None).folder, checkpoint("gpt2").folder
    options = {"pooling": "mean", "use_pooler": True}
    assert_close(jf.Encoder(bert, mesh=mesh).encode(ROWS, **options), jf.Encoder(bert).encode(ROWS, **options), 1e-4)
    spread, alone = jf.Generator(jf.load(gpt2, mesh=mesh)), jf.Generator(gpt2)
    options = {"max_new_tokens": 20, "repetition_penalty": 1.5, "num_beams": 2 if shape == "both" else 1}
    assert [r.token_ids for r in spread.generate(ROWS, **options)] == [
        r.token_ids for r in alone.generate(ROWS, **options)
    ]
    assert_close(np.concatenate(spread.score(ROWS)), np.concatenate(alone.score(ROWS)), 1e-4)


@pytest.mark.slow
@pytest.mark.sweep(but="both")
@each_shape
def test_int8_runs_natively_under_a_mesh(checkpoint, shape):
    folder = checkpoint("gpt2", **WIDE).folder
    model = jf.load(folder, dtype="int8", mesh=make_mesh(shape, explicit=shape == "both"))
    assert cosines(model(IDS).logits, jf.load(folder)(IDS).logits).min() > 0.999
    if not jf.kernels.cpu.library.why_unavailable():
        assert "jaxformers_int8_product" in jax.jit(lambda m: m(IDS).logits).lower(model).as_text()


@pytest.mark.sweep
def test_int4_splits_as_int8_does(checkpoint, tmp_path):
    alone = jf.quantize(jf.load(checkpoint("gpt2", **WIDE).folder), ROWS, dtype="int4")
    jf.save(alone, tmp_path / "int4")
    spread = jf.load(tmp_path / "int4", mesh=make_mesh("model"))
    assert cosines(spread(IDS).logits, alone(IDS).logits).min() > 0.999
    values = [leaf for leaf in jax.tree.leaves(spread.backbone.blocks) if leaf.dtype == np.uint8]
    assert all(4 * leaf.addressable_shards[0].data.size == leaf.size for leaf in values)


@pytest.mark.sweep(but="gpt2")
@pytest.mark.slow
@pytest.mark.parametrize(("family", "shape", "explicit"), [("bert", "model", False), ("gpt2", "both", True)])
def test_a_quantized_word_table_splits_whatever_its_size(checkpoint, tmp_path, family, shape, explicit):
    """300 words are five panels, and a width of 32 is less than one block."""
    alone = jf.load(checkpoint(family).folder, dtype="int8")
    jf.save(alone, tmp_path / "alone")
    spread = jf.load(tmp_path / "alone", mesh=make_mesh(shape, explicit))
    values = spread.backbone.words.weight.get_value().values
    assert len(values.addressable_shards[0].data) == math.ceil(5 / SHAPES[shape]["model"])
    ids = np.arange(300).reshape(10, 30)
    assert cosines(spread(ids).logits, alone(ids).logits).min() > 0.9999
    moved = jf.Encoder(spread, mesh=make_mesh("data")).encode(ROWS)
    assert cosines(moved, jf.Encoder(alone).encode(ROWS)).min() > 0.9999
    jf.save(spread, tmp_path / "spread")
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("alone", "spread")}) == 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_each_device_holds_its_share_and_no_matrix_is_gathered(checkpoint, dtype):
    model = jf.load(checkpoint("gpt2", **WIDE).folder, dtype=dtype, mesh=make_mesh("model"))
    leaves, cache = jax.tree.leaves(model), model.init_cache(1, 8)
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) <= 0.4 * sum(leaf.nbytes for leaf in leaves)
    assert cache.layers[0].keys.addressable_shards[0].data.shape == (1, 8, 1, 128)
    text = jax.jit(lambda m, cache: m(IDS[:1, :2], cache=cache)).lower(model, cache).compile().as_text()
    moved = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    sizes = [math.prod(map(int, dims.split(","))) for types in moved for dims in re.findall(r"\[([\d,]+)\]", types)]
    assert sizes and max(sizes) <= 2 * 3 * 512  # Nothing larger than two tokens' activations.


def test_a_matrix_that_does_not_divide_is_replicated(checkpoint):
    folder = checkpoint("gpt2", n_inner=30).folder
    model = jf.load(folder, mesh=make_mesh("model"))
    assert model.backbone.blocks[0].feed_forward.up.weight[...].is_fully_replicated
    assert_close(model(IDS).logits, jf.load(folder)(IDS).logits, 1e-4)


def test_a_sharded_model_saves_as_a_plain_one(checkpoint, tmp_path):
    folder = checkpoint("gpt2").folder
    jf.save(jf.load(folder, mesh=make_mesh("both", explicit=True)), tmp_path / "saved")
    assert np.array_equal(jf.load(tmp_path / "saved")(IDS).logits, jf.load(folder)(IDS).logits)


def test_a_mesh_that_does_not_fit_is_named(checkpoint):
    for mesh, message in [
        (Mesh(jax.devices()[:3], "model"), "4 attention heads.*axis of 3"),
        (Mesh(jax.devices(), "x"), r"\('x',\)"),
        ({"data": 4}, "not be a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            jf.Encoder(checkpoint("bert").folder, mesh=mesh)


@pytest.mark.slow
def test_runners_and_calibration_work_while_the_caller_has_set_an_explicit_mesh(checkpoint):
    mesh, bert, gpt2 = make_mesh("both", explicit=True), checkpoint("bert").folder, checkpoint("gpt2").folder
    options = {"max_new_tokens": 3, "stop_strings": "zz"}
    expected = jf.MaskFiller(bert).fill("the [MASK]")[0][0].token, jf.Generator(gpt2).generate("a", **options).text
    with jax.set_mesh(mesh):
        filled = jf.MaskFiller(bert, mesh=mesh, dtype="int8").fill("the [MASK]")[0][0].token
        assert (filled, "".join(jf.Generator(gpt2, mesh=mesh).stream("a", **options))) == expected
