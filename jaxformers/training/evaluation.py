"""A model's loss and accuracy on held-out data."""

import math

import jax
import numpy as np

from jaxformers.errors import check_integer
from jaxformers.layers.sharding import axis_size
from jaxformers.models.model import Model
from jaxformers.models.placement import with_mesh
from jaxformers.models.weights import check_model
from jaxformers.text.tokenizer import Tokenizer
from jaxformers.training.batches import Batcher, in_batches
from jaxformers.training.columns import Data
from jaxformers.training.examples import Examples, read_examples
from jaxformers.training.objective import batch_metrics


def evaluate(
    model: Model, data: Data, *, tokenizer: Tokenizer | None = None, batch_size: int = 32, max_length: int | None = None
) -> dict[str, float]:
    """The mean "loss" on columns like `fit`'s, without dropout, and the "accuracy" unless the labels are scores.

    >>> sorted(jf.training.evaluate(jf.load("distilbert/distilgpt2"), {"text": [[464, 3616, 286]]}))
    ['accuracy', 'loss']
    """
    check_model(model)
    batch_size = check_integer("batch_size", batch_size, 1)
    return evaluate_examples(with_mesh(model), read_examples(model, data, tokenizer, max_length), batch_size)


_compiled_metrics = jax.jit(batch_metrics)


def evaluate_examples(model: Model, examples: Examples, batch_size: int) -> dict[str, float]:
    members, rng = in_batches(np.arange(examples.size), batch_size), np.random.default_rng(0)
    batcher = Batcher(examples, members, line_multiple=axis_size(model.mesh, "data"))
    scored = [(_compiled_metrics(model, batch), count) for batch, count in (batcher(one, rng) for one in members)]
    total = sum(count for _, count in scored) or math.nan
    return {name: sum(float(metrics[name]) * count for metrics, count in scored) / total for name in scored[0][0]}
