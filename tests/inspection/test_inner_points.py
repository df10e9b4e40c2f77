"""The activations inside a block, against PyTorch's hooks."""

import jax
import numpy as np
import pytest
import scipy.special

import jaxformers as jf
from tests import tiny
from tests.answers import recorded
from tests.resources import reference

IDS = np.array(tiny.random_rows([9]))
# The module whose output is added by attention, and the one whose output the activation function reads.
MODULES = {
    "llama": ("model.layers.1.self_attn.o_proj", "model.layers.1.mlp.gate_proj"),
    "gpt_neox": ("gpt_neox.layers.1.attention.dense", "gpt_neox.layers.1.mlp.dense_h_to_4h"),
}


@recorded
def output_of(model, module, ids):
    kept = []
    with model.get_submodule(module).register_forward_hook(lambda _, inputs, output: kept.append(output)):
        model(reference("torch").tensor(ids))
    return kept[0].detach().numpy()


@pytest.mark.parametrize("family", MODULES)
def test_each_point_holds_what_pytorch_has_there(checkpoint, family):
    original, folder = checkpoint(family)
    points = ["embeddings", "1.after_attention", "1.attention.scores", "1.feed_forward.before_activation"]
    model = jf.load(folder)
    out, seen = jax.jit(lambda model: jf.inspection.probe(model, IDS, capture=[*points, "blocks.1.output"]))(model)
    expected = tiny.torch_outputs(original, IDS, output_hidden_states=True, output_attentions=True)
    attended, gate = (output_of(original, module, IDS) for module in MODULES[family])
    tiny.assert_close(seen["embeddings"], expected["hidden_states"][0])
    tiny.assert_close(seen["after_attention"], expected["hidden_states"][1] + attended)
    tiny.assert_close(scipy.special.softmax(np.float64(seen["scores"]), -1), expected["attentions"][1])
    tiny.assert_close(seen["before_activation"], gate)
    tiny.assert_close(out.logits, expected["logits"])
    tiny.assert_close(jf.inspection.logit_lens(model, seen["blocks.1.output"]), expected["logits"])


def test_replaced_scores_cannot_show_a_later_token(checkpoint):
    def weights(model):
        return jf.inspection.probe(model, IDS, capture="0.attention.weights", replace={"scores": -np.inf})[1]

    evenly = np.tri(9) / np.arange(1, 10)[:, None]
    tiny.assert_close(jax.jit(weights)(jf.load(checkpoint("llama").folder))["weights"][0, 0], evenly)
