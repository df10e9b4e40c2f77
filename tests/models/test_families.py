"""What every registered family can do, with no code of its own here.

Each head's outputs are in test_heads.py, lowering in test_lowering.py, and export in checkpoints/test_export.py.
"""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.checkpoints.names import stored_weights
from jaxformers.checkpoints.reading.filling import by_plain_name
from jaxformers.checkpoints.tensors import in_memory
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights, with_weights
from tests import tiny
from tests.resources import reference
from tests.rounding import plainly_rounded, relative_errors

# Between them, these have every kind of layer.
UNLIKE_EACH_OTHER = ("deberta-v2", "qwen3_moe", "qwen3_5_text", "t5")
FAMILIES = [pytest.param(name, marks=[] if name in UNLIKE_EACH_OTHER else pytest.mark.sweep) for name in tiny.FAMILIES]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", FAMILIES)]

ROWS = tiny.random_rows([14, 2, 9, 5])
IDS, MASK = tiny.pad(ROWS)
REAL = MASK == 1


def main_output(model, out):
    return getattr(out, tiny.output_of(model.head_name))


def hidden_in_pytorch(original):
    """Each row alone, since LongRoPE would turn a whole batch by its longest."""
    if original.config.is_encoder_decoder:
        return tiny.torch_outputs(original, IDS, MASK, output_hidden_states=True)["decoder_hidden_states"][-1][REAL]
    return np.concatenate([tiny.torch_outputs(original.base_model, [row])["last_hidden_state"][0] for row in ROWS])


def hidden(model, ids=IDS, mask=MASK):
    return np.asarray(model(**tiny.inputs(model, ids, mask)).last_hidden_state)[mask == 1]


def by_our_path(model, named):
    tensors = by_plain_name(itertools.starmap(in_memory, named), ARCHITECTURES[model.config.model_type], "PyTorch")
    theirs = {name: tensor.read() for name, tensor in tensors.items()}
    theirs.setdefault("final_logits_bias", None)  # A buffer, which PyTorch neither draws nor trains.
    return {path: one.join([theirs[name] for name in one.names]) for path, one in stored_weights(model).items()}


