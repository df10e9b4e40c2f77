import copy

import jax
import numpy as np
import optax
import pytest

import jaxformers as jf
from jaxformers.layers.context import Context
from jaxformers.models.weights import named_weights, with_weights
from tests import tiny
from tests.resources import reference

KEY = jax.random.key(0)
ROWS = tiny.random_rows([9, 4, 12, 7])
IDS, MASK = tiny.pad(ROWS)


def with_random_adapters(model, **options):
    model, rng = jf.training.add_lora(model, key=KEY, **options), np.random.default_rng(0)
    ups = {name: x.shape for name, x in jf.training.trainable(model).items() if name.endswith("lora_up")}
    return with_weights(model, {name: jax.numpy.asarray(rng.normal(0, 0.1, shape)) for name, shape in ups.items()})


@pytest.mark.slow
def test_adapters_match_the_same_change_to_pytorchs_gpt2(checkpoint, tmp_path):
    torch, (theirs, folder) = reference("torch"), checkpoint("gpt2")
    theirs, base, ids = copy.deepcopy(theirs), jf.load(folder), IDS[:1, :9]
    fresh = jf.training.add_lora(base, key=KEY)
    tiny.assert_close(fresh(ids).logits, tiny.torch_outputs(theirs, ids)["logits"], 1e-4)

    model = with_random_adapters(base, rank=4, alpha=12, layers=["blocks.1.feed_forward.up", "attention.out"])
    weights, blocks = jf.training.trainable(model), theirs.transformer.h
    layers = {"1.feed_forward.up": blocks[1].mlp.c_fc} | {f"{i}.attention.out": blocks[i].attn.c_proj for i in (0, 1)}
    assert len(weights) == 2 * len(layers)
    for name, layer in layers.items():
        up, down = (np.asarray(weights[f"backbone.blocks.{name}.lora_{part}"]) for part in ("up", "down"))
        layer.weight.data += torch.tensor(3 * up @ down).T
    expected, merged = tiny.torch_outputs(theirs, ids)["logits"], jf.training.merge_lora(model)
    tiny.assert_close(model(ids).logits, expected, 1e-4)
    tiny.assert_close(merged(ids).logits, expected, 1e-4)
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert tiny.cosines(jf.quantize(model, ROWS)(ids).logits, expected).min() > 0.99

    jf.export(merged, tmp_path / "out")
    tiny.assert_close(tiny.torch_outputs(type(theirs).from_pretrained(tmp_path / "out"), ids)["logits"], expected, 1e-4)
    greedy = theirs.generate(torch.tensor(ids), max_new_tokens=4, do_sample=False)[0, 9:].tolist()
    assert list(jf.Generator(model).generate(ROWS[0], max_new_tokens=4).token_ids) == greedy


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_only_adapters_and_the_head_are_trained_and_saved(checkpoint, dtype, tmp_path):
    folder = checkpoint("bert", num_hidden_layers=1).folder  # It has no pooler, so a random one is drawn.

    def load(seed):
        return jf.load(folder, head="sequence-classification", key=jax.random.key(seed), dtype=dtype)

    base, data = load(0), {"text": ROWS, "label": [0, 1, 1, 0]}
    result = jf.training.fit(jf.training.add_lora(base, key=KEY), data, epochs=40, learning_rate=1e-2, progress=False)
    assert result.losses[-1] < result.losses[0] / 3
    before, after = named_weights(base), named_weights(result.model)
    changed = {
        name for name in before if not all(map(np.array_equal, *map(jax.tree.leaves, (before[name], after[name]))))
    }
    assert changed == {"head.classifier.weight", "head.classifier.bias"}
    assert all(np.any(x.get_value()) for name, x in after.items() if name.endswith("lora_up"))

    jf.training.save_lora(result.model, tmp_path / "lora.safetensors")
    restored = jf.training.load_lora(load(1), tmp_path / "lora.safetensors")
    np.testing.assert_array_equal(restored(IDS, MASK).logits, result.model(IDS, MASK).logits)
    if dtype == "int8":
        with pytest.raises(ValueError, match="float model"):
            jf.training.merge_lora(restored)
        with pytest.raises(ValueError, match="add_lora"):
            jf.training.fit(base, data)


