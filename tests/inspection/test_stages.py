"""Run eagerly, a probe is a few small programs, with the user's functions between them."""

import jax
import numpy as np
import pytest

import jaxformers as jf
from tests import tiny
from tests.compiles import compiled_programs, equations

KEY = jax.random.key(0)


@pytest.fixture(scope="module", params=["gpt2", "bert"])
def deep(checkpoint, request):
    layers = "n_layer" if request.param == "gpt2" else "num_hidden_layers"
    return jf.init(jf.load(checkpoint(request.param).folder).config.to_dict() | {layers: 12}, key=KEY)


def test_a_new_length_compiles_few_programs(deep):
    calls = {
        1: lambda ids: deep(ids, attention_mask=np.ones_like(ids)),
        4: lambda ids: jf.inspection.probe(deep, ids, capture="*"),
        5: lambda ids: deep(ids[0], output_attentions=True, output_hidden_states=True),
        10: lambda ids: jf.inspection.probe(
            deep, ids[0], capture="attention.weights", replace={"3.attention.heads": lambda x: x.at[..., 1, :].set(0)}
        ),
    }
    for most, call in calls.items():
        call(np.ones((1, 10 + most), int))
        with compiled_programs() as compiled:
            call(np.ones((1, 30 + most), int))
        assert 0 < len(compiled) <= most


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_function_gets_its_concrete_activation_once_and_the_result_is_that_under_jit(checkpoint, family):
    model, shown = jf.load(checkpoint(family).folder), []
    inputs = {"input_ids": [3, 1, 4], "key": KEY} | ({"decoder_input_ids": [0, 5]} if family == "t5" else {})
    names = ["embeddings", "blocks.0.input", "0.attention.key", "0.feed_forward.down.output", "head.features"]
    expected, under_jit = jax.jit(
        lambda model: jf.inspection.probe(model, **inputs, capture="*", replace=dict.fromkeys(names, lambda x: x * 0.5))
    )(model)

    def halved_in_numpy(x):
        shown.append(np.asarray(x))
        return shown[-1] * np.float32(0.5)

    out, seen = jf.inspection.probe(model, **inputs, capture="*", replace=dict.fromkeys(names, halved_in_numpy))
    tiny.assert_close(out.logits, expected.logits, 1e-5)
    for name, activation in under_jit.items():
        tiny.assert_close(seen[name], activation, 1e-4)
    assert len(shown) == sum(len(jf.inspection.activation_names(model, name)) for name in names)


def test_blocks_that_are_alike_are_traced_once(deep):
    traced = jax.make_jaxpr(lambda model: model([[1, 2, 3]], key=KEY))(deep)
    blocks = [step.params["jaxpr"] for step in equations(traced) if step.params.get("name") == "_stage"]
    assert len(blocks) == 12 and len(set(map(id, blocks))) == 1
