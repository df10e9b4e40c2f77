"""The losses, as functions of a model's outputs. Each is a mean, as in PyTorch."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxformers.errors import InputError
from jaxformers.kernels.checks import as_integers, check_range
from jaxformers.models.embedding import unit_length

IGNORED = -100
SIMILARITY_SCALE = 20.0


def classification_loss(
    logits: Float[Array, "batch classes"], labels: Shaped[ArrayLike, " batch *classes"]
) -> Float[Array, ""]:
    """Cross-entropy for a class a row, binary cross-entropy for a 0 or 1 a class, squared error for one output.

    >>> round(float(jf.training.classification_loss(np.zeros((1, 2), np.float32), [1])), 3)
    0.693
    """
    labels, (batch, classes) = jnp.asarray(labels), (len(logits), logits.shape[-1])
    if logits.ndim != 2 or labels.shape not in ((batch,), (batch, classes)):
        raise InputError(f"labels {labels.shape} do not fit logits {logits.shape}. Give [batch] or [batch, classes].")
    if classes > 1 and labels.ndim == 1:
        return token_loss(logits, labels)
    return row_losses(logits, labels.reshape(logits.shape).astype(jnp.float32), regression=classes == 1).mean()


def token_loss(logits: Float[Array, "*tokens classes"], labels: Int[ArrayLike, "*tokens"]) -> Float[Array, ""]:
    """Cross-entropy over the tokens whose label is not -100: for tagging, and for masked language modelling.

    >>> round(float(jf.training.token_loss(np.zeros((1, 2, 4), np.float32), [[3, -100]])), 3)
    1.386
    """
    given = as_integers("labels", labels)
    if given.shape != logits.shape[:-1]:
        raise InputError(f"labels has shape {given.shape}, but logits {logits.shape}. Give {logits.shape[:-1]}.")
    check_range("labels", given, logits.shape[-1], "the number of classes", where=given != IGNORED)
    counted = (jnp.asarray(given) != IGNORED).sum(dtype=jnp.float32)
    return cross_entropies(logits, jnp.asarray(given)).sum() / jnp.maximum(counted, 1)


def next_token_loss(
    logits: Float[Array, "batch length vocab"],
    input_ids: Int[ArrayLike, "batch length"],
    attention_mask: Shaped[ArrayLike, "batch length"] | None = None,
) -> Float[Array, ""]:
    """Cross-entropy of each real token given those before it: for causal language modelling."""
    labels = jnp.asarray(input_ids)[..., 1:]
    if attention_mask is not None:
        real = jnp.asarray(attention_mask, bool)
        labels = jnp.where(real[..., 1:] & real[..., :-1], labels, IGNORED)
    return token_loss(logits[..., :-1, :], labels)


def contrastive_loss(
    anchors: Float[Array, "batch width"], positives: Float[Array, "candidates width"], scale: float = SIMILARITY_SCALE
) -> Float[Array, ""]:
    """Each anchor must pick its own positive out of the batch's, by cosine. Rows after those are further negatives.

    >>> round(float(jf.training.contrastive_loss(np.eye(2, dtype=np.float32), np.eye(2, dtype=np.float32))), 3)
    0.0
    """
    if anchors.ndim != 2 or anchors.shape[1:] != positives.shape[1:] or len(anchors) > len(positives):
        raise InputError(f"anchors are {anchors.shape} and positives {positives.shape}. Give each anchor a positive.")
    return cross_entropies(scale * cosines(anchors, positives), jnp.arange(len(anchors))).mean()


def cosines(a: Float[Array, "rows width"], b: Float[Array, "columns width"]) -> Float[Array, "rows columns"]:
    return jnp.dot(unit_length(a), unit_length(b).T, precision=jax.lax.Precision.HIGHEST)


def cross_entropies(logits: Float[Array, "*rows classes"], labels: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Zero where a label is ignored, and NaN where one is out of range."""
    counted: Bool[Array, "*rows"] = labels != IGNORED
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
    losses = jnp.where((labels >= 0) & (labels < logits.shape[-1]), jax.nn.logsumexp(logits, -1) - chosen, jnp.nan)
    return jnp.where(counted, losses, 0)


def row_losses(
    logits: Float[Array, "rows classes"], targets: Float[Array, "rows classes"], *, regression: bool
) -> Float[Array, " rows"]:
    return (optax.squared_error if regression else optax.sigmoid_binary_cross_entropy)(logits, targets).mean(-1)
