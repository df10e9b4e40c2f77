"""Measuring what each product's inputs look like, channel by channel."""

import functools
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.rows import Rows, make_rows
from jaxformers.errors import InputError
from jaxformers.layers.block import Block
from jaxformers.layers.context import Hook
from jaxformers.layers.specs import PatchesSpec
from jaxformers.layers.tokens import Hidden, Places
from jaxformers.models.config import Config
from jaxformers.models.forward import word_logits
from jaxformers.models.inputs import check_media
from jaxformers.models.made_up_inputs import made_up_media
from jaxformers.models.model import Model, image_tower
from jaxformers.quantization.flows import Flow, Samples, batches_of, begin, begin_decoder, shell_of, through
from jaxformers.text.checks import column_values, is_column
from jaxformers.text.tokenizer import Tokenizer, codec_of

_PICTURES, _SOUNDS = 8, 2


class Channels(NamedTuple):
    """Sums over tokens, so the measures of several batches add up."""

    tokens: Float[Array, ""]
    total: Float[Array, " inputs"]
    squares: Float[Array, " inputs"]


def shipped_texts() -> list[str]:
    return resources.files(__package__).joinpath("calibration.txt").read_text("utf-8").strip().split("\n\n")


def calibration_samples(calibration: Any, tokenizer: Tokenizer | None, model: Model) -> Samples:
    """From texts, rows of ids, [batch, length] arrays, or the dicts that a tokenizer or a processor returns.

    For a model that reads two kinds, one that is not given has its default.
    """
    if isinstance(calibration, str | Mapping):
        calibration = [calibration]
    if calibration is not None and (isinstance(calibration, bytes) or not is_column(calibration)):
        raise InputError(f"calibration must be texts or batches of ids, not {type(calibration).__name__}.")
    items = [] if calibration is None else column_values(calibration, "calibration")
    tower, media, texts = image_tower(model), [], items
    if (spec := tower.backbone.spec.media) is not None:
        given = [item[spec.argument] for item in items if isinstance(item, Mapping) and spec.argument in item]
        batches = [np.asarray(check_media(spec, batch)) for batch in given]
        media = [one for batch in batches for one in batch.reshape(-1, *batch.shape[-len(spec.shape) :])]
        texts = [
            item
            for item in items
            if not (isinstance(item, Mapping) and item.keys() & {spec.argument, "input_ids"} == {spec.argument})
        ]
        if texts and not model.config.vocab_size:
            raise InputError("This model is calibrated on images. Give what jf.load_processor makes of them.")
    if not model.config.vocab_size:
        return Samples(None, media)
    is_given = calibration is not None and (texts or spec is None)
    return Samples(_text_rows(texts if is_given else shipped_texts(), tokenizer, model.config), media)


def with_media(samples: Samples, model: Model) -> Samples:
    if (spec := model.backbone.spec.media) is None or samples.media:
        return samples
    return samples._replace(media=list(made_up_media(model, _PICTURES if isinstance(spec, PatchesSpec) else _SOUNDS)))


def _text_rows(items: list[Any], tokenizer: Tokenizer | None, config: Config) -> Rows:
    ids: list[Any] = []
    types: list[Any] = []
    for item in items:
        for row, segments in _rows_of(item, tokenizer, config):
            ids.append(row)
            types.append(segments)
    if any(segments is not None for segments in types):
        rows = make_rows(config, ids, [[0] * len(r) if s is None else s for r, s in zip(ids, types, strict=True)])
    else:
        rows = make_rows(config, ids)
    if len(rows.ids) < 2:
        raise InputError(f"calibration holds {len(rows.ids)} tokens. Give at least 2; a thousand or two is best.")
    return rows


def _rows_of(item: Any, tokenizer: Tokenizer | None, config: Config) -> list[tuple[Any, Any]]:
    if isinstance(item, str):
        if tokenizer is None:
            raise InputError("Calibrating on text needs tokenizer=. Or give batches of token ids to jf.quantize.")
        return [(codec_of(tokenizer).encode_rows([item], max_length=config.max_length).ids[0], None)]
    if isinstance(item, Mapping) and "input_ids" in item:
        ids, types = np.asarray(item["input_ids"]), item.get("token_type_ids")
        real = np.asarray(item.get("attention_mask", np.ones_like(ids)), bool)
        return [(ids[i][keep], None if types is None else np.asarray(types)[i][keep]) for i, keep in enumerate(real)]
    item = item.tolist() if hasattr(item, "tolist") else item
    is_batch = isinstance(item, list | tuple) and len(item) > 0 and hasattr(item[0], "__len__")
    return [(row, None) for row in (item if is_batch else [item])]


def added(first: Any, second: Any) -> Any:
    """The sum of two measures, or of two dicts of them."""
    return jax.tree.map(lambda a, b: np.add(a, b, dtype=np.float64), first, second)


class Calibration:
    """Only the block that is being measured need be in memory."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self._shell, self._packed = shell_of(model), batches_of(samples, model)
        self._batches = [begin(self._shell, source) for source, _ in self._packed]

    def begin_decoder(self) -> None:
        pairs = zip(self._packed, self._batches, strict=True)
        self._batches = [begin_decoder(self._shell, packed, flow.x) for packed, flow in pairs]

    def run_block(self, block: Block, points: tuple[str, ...]) -> dict[str, Channels]:
        """Go on through `block`, and give the statistics of its named activations."""
        measures = []
        for index, flow in enumerate(self._batches):
            x, measured = _run_block(self._shell, block, flow, points)
            self._batches[index] = flow._replace(x=x)
            measures.append(jax.device_get(measured))
        return functools.reduce(added, measures)

    def run_head(self) -> Channels:
        """The statistics of what a language head multiplies by its table."""
        return functools.reduce(added, [jax.device_get(_run_head(self._shell, flow)) for flow in self._batches])


@functools.partial(jax.jit, static_argnames="points")
def _run_block(shell: Model, block: Block, flow: Flow, points: tuple[str, ...]) -> tuple[Hidden, dict[str, Channels]]:
    hooks, measured = _recorders(points, flow.places)
    return through(shell, block, flow, hooks), measured


@jax.jit
def _run_head(shell: Model, flow: Flow) -> Channels:
    hooks, measured = _recorders(("head.features",), flow.places)
    word_logits(shell, flow.x, finished=False, hooks=hooks)
    return measured["head.features"]


def _recorders(points: tuple[str, ...], places: Places) -> tuple[dict[str, Hook], dict[str, Channels]]:
    """Hooks, and the dict that they fill with the statistics of the real tokens."""
    mask = places.source_mask or places.mask
    measured: dict[str, Channels] = {}

    def record(name: str, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        is_token = (mask.key_rows if ".kv." in name else mask.query_rows).reshape(-1, 1) >= 0
        real = jnp.repeat(is_token, len(rows) // len(is_token), 0)  # A token has a row for each of its experts.
        total, squares = rows.sum(0, where=real), jnp.square(rows).sum(0, where=real)
        measured[name] = Channels(real.sum(dtype=jnp.float32), total, squares)
        return x

    return {name: functools.partial(record, name) for name in points}, measured
