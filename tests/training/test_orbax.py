"""A model and its optimizer's state go through Orbax's plain calls, and come back as they were."""

import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxformers as jf
from jaxformers.layers.module_list import ModuleList
from jaxformers.models.embedding import Dense, EmbeddingHead, Norm, Recipe
from jaxformers.models.placement import on_mesh
from tests import tiny

IDS = np.array(tiny.random_rows([8] * 4))
OPTIMIZER = optax.adamw(1e-2)
on_one_and_four = pytest.mark.parametrize("shape", [None, (2, 2)], ids=["one device", "mesh of four"])


def mesh_of(shape):
    return shape and jax.make_mesh(shape, ("data", "model"))


@functools.cache
def wide_model(dtype):
    """Wide enough that a mesh splits its quantized matrices."""
    config = tiny.settings("llama", num_hidden_layers=1, hidden_size=256, intermediate_size=256)[1]
    model = jf.init(config | {"model_type": "llama"}, key=jax.random.key(0), head="causal-lm", dtype="bfloat16")
    return model if dtype == "bfloat16" else jf.quantize(model, IDS.tolist(), dtype=dtype)


def described(tree):
    """Each leaf's path, type, shape, placement and bytes."""
    leaves = jax.tree.leaves_with_path(tree)
    return [(path, x.dtype, x.shape, x.sharding, np.asarray(jax.numpy.copy(x)).tobytes()) for path, x in leaves]


def round_trip(tree, folder):
    """Restores into shapes alone, so that no value can come from anywhere but the files."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "saved", jax.tree.map(ocp.utils.to_shape_dtype_struct, tree))
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    assert described(restored) == described(tree)
    return restored


@pytest.mark.slow
@on_one_and_four
def test_training_goes_on_from_a_restored_model_and_state(checkpoint, tmp_path, shape):
    def loss(model, ids, key):
        return jf.training.next_token_loss(model(ids).logits, ids)

    def start():
        model = jf.load(checkpoint("llama").folder, mesh=mesh_of(shape))
        return model, OPTIMIZER.init(jf.training.trainable(model))

    step = jf.training.make_step(loss, OPTIMIZER)
    trained = step(*start(), IDS)[:2]
    for part in round_trip(trained, tmp_path):
        assert any(not leaf.is_fully_replicated for leaf in jax.tree.leaves(part)) == bool(shape)

    # A new process has only an untrained model and state to restore into.
    with ocp.StandardCheckpointer() as checkpointer:
        resumed = checkpointer.restore(tmp_path / "saved", start())
    assert described(step(*resumed, IDS)) == described(step(*trained, IDS))


@pytest.mark.slow
@pytest.mark.sweep(but="bfloat16-one|int8-mesh")
@on_one_and_four
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_adapters_over_each_type_come_back(tmp_path, shape, dtype):
    model = jf.training.add_lora(on_mesh(wide_model(dtype), mesh_of(shape)), key=jax.random.key(0))
    restored, _ = round_trip((model, OPTIMIZER.init(jf.training.trainable(model))), tmp_path)
    assert restored.dtype == dtype


def test_nothing_that_is_trained_would_be_restored_into_16_bits(checkpoint):
    model = jf.load(checkpoint("bert", "sequence-classification").folder, dtype="bfloat16")
    adapted = jf.training.add_lora(model, key=jax.random.key(0))
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(adapted.head)} == {"float32"}
    step = jf.training.make_step(lambda model, ids, key: model(ids).logits.sum(), OPTIMIZER)
    with pytest.raises(jf.InputError, match="this model is bfloat16. Load it in float32"):
        step(model, OPTIMIZER.init(jf.training.trainable(model)), IDS)


def test_a_manager_restores_two_stacks_and_a_recipe(checkpoint, tmp_path):
    head = EmbeddingHead(Recipe(stages=(Dense(4, "tanh", True), Norm()), max_length=8), 8)
    head = jax.tree.map(lambda leaf: jax.random.normal(jax.random.key(0), leaf.shape), head)
    no_stages = jf.load(checkpoint("bert", None).folder, head="embedding", key=jax.random.key(0))
    tree = [jf.load(checkpoint("t5").folder), head, no_stages]
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=ocp.args.StandardSave(tree))
        manager.wait_until_finished()
        restored = manager.restore(3, args=ocp.args.StandardRestore(jax.tree.map(jax.numpy.zeros_like, tree)))
    assert described(restored) == described(tree)


def test_paths_and_order_are_those_of_flaxs_own_list():
    """With more than ten, since names and numbers sort differently from there on."""
    layers = [nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for _ in range(12)]

    def paths(module):
        flat = jax.tree.leaves_with_path(module)
        printed = [jax.tree_util.keystr(path, simple=simple) for path, _ in flat for simple in (False, True)]
        return printed, [path for path, _ in nnx.to_flat_state(nnx.state(module))]

    assert paths(ModuleList(layers)) == paths(nnx.List(layers))
