"""Putting an adapter on a model: from PyTorch's separate matrices to our joined ones."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxformers.checkpoints.adapters import (
    OUTPUT_TABLE,
    SAME_HEAD,
    TASK_HEADS,
    WORDS,
    Adapter,
    check_replaceable,
    has_tied_head,
    layers_of,
    with_adapters,
)
from jaxformers.checkpoints.names import Stored, is_leftover, output_module, stored_weights
from jaxformers.checkpoints.reading.peft.files import BASE_LAYER, Pair, PeftAdapter, fitting
from jaxformers.checkpoints.reading.peft.settings import Settings
from jaxformers.checkpoints.tensors import Tensor
from jaxformers.errors import InputError
from jaxformers.kernels.matrices import as_matrix
from jaxformers.layers.linear import Linear
from jaxformers.layers.lora import LoraSpec, scaled_up
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import Unread, named_weights


def with_peft(model: Model, adapter: PeftAdapter) -> Model:
    architecture, settings = ARCHITECTURES[model.config.model_type], adapter.settings
    with fitting(adapter.name):
        if settings.head in TASK_HEADS and model.head_name not in (settings.head, None, "encoder"):
            raise InputError(f"It is for the {settings.head!r} head, not for {model.head_name!r}. {SAME_HEAD}")
        pairs, tensors = adapter.pairs(architecture), adapter.whole(architecture)
        plan = _plan(model, tensors)
        known = {name for stored in plan.values() for name in stored.names}
        for name, tensor in (tensors | {name: pair.down for name, pair in pairs.items()}).items():
            if name not in known and not _is_left_out(name, model):
                raise InputError(f"There is no place for {tensor.name} here.")

        products, held = layers_of(model, Linear), {k: v.get_value() for k, v in named_weights(model).items()}
        held.setdefault(OUTPUT_TABLE, held.get(WORDS))
        adapters, whole = {}, {}
        for path, stored in plan.items():
            if any(name in tensors for name in stored.names):
                whole[path] = _replaced(path, stored, held[path], tensors)
            if not any(name in pairs for name in stored.names):
                continue
            if (module := path.removesuffix(".weight")) in products:
                if products[module].experts:
                    raise InputError("It holds adapters for single experts, which is not supported.")
                adapters[module] = _joined(stored, pairs, settings)
                if settings.has_lengths:
                    adapters[module] = _with_gain(adapters[module], stored, pairs, whole.get(path, held[path]))
            else:
                table = whole[path] if path in whole else _as_array(path, held[path])
                whole[path] = _adapted_table(table, pairs[stored.names[0]], settings)
        if not known & pairs.keys():
            raise InputError("None of its adapters is for a product that this model has.")
        is_unread = WORDS in whole and adapter.changes_unread_table(architecture)
        if is_unread and not np.array_equal(whole[WORDS].astype(held[WORDS].dtype), _as_array(WORDS, held[WORDS])):
            raise InputError("It changes the word table of an encoder-decoder but not its stacks' own copies.")
        _settle_tables(model, whole, held.get(WORDS))
        return with_adapters(model, adapters, whole)


def _plan(model: Model, tensors: dict[str, Tensor]) -> dict[str, Stored]:
    """Where PyTorch keeps each weight, a tied output table included. Adds to `tensors` what tying implies."""
    plan, output = stored_weights(model), output_module(model)
    if output is None:
        return plan
    if "head.bias" in plan and f"{output}.bias" in tensors:  # BERT holds it twice, and adds this one.
        tensors[plan["head.bias"].names[0]] = tensors.pop(f"{output}.bias")
    if has_tied_head(model):
        plan[OUTPUT_TABLE] = plan[WORDS].renamed([f"{output}.weight"])
        # A table in modules_to_save is a copy. One beneath an adapter is still the one that both names share.
        names = (plan[WORDS].names[0], f"{output}.weight")
        for shared in [tensors[name] for name in names if name in tensors and BASE_LAYER in tensors[name].name]:
            for name in names:
                tensors.setdefault(name, shared)
    return plan


def _is_left_out(name: str, model: Model) -> bool:
    """Whether it is for a part of the checkpoint that `model` was loaded without."""
    architecture = ARCHITECTURES[model.config.model_type]
    if name.startswith("decoder.") and architecture.decoder is not None:
        return model.decoder is None
    if name.startswith("pooler."):
        return model.backbone.pooler is None
    return is_leftover(name, architecture)


def _joined(stored: Stored, pairs: Mapping[str, Pair], settings: Settings) -> Adapter:
    """The adapters of a product's parts as one, whose outputs are in our order."""
    outputs, inputs = stored.shape
    sizes = stored.kinds if len(stored.names) > 1 else (outputs,)
    ranks = tuple(settings.rank(pairs[name].module) if name in pairs else 0 for name in stored.names)
    scales = tuple(settings.scale(pairs[name].module) if name in pairs else 0.0 for name in stored.names)
    downs, ups = [], []
    for name, size, rank, end in zip(stored.names, sizes, ranks, np.cumsum(ranks), strict=True):
        ups.append(np.zeros((size, sum(ranks)), np.float32))
        if name in pairs:
            downs.append(_read(pairs[name].down, (rank, inputs)))
            ups[-1][:, end - rank : end] = _read(pairs[name].up, (size, rank))
    kinds = tuple(size // stored.groups for size in sizes) if len(sizes) > 1 else ()
    up = stored.with_columns(sum(ranks)).join(ups)
    return Adapter(np.concatenate(downs), up, LoraSpec(ranks, scales, settings.dropout, kinds))


def _with_gain(adapter: Adapter, stored: Stored, pairs: Mapping[str, Pair], held: Any) -> Adapter:
    weight = held.read() if isinstance(held, Unread) else as_matrix(held).take_rows(jnp.arange(held.shape[0]))
    lengths = np.linalg.norm(
        np.asarray(weight, np.float32) + np.asarray(scaled_up(adapter.up, adapter.spec)) @ adapter.down, axis=1
    )
    by_part, gains = stored.with_columns(1), []
    for name, own in zip(stored.names, by_part.split(lengths[:, None]), strict=True):
        wanted = pairs[name].lengths if name in pairs else None
        gains.append(np.ones_like(own) if wanted is None else _read(wanted, own.shape[:1])[:, None] / own)
    return adapter._replace(gain=by_part.join(gains)[:, 0])


def _adapted_table(table: np.ndarray, pair: Pair, settings: Settings) -> np.ndarray:
    """An embedding or output table takes no adapter beside it here, so its own is added in."""
    if table.ndim != 2:
        raise InputError(f"It holds an adapter for {pair.module}, which is no matrix.")
    is_looked_up = "lora_embedding" in pair.down.name
    weight, rank = table.T if is_looked_up else table, settings.rank(pair.module)
    outputs, inputs = weight.shape
    weight = weight + settings.scale(pair.module) * _read(pair.up, (outputs, rank)) @ _read(pair.down, (rank, inputs))
    if pair.lengths is not None:
        weight *= (_read(pair.lengths, (outputs,)) / np.linalg.norm(weight, axis=1))[:, None]
    return weight.T if is_looked_up else weight


def _replaced(path: str, stored: Stored, held: Any, tensors: Mapping[str, Tensor]) -> np.ndarray:
    """A weight with those of its parts that `tensors` has."""
    parts = {}
    if not all(name in tensors for name in stored.names):
        parts = dict(zip(stored.names, stored.split(_as_array(path, held)), strict=True))
    parts |= {name: _read(tensors[name], shape) for name, shape in stored.part_shapes.items() if name in tensors}
    return stored.join([parts[name] for name in stored.names])


def _settle_tables(model: Model, whole: dict[str, np.ndarray], words: Any) -> None:
    """A tied head stays so if both tables change alike, and otherwise gets a table of its own."""
    if WORDS not in whole:
        return
    if has_tied_head(model):
        if OUTPUT_TABLE not in whole:
            whole[OUTPUT_TABLE] = _as_array(WORDS, words)
        if np.array_equal(whole[WORDS], whole[OUTPUT_TABLE]):
            del whole[OUTPUT_TABLE]


def _as_array(path: str, held: Any) -> np.ndarray:
    check_replaceable(path, held)
    return np.asarray(held.read() if isinstance(held, Unread) else held, np.float32)


def _read(tensor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if tensor.shape != shape:
        mend = "Check the base model, and the rank in the config." if ".lora_" in tensor.name else SAME_HEAD
        raise InputError(f"{tensor.name} is {tensor.shape} there and {shape} here. {mend}")
    return np.asarray(tensor.read(), np.float32)
