"""The loss and accuracy of a packed batch, for whichever head the model has."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformers.layers.tokens import Tokens
from jaxformers.models.embedding import unit_length
from jaxformers.models.forward import run
from jaxformers.models.model import Model
from jaxformers.training.batches import Batch
from jaxformers.training.examples import is_regression
from jaxformers.training.losses import SIMILARITY_SCALE, cosines, cross_entropies, row_losses

_ABSENT = -1e9  # A logit that takes no share of a softmax. Unlike infinity, it leaves an empty row finite.
PerLabel = dict[str, Array]
"""The "loss" of each label, and perhaps its "accuracy"."""


def batch_loss(model: Model, batch: Batch, key: Array | None) -> Float[Array, ""]:
    return batch_metrics(model, batch, key)["loss"]


def batch_metrics(model: Model, batch: Batch, key: Array | None = None) -> dict[str, Float[Array, ""]]:
    packed, labels, shares, targets, present, unpooled = batch
    tokens = packed.tokens(shares_long_lines=True)._replace(row_count=len(present))
    if unpooled is not None:
        tokens = tokens._replace(unpooled=unpooled)
    source = None
    if targets is not None:
        start = model.config.decoder_start_token_id or 0
        source, tokens = tokens, targets.tokens(shares_long_lines=True).shifted(start)
    outputs = run(model, tokens, source=source, key=key).outputs

    has_classes = labels.dtype == jnp.int32
    if model.head_name == "question-answering":
        each = _spans(outputs, tokens, labels)
    elif model.head_name == "embedding":
        vectors = outputs["embedding"]
        each = _contrasts(vectors, present, labels) if has_classes else _scored_pairs(vectors, labels)
    elif has_classes:
        each = _classes(outputs["logits"], labels)
    elif is_regression(model.config):
        each = {"loss": row_losses(outputs["logits"], labels, regression=True)}
    else:
        all_right = ((outputs["logits"] > 0) == (labels > 0.5)).all(-1)
        each = {"loss": row_losses(outputs["logits"], labels, regression=False), "accuracy": all_right}
    return {name: (values.astype(jnp.float32) * shares).sum() for name, values in each.items()}


def _classes(logits: Float[Array, "*labels classes"], labels: Int[Array, "*labels"]) -> PerLabel:
    return {"loss": cross_entropies(logits, labels), "accuracy": logits.argmax(-1) == labels}


def _contrasts(
    vectors: Float[Array, "rows width"], present: Bool[Array, " rows"], labels: Int[Array, " anchors"]
) -> PerLabel:
    """Each anchor picks its own pair out of all the pairs and negatives that follow the anchors."""
    count = len(labels)
    logits = SIMILARITY_SCALE * cosines(vectors[:count], vectors[count:])
    return _classes(jnp.where(present[None, count:], logits, _ABSENT), labels)


def _scored_pairs(vectors: Float[Array, "rows width"], scores: Float[Array, " pairs"]) -> PerLabel:
    first, second = jnp.split(unit_length(vectors), 2)
    return {"loss": jnp.square((first * second).sum(-1) - scores)}


def _spans(outputs: dict[str, Array], tokens: Tokens, answers: Int[Array, "rows 2"]) -> PerLabel:
    """An answer's first and last token are each picked out of its own row's, and not out of a line's."""
    packed = jnp.stack([outputs["start_logits"], outputs["end_logits"]], -1)
    rows = jnp.where(tokens.real, tokens.rows, len(answers))  # Padding falls off the end.
    absent = jnp.full((len(answers), *packed.shape[1:]), _ABSENT, packed.dtype)
    by_row = absent.at[rows, tokens.indices].set(packed, mode="drop")
    ends = _classes(by_row.swapaxes(1, 2), answers)
    return {"loss": ends["loss"].mean(-1), "accuracy": ends["accuracy"].all(-1)}