def test_gradients_are_pytorchs(checkpoint, family):
    torch, (original, folder) = reference("torch"), checkpoint(family)
    model, ids = jf.load(folder), IDS[:1]
    named = {name: one for name, one in original.named_parameters(remove_duplicate=False) if one.requires_grad}
    inputs = {name: torch.tensor(value) for name, value in tiny.inputs(model, ids, MASK[:1]).items()}
    slopes = torch.autograd.grad(original(**inputs)[0].square().mean(), list(named.values()))
    expected = by_our_path(model, zip(named, (slope.numpy() for slope in slopes), strict=True))
    actual = jax.jit(jax.grad(lambda model: (main_output(model, model(**tiny.inputs(model, ids))) ** 2).mean()))(model)
    for path, slope in named_weights(actual).items():
        if expected[path] is not None:
            tiny.assert_close(slope.get_value(), expected[path], 1e-3 * np.abs(expected[path]).max())


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_row_is_the_same_alone_padded_and_packed(checkpoint, family, implementation):
    original, folder = checkpoint(family)
    model, expected = jf.load(folder, implementation=implementation), hidden_in_pytorch(original)
    tiny.assert_close(hidden(model, *tiny.pad(ROWS, left=True)), expected, 1e-4)
    if family in tiny.ENCODER_DECODERS:
        expected = tiny.torch_outputs(original, IDS, MASK)["encoder_last_hidden_state"][REAL]
    encoder = jf.Encoder(model)
    tiny.assert_close(np.concatenate(encoder.encode(ROWS, pooling=None)), expected, 1e-4)
    tiny.assert_close(encoder.encode(ROWS[0], pooling=None), expected[:14], 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_each_type_is_close_and_loads_as_it_was_saved(checkpoint, family, dtype, tmp_path):
    original, folder = checkpoint(family)
    if dtype == "float16" and ARCHITECTURES[family].overflows_float16:
        with pytest.raises(jf.InputError, match="overflow float16. Use bfloat16"):
            jf.load(folder, dtype=dtype)
        return
    model = jf.quantize(jf.load(folder), ROWS) if dtype == "int8" else jf.load(folder, dtype=dtype)
    jf.save(model, tmp_path / "saved")
    again = jf.load(tmp_path / "saved")
    assert jax.tree.structure(again) == jax.tree.structure(model)
    assert all(map(np.array_equal, jax.tree.leaves(again), jax.tree.leaves(model)))
    expected = hidden_in_pytorch(original)
    ours, plain = (
        relative_errors(x, expected) for x in (hidden(again), hidden_in_pytorch(plainly_rounded(original, dtype)))
    )
    assert np.median(ours) < 1.4 * np.median(plain) and ours.max() < 2 * plain.max()
    if family not in ("mt5", "qwen3_moe") and not (
        dtype == "int8" and (model.backbone.spec.blocks[0].feed_forward.gated or family == "t5")
    ):
        assert tiny.cosines(hidden(again), expected).min() > 0.999  # The others magnify rounding, in PyTorch too.


def test_int4_is_as_close_as_sixteen_levels_allow(checkpoint, family):
    original, folder = checkpoint(family)
    model = jf.quantize(jf.load(folder, head=None), tiny.random_rows([40] * 12, seed=1), dtype="int4")
    assert model.dtype == "int4"
    expected = hidden_in_pytorch(original)
    plain = relative_errors(hidden_in_pytorch(plainly_rounded(original, "int8")), expected)
    assert np.median(relative_errors(hidden(model), expected)) < 255 / 15 * np.median(plain)


def test_texts_are_those_that_pytorch_generates(checkpoint, family):
    if not tiny.main_head(family).endswith(("causal-lm", "seq2seq-lm")):
        with pytest.raises(jf.InputError, match="jf.Generator needs"):
            jf.Generator(checkpoint(family).folder)
        return
    torch, (original, folder) = reference("torch"), checkpoint(family)
    generator = jf.Generator(folder)
    for options in ({}, {"num_beams": 3}):
        options |= {"max_new_tokens": 6, "min_new_tokens": 6}
        for row, found in zip(ROWS, generator.generate(ROWS, **options), strict=True):
            ids = torch.tensor([row])
            # Without its cache, so that nothing of transformers' own bookkeeping counts.
            expected = original.generate(ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)
            assert found.token_ids == expected[0, -6:].tolist()
    if family in tiny.LANGUAGE_MODELS:
        model, row = generator.model, ROWS[2]
        cache, logits = model.init_cache(1, 16), []
        for start, end in ((0, 5), (5, 6), (6, 7), (7, 9)):
            out = model([row[start:end]], cache=cache)
            cache, logits = out.cache, [*logits, *out.logits[0]]
        tiny.assert_close(logits, tiny.torch_outputs(original, [row])["logits"][0])


def test_on_a_mesh(checkpoint, family):
    original, folder = checkpoint(family)
    model = jf.load(folder, mesh=Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model")))
    tiny.assert_close(hidden(model), hidden_in_pytorch(original), 1e-4)


def test_every_activation_can_be_probed(checkpoint, family):
    original, folder = checkpoint(family)
    model, ids = jf.load(folder), IDS[:1]
    seen = jax.jit(lambda model: jf.inspection.probe(model, **tiny.inputs(model, ids), capture="*")[1])(model)
    assert sorted(seen) == sorted(jf.inspection.activation_names(model))
    expected = tiny.torch_outputs(original, ids, output_hidden_states=True, output_attentions=True)
    stacks = {"backbone": "encoder_", "decoder": "decoder_"} if family in tiny.ENCODER_DECODERS else {"backbone": ""}
    for ours, theirs in stacks.items():
        names = [name for step in range(2) if (name := f"{ours}.blocks.{step}.attention.weights") in list(seen)]
        tiny.assert_close([seen[name] for name in names], expected[f"{theirs}attentions"])
    for (ours, theirs), step in itertools.product(stacks.items(), range(2)):
        tiny.assert_close(seen[f"{ours}.blocks.{step}.input"], expected[f"{theirs}hidden_states"][step])
        if ours == "decoder":
            tiny.assert_close(seen[f"blocks.{step}.cross_attention.weights"], expected["cross_attentions"][step])


def test_an_adapter_acts_as_the_merged_model_does_in_pytorch(checkpoint, family, tmp_path):
    original, folder = checkpoint(family)
    model, rng = jf.training.add_lora(jf.load(folder), key=jax.random.key(0), rank=2), np.random.default_rng(0)
    shapes = {name: weight.shape for name, weight in jf.training.trainable(model).items()}
    model = with_weights(model, {name: jax.numpy.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()})
    jf.export(jf.training.merge_lora(model), tmp_path / "merged")
    expected = hidden_in_pytorch(type(original).from_pretrained(tmp_path / "merged"))
    assert np.abs(expected - hidden_in_pytorch(original)).max() > 0.05
    tiny.assert_close(hidden(model), expected, 1e-4)


def test_new_weights_are_drawn_as_transformers_draws_them(checkpoint, family):
    torch, (original, folder) = reference("torch"), checkpoint(family)
    model = jf.init(folder, key=jax.random.key(0), head=tiny.main_head(family))
    torch.manual_seed(0)
    fresh = type(original)(original.config).named_parameters(remove_duplicate=False)
    expected = by_our_path(model, ((name, weight.detach().numpy()) for name, weight in fresh))
    for path, weight in named_weights(model).items():
        ours, theirs = np.asarray(weight.get_value()), expected[path]
        if theirs is None:
            assert not ours.any()
        elif path.endswith("log_decay"):
            assert all(len(set(x)) == len(x) and (np.exp(x) <= 16).all() for x in (ours, theirs))
        elif ours.ndim == 1:
            np.testing.assert_array_equal(ours, theirs, path)
        else:
            # Four standard errors of the ratio of two estimated deviations.
            assert ours.std() == pytest.approx(theirs.std(), rel=4 / ours.size**0.5), path
            np.testing.assert_array_equal(ours.any(-1), theirs.any(-1), path)
