"""Every model in every dtype lowers for accelerators, from shapes alone."""

import math
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from benchmarks.gpu import shapes
from benchmarks.gpu.simulation import pretend_card
from jaxformers.batching.packing import Packed
from jaxformers.decoding import multi_step
from jaxformers.decoding.model_runner import ModelRunner
from jaxformers.decoding.pool import Pool
from jaxformers.kernels.gpu.cards import Card
from jaxformers.kernels.linear import linear
from jaxformers.models.forward import empty_cache, run
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import DTYPES, QUANTIZED
from jaxformers.programs.signatures import FlatModel
from tests import tiny
from tests.tiny import CONFIGS, LANGUAGE_MODELS, VOCAB, inputs, main_head

IDS = jax.ShapeDtypeStruct((2, 20), np.int32)


def shapes_of(model_type, dtype, implementation=None, **config):
    config = {"vocab_size": VOCAB} | CONFIGS[model_type] | config
    return shapes.shapes_of(model_type, main_head(model_type), dtype, implementation, **config)


def trace(model):
    def call(model, ids):
        cache = model.init_cache(2, 24) if model.config.model_type in LANGUAGE_MODELS else None
        return model(**inputs(model, ids, ids > 0), cache=cache)

    return jax.jit(call).trace(model, IDS)


def custom_calls(text):
    return set(re.findall(r"custom_call @(\w+)", text))


def check_products(text, dtype):
    products = re.findall(r"stablehlo.dot_general.*: \(tensor<.*?x(\D\w*)>, ", text)
    assert {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "bf16", "int4": "bf16"}[dtype] in products
    for product in re.findall(r"stablehlo.dot_general.*xf32>.*->", text):
        assert "[HIGHEST, HIGHEST]" in product
    assert jax.config.jax_default_matmul_precision is None


@pytest.mark.sweep(but="^gpt2|^(bert|t5)-float32")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name == "gpt2" else pytest.mark.slow) for name in tiny.FAMILIES]
)
def test_no_custom_call_and_full_precision(model_type, dtype):
    if dtype == "float16" and ARCHITECTURES[model_type].overflows_float16:
        with pytest.raises(ValueError, match="Use bfloat16"):
            shapes_of(model_type, dtype)
        return
    traced = trace(shapes_of(model_type, dtype))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not custom_calls(text)
        check_products(text, dtype)


@pytest.mark.sweep(but="bfloat16")
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pallas_model_lowers_for_cuda(dtype):
    with pretend_card():
        for model_type in ("bert", "gpt2"):
            text = trace(shapes_of(model_type, dtype, "pallas")).lower(lowering_platforms=("cuda",)).as_text()
            assert [name[:10] for name in custom_calls(text)] == ["mosaic_gpu"]
            check_products(text, "float32" if dtype in QUANTIZED else dtype)  # Integers meet in a kernel.
            # Only attention's products have a batch axis. It is a kernel in 16 bits, which `init_cache` is not in int8.
            in_float32 = dtype == "float32" or (dtype in QUANTIZED and model_type == "gpt2")
            assert ("batching_dims" in "".join(re.findall("dot_general.*", text))) == in_float32


each_kind = pytest.mark.parametrize("model_type", ["bert", "llama", "t5"])


def text_for(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text()


@each_kind
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_bfloat16_model_multiplies_and_caches_in_bfloat16(model_type, platform):
    with pretend_card(Card("NVIDIA T4", 7)):
        model = shapes_of(model_type, "bfloat16")
        text = text_for(trace(model), platform)
        cache = jax.eval_shape(lambda: empty_cache(model, 2, 24))
    operands = re.findall(r"stablehlo.dot_general.*: \(tensor<.*?x(\D\w*)>, tensor<.*?x(\D\w*)>\)", text)
    assert len(operands) > 4 and set(operands) == {("bf16", "bf16")}
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(cache)} == {"bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "dtype"), [("mistral", "int8"), ("t5", "bfloat16")])
def test_generation_lowers_for_a_card_and_a_tpu(model_type, dtype):
    with pretend_card(Card("NVIDIA T4", 7)):
        model = shapes_of(model_type, dtype)
        flat, pool = FlatModel.of(model), Pool(model, 10**6)
        given, _ = ModelRunner(model, flat, pool)._flat_inputs([[]], 8)
        traced = multi_step.decode.jitted.trace(
            flat, pool.layout(), given, multi_step.empty_loop(model, 8, True), {}, spelled_out=False
        )
        for platform in ("cuda", "tpu"):
            assert not [name for name in custom_calls(text_for(traced, platform)) if "jaxformers" in name]
    assert pool.layout().pages.stored.dtype.itemsize == 2


@pytest.mark.sweep(but="llama")
@each_kind
@pytest.mark.parametrize("dtype", QUANTIZED)
def test_a_quantized_product_is_one_product_with_no_loop(model_type, dtype):
    model = shapes_of(model_type, dtype)
    whole, matrix = trace(model), model.backbone.blocks[0].attention.qkv.weight.get_value()
    alone = linear.trace(jax.ShapeDtypeStruct((3, matrix.shape[1]), np.float32), matrix, implementation="xla")
    assert "stablehlo.while" in text_for(alone, "cpu")
    for platform in ("cuda", "tpu"):
        assert "stablehlo.while" not in text_for(whole, platform)
        assert len(re.findall("dot_general.*xbf16>", text := text_for(alone, platform))) == 1
        assert "gather" not in text


@pytest.mark.slow
@pytest.mark.sweep(but="bfloat16.*modernbert")
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "mistral", "t5"])
@pytest.mark.parametrize("variant", [("float32", None), ("bfloat16", None), ("bfloat16", "pallas")], ids=str)
def test_at_4096_tokens_no_array_is_length_squared(model_type, variant, monkeypatch):
    length, real = 4096, jax.nn.dot_product_attention
    ids = jax.ShapeDtypeStruct((1, length), np.int32)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91500)

    def called(model, ids):
        cache = model.init_cache(1, length) if model_type == "mistral" else None
        return model(**inputs(model, ids, ids > 0)), cache and model(ids, cache=cache)

    def as_runners_do(model, ids):
        return run(model, Packed(ids, ids, ids, ids, None).tokens(), select="mean").selected

    with pretend_card(), mock.patch("jax.nn.dot_product_attention", real):
        model = shapes_of(
            model_type, *variant, **{"n_positions" if model_type == "t5" else "max_position_embeddings": length}
        )
        for program in (called, as_runners_do):
            text = text_for(jax.jit(program).trace(model, ids), "cuda")
            sizes = [math.prod(map(int, shape.split("x")[:-1])) for shape in re.findall(r"tensor<((?:\d+x)+)", text)]
            assert length < max(sizes) < length**2
            if variant[0] == "bfloat16" and model_type != "t5":
                assert ("mosaic_gpu" if variant[1] else "__cudnn$fmhaSoftmax") in text


@pytest.mark.parametrize("axis", ["data", "model"])
def test_pallas_kernels_lower_under_a_mesh(axis):
    with pretend_card():
        model = shapes_of("bert", "bfloat16", "pallas")
        model.mesh = Mesh(jax.devices("cpu")[:2], (axis,))
        assert "custom_call @mosaic_gpu" in trace(model).lower(lowering_platforms=("cuda",)).as_text()
