import copy

import jax
import numpy as np
import pytest
from flax import nnx

import jaxformers as jf
from tests import tiny
from tests.answers import recorded
from tests.resources import reference

CLEAN, CORRUPT = (np.array([row]) for row in tiny.random_rows([7, 7]))


@recorded
def patched_by_hooks(model, projection, inner, clean, corrupt):
    torch, model = reference("torch"), copy.deepcopy(model)
    projection, inner, head = model.get_submodule(projection), model.get_submodule(inner), slice(16, 24)
    kept = []
    with projection.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])):
        tiny.torch_outputs(model, clean)

    def patch(_, inputs):
        return torch.cat([inputs[0][..., :16], kept[0][..., head], inputs[0][..., 24:]], -1)

    with projection.register_forward_pre_hook(patch), inner.register_forward_hook(lambda *x: x[2] * 0 + 0.25):
        return tiny.torch_outputs(model, corrupt)["logits"]


@recorded
def parameter_count(model):
    return model.num_parameters()


@pytest.mark.parametrize(
    ("model_type", "projection", "inner"),
    [
        ("gpt2", "transformer.h.0.attn.c_proj", "transformer.h.1.mlp.act"),
        ("bert", "bert.encoder.layer.0.attention.output.dense", "bert.encoder.layer.1.intermediate"),
    ],
)
def test_a_patched_run_matches_pytorchs_hooks(checkpoint, model_type, projection, inner):
    theirs, folder = checkpoint(model_type)
    expected = patched_by_hooks(theirs, projection, inner, CLEAN, CORRUPT)
    assert np.abs(expected - tiny.torch_outputs(theirs, CORRUPT)["logits"]).max() > 0.1

    @jax.jit
    def patched(model, clean, corrupt):
        (heads,) = jf.inspection.probe(model, clean, capture="blocks.0.attention.heads")[1].values()
        replace = {"0.attention.heads": lambda x: x.at[:, :, 2].set(heads[:, :, 2]), "1.feed_forward.up.output": 0.25}
        return jf.inspection.probe(model, corrupt, replace=replace)[0].logits

    logits = patched(jf.load(folder), CLEAN, CORRUPT)
    print(f"patched run: {np.abs(logits - expected).max():.1e}")
    tiny.assert_close(logits, expected)


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "ctrl"])
def test_captures_match_pytorch(checkpoint, model_type):
    theirs, folder = checkpoint(model_type)
    model = jf.load(folder)
    expected = tiny.torch_outputs(theirs, CLEAN, output_hidden_states=True, output_attentions=True)
    # Every listed name must be reachable. A row without the batch axis gives activations without it.
    seen = jax.jit(lambda model, ids: jf.inspection.probe(model, ids, capture="*")[1])(model, CLEAN[0])
    assert sorted(seen) == sorted(jf.inspection.activation_names(model))
    for layer in range(2):
        for point, name in (("input", "hidden_states"), ("attention.weights", "attentions")):
            print(f"{name}: {np.abs(seen[f'backbone.blocks.{layer}.{point}'] - expected[name][layer][0]).max():.1e}")
            tiny.assert_close(seen[f"backbone.blocks.{layer}.{point}"], expected[name][layer][0])
    tiny.assert_close(jf.inspection.logit_lens(model, seen["backbone.blocks.1.output"]), expected["logits"][0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": "blocks.0.atention.weights"}, "nearest: 'blocks.0.attention.weights'"),
        ({"replace": {"blocks.2.output": 0}}, "no activation 'blocks.2.output'"),
        ({"replace": {"blocks.0.input": np.zeros(5)}}, r"\(5,\).*\(1, 7, 32\)"),
        ({"replace": {"blocks.0.input": lambda x: None}}, "returns one"),
    ],
)
def test_mistakes_are_named(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda model: jf.inspection.probe(model, CLEAN, **options), jf.load(checkpoint("gpt2").folder))


def test_repr_is_a_summary(checkpoint):
    theirs, folder = checkpoint("gpt2")
    model, count = jf.load(folder), parameter_count(theirs)
    summary = f"Model(gpt2, head='causal-lm', {count:,} parameters, float32, {count * 4 / 1000:.1f} kB"
    assert repr(model) == str(model) == f"{summary}, on cpu:0)"
    assert repr(jax.eval_shape(lambda: model)) == f"{summary})"
    assert repr(jax.tree.map(lambda weight: True, model)) == "Model(gpt2, head='causal-lm')"
    assert summary in repr(nnx.List([model]))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_lens_does_not_norm_a_last_hidden_state_again(checkpoint, family):
    original, folder = checkpoint(family)
    expected = tiny.torch_outputs(original, CLEAN, output_hidden_states=True)
    tiny.assert_close(jf.inspection.logit_lens(jf.load(folder), expected["hidden_states"][-1]), expected["logits"])
