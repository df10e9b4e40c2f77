"""The loss and accuracy of a packed batch, for whichever head the model has."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.models.forward import run
from jaxformers.models.model import Model
from jaxformers.training.batches import Batch
from jaxformers.training.examples import is_regression
from jaxformers.training.losses import SIMILARITY_SCALE, cosines, cross_entropies, row_losses


def batch_loss(model: Model, batch: Batch, key: Array | None) -> Float[Array, ""]:
    return batch_metrics(model, batch, key)["loss"]


def batch_metrics(model: Model, batch: Batch, key: Array | None = None) -> dict[str, Float[Array, ""]]:
    packed, labels, shares, targets = batch
    embeds = model.head_name == "embedding"
    row_count = {"embedding": 2 * len(labels), "sequence-classification": len(labels)}.get(model.head_name or "", 1)
    tokens = packed.tokens(shares_long_lines=True)._replace(row_count=row_count)
    source = None
    if targets is not None:
        start = model.config.decoder_start_token_id or 0
        source, tokens = tokens, targets.tokens(shares_long_lines=True).shifted(start)
    logits = run(model, tokens, source=source, key=key).outputs["embedding" if embeds else "logits"]
    if embeds:
        # The empty places of a short batch are no negatives.
        logits = jnp.where(shares[None] > 0, SIMILARITY_SCALE * cosines(*jnp.split(logits, 2)), -1e9)

    if labels.dtype == jnp.int32:
        each = {"loss": cross_entropies(logits, labels), "accuracy": logits.argmax(-1) == labels}
    elif is_regression(model.config):
        each = {"loss": row_losses(logits, labels, regression=True)}
    else:
        all_right = ((logits > 0) == (labels > 0.5)).all(-1)
        each = {"loss": row_losses(logits, labels, regression=False), "accuracy": all_right}
    return {name: (values.astype(jnp.float32) * shares).sum() for name, values in each.items()}