def test_a_step_leaves_the_base_model_whole(checkpoint):
    base = jf.load(checkpoint("bert", "token-classification", num_hidden_layers=1).folder)
    model, optimizer = jf.training.add_lora(base, key=KEY, layers="down"), optax.sgd(0.1)
    step = jf.training.make_step(lambda model, ids, key: model(ids).logits.mean(), optimizer)
    step(model, optimizer.init(jf.training.trainable(model)), IDS)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(base))


def test_dropout_falls_on_the_adapters_inputs_alone_and_only_with_a_key(checkpoint):
    base, rate = jf.load(checkpoint("llama").folder), 0.25  # Llama has no dropout of its own.
    fresh = jf.training.add_lora(base, key=KEY, dropout=rate)
    tiny.assert_close(fresh(IDS, key=KEY).logits, base(IDS).logits, 1e-5)

    # On a product of zero, an adapter that is the identity shows what is left of its input.
    layer, identity = fresh.backbone.blocks[0].attention.out, jax.numpy.eye(tiny.WIDTH)
    layer = with_weights(layer, {"weight": 0 * identity, "lora_down": identity / 2, "lora_up": identity})
    ones = jax.numpy.ones((200, tiny.WIDTH))
    tiny.assert_close(layer(ones, Context()), ones, 1e-6)
    left = np.asarray(layer(ones, Context(key=KEY)))
    tiny.assert_close(left[left != 0], np.full(np.count_nonzero(left), 1 / (1 - rate)), 1e-6)
    assert abs((left == 0).mean() - rate) < 0.03


@pytest.mark.sweep
@pytest.mark.slow
def test_adapters_learn_over_int4_weights(checkpoint, tmp_path):
    base = jf.load(checkpoint("llama", hidden_size=128, intermediate_size=128, num_hidden_layers=1).folder)
    base = jf.quantize(base, ROWS, dtype="int4")
    model = jf.training.add_lora(base, key=KEY, dropout=0.05)
    result = jf.training.fit(model, {"text": ROWS}, epochs=40, learning_rate=1e-2, progress=False)
    assert result.model.dtype == "int4"
    assert result.losses[-1] < result.losses[0] / 3
    jf.training.save_lora(result.model, tmp_path / "peft", format="peft")
    restored = jf.training.load_lora(base, tmp_path / "peft")
    assert tiny.cosines(restored(IDS[2]).logits, result.model(IDS[2]).logits).min() > 0.999


def test_mistakes_are_named(checkpoint, tmp_path):
    folder, path = checkpoint("gpt2").folder, tmp_path / "lora.safetensors"
    base = jf.load(folder)
    model = jf.training.add_lora(base, key=KEY)
    jf.training.save_lora(model, path)
    for call, message in [
        (lambda: jf.save(model, tmp_path / "saved"), "merge_lora"),
        (lambda: jf.export(model, tmp_path / "exported"), "merge_lora"),
        (lambda: jf.training.add_lora(base, key=KEY, layers="attention.qvk"), "nearest: 'attention.qkv'"),
        (lambda: jf.training.add_lora(base, key=KEY, rank=0), "rank=0"),
        (lambda: jf.training.add_lora(base, key=KEY, dropout=1), "dropout=1"),
        (lambda: jf.training.add_lora(model, key=KEY), "already"),
        (lambda: jf.training.merge_lora(base), "no LoRA"),
        (lambda: jf.training.save_lora(model, path), "overwrite=True"),
        (lambda: jf.training.load_lora(base, folder / "model.safetensors"), "format"),
        (lambda: jf.training.load_lora(jf.load(checkpoint("gpt2", n_layer=1).folder), path), "does not fit"),
        (lambda: jf.training.load_lora(jf.load(folder, head="token-classification", key=KEY), path), "absent there"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
