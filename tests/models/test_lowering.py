"""Every model in every dtype lowers for accelerators, from shapes alone."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from benchmarks.gpu.simulation import pretend_card
from jaxformers.checkpoints.reading.assembly import empty_model, read_config
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import DTYPES, QUANTIZED, cast, named_weights
from jaxformers.quantization.quantize import quantized_weights
from tests.tiny import CONFIGS, LANGUAGE_MODELS, VOCAB, inputs, main_head

IDS = jax.ShapeDtypeStruct((2, 20), np.int32)


def shapes_of(model_type, dtype, implementation=None):
    config = read_config({"model_type": model_type, "vocab_size": VOCAB} | CONFIGS[model_type], None, "the test")
    model = empty_model(config, main_head(model_type), None, True, implementation)
    if dtype not in QUANTIZED:
        return jax.eval_shape(lambda model: cast(model, dtype), model)
    for path in quantized_weights(model):
        weight = named_weights(model)[path]
        kind = Int4Matrix if dtype == "int4" and ".blocks." in path else Int8Matrix
        weight.set_value(kind(**kind.layout(*weight.get_value().shape)))
    return model


def trace(model):
    def run(model, ids):
        cache = model.init_cache(2, 24) if model.config.model_type in LANGUAGE_MODELS else None
        return model(**inputs(model, ids, ids > 0), cache=cache)

    return jax.jit(run).trace(model, IDS)


def custom_calls(text):
    return set(re.findall(r"custom_call @(\w+)", text))


def check_products(text, dtype):
    products = re.findall(r"stablehlo.dot_general.*: \(tensor<.*?x(\D\w*)>, ", text)
    assert {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "i8", "int4": "i8"}[dtype] in products
    for product in re.findall(r"stablehlo.dot_general.*xf32>.*->", text):
        assert "[HIGHEST, HIGHEST]" in product
    assert jax.config.jax_default_matmul_precision is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name == "gpt2" else pytest.mark.slow) for name in ARCHITECTURES]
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


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pallas_model_lowers_for_cuda(dtype):
    with pretend_card():
        for model_type in ("bert", "gpt2"):
            text = trace(shapes_of(model_type, dtype, "pallas")).lower(lowering_platforms=("cuda",)).as_text()
            assert [name[:10] for name in custom_calls(text)] == ["mosaic_gpu"]
            check_products(text, dtype)
            # Only attention's products have a batch axis, and in 16 bits they are inside the kernel.
            assert ("batching_dims" in "".join(re.findall("dot_general.*", text))) == (dtype in ("float32", *QUANTIZED))


@pytest.mark.parametrize("axis", ["data", "model"])
def test_pallas_kernels_lower_under_a_mesh(axis):
    with pretend_card():
        model = shapes_of("bert", "bfloat16", "pallas")
        model.mesh = Mesh(jax.devices("cpu")[:2], (axis,))
        assert "custom_call @mosaic_gpu" in trace(model).lower(lowering_platforms=("cuda",)).as_text()
