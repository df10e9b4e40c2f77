"""Models that have shapes in place of weights, which is enough to lower and to compile them."""

from typing import Any

import jax

from jaxformers.checkpoints.reading.assembly import empty_model, read_config
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.models.model import Model
from jaxformers.models.weights import QUANTIZED, cast, named_weights
from jaxformers.quantization.quantize import quantized_weights


def shapes_of(model_type: str, head: str | None, dtype: str, implementation: Any = None, **config: Any) -> Model:
    model = empty_model(
        read_config({"model_type": model_type} | config, None, model_type), head, None, True, implementation
    )
    if dtype not in QUANTIZED:
        return jax.eval_shape(lambda model: cast(model, dtype), model)
    for path in quantized_weights(model):
        weight = named_weights(model)[path]
        kind = Int4Matrix if dtype == "int4" and ".blocks." in path else Int8Matrix
        weight.set_value(kind(**kind.layout(*weight.get_value().shape)))
    return model
