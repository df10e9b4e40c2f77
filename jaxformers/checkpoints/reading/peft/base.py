"""Preparing a base checkpoint for an adapter that brings another head, other labels or more words."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxformers.checkpoints.adapters import OUTPUT_TABLE, WORDS
from jaxformers.checkpoints.names import output_module, stored_weights
from jaxformers.checkpoints.reading.assembly import Checkpoint, empty_model
from jaxformers.checkpoints.reading.peft.files import PeftAdapter, fitting
from jaxformers.checkpoints.reading.shared_tables import EACH_STACKS_COPY
from jaxformers.checkpoints.tensors import Tensor, in_memory
from jaxformers.errors import CheckpointError
from jaxformers.models.registry import ARCHITECTURES

Opener = Callable[[Mapping[str, Any]], Checkpoint]
"""Opens the base with these keys of its config changed."""


def base_for(adapter: PeftAdapter, open_base: Opener) -> Checkpoint:
    """The base, with those of the adapter's tensors that it lacks or holds in another size."""
    base = open_base({})
    architecture, head = ARCHITECTURES[base.config.model_type], _head(adapter, base)
    empty = empty_model(base.config, head, None, True, None)
    with fitting(adapter.name):
        plan, tensors = stored_weights(empty), adapter.whole(architecture)
    brought = {path: tensors[stored.names[0]] for path, stored in plan.items() if stored.names[0] in tensors}
    taken = {path: tensor for path, tensor in brought.items() if path.startswith(("head.", "backbone.pooler."))}

    changes = _labels(adapter, base, head, taken.get("head.classifier.weight"))
    words = brought.get(WORDS)
    if words is None and OUTPUT_TABLE not in plan:
        words = tensors.get(f"{output_module(empty)}.weight")
    if words and words.shape[1:] == plan[WORDS].shape[1:] and words.shape != plan[WORDS].shape:
        if adapter.changes_unread_table(architecture):
            raise CheckpointError(f"{adapter.name} resizes a copy of the shared word table, but not the stacks' own.")
        changes["vocab_size"], taken[WORDS] = words.shape[0], words
    base = open_base(changes) if changes else base

    if head != base.head and head is not None and base.saved_dtype:
        kept = {name: tensor for name, tensor in base.tensors.items() if not name.startswith("head.")}
    else:
        kept = dict(base.tensors)
    if WORDS in taken and OUTPUT_TABLE not in plan:
        kept.pop(f"{output_module(empty)}.weight", None)  # A tied copy of the old size.
    if WORDS in taken and architecture.shares_words:
        kept = {name: tensor for name, tensor in kept.items() if name not in EACH_STACKS_COPY}
        if "head.bias" in plan and (
            bias := kept.get(name := "head.bias" if base.saved_dtype else plan["head.bias"].names[0])
        ):
            kept[name] = _resized_bias(bias, base.config.vocab_size)
    kept |= {path if base.saved_dtype else plan[path].names[0]: tensor for path, tensor in taken.items()}
    base = dataclasses.replace(base, name=adapter.name, tensors=kept, adapter=adapter)
    if head is None or (head == base.head and base.recipe_head in (None, head)):
        return base
    return dataclasses.replace(base, head=head, read_recipe=None, recipe_head=None)


def _resized_bias(bias: Tensor, size: int) -> Tensor:
    """BART's is a buffer, which no adapter holds. transformers gives new words zeros."""
    old, new = bias.read()[..., :size], np.zeros((*bias.shape[:-1], size), np.float32)
    new[..., : old.shape[-1]] = old
    return in_memory(bias.name, new)


def _head(adapter: PeftAdapter, base: Checkpoint) -> str | None:
    """The one that the adapter's config names, or else the base's own."""
    heads, settings = ARCHITECTURES[base.config.model_type].heads, adapter.settings
    if settings.head is None:
        by_class = next((name for name, head in heads.items() if head.torch_class == settings.torch_class), None)
        return None if base.recipe_head == "embedding" else by_class or base.head
    if settings.head not in heads:
        raise CheckpointError(
            f"The task_type of {adapter.name} is for the {settings.head!r} head, "
            f"which a {base.config.model_type} model does not have here."
        )
    return settings.head


def _labels(adapter: PeftAdapter, base: Checkpoint, head: str | None, classifier: Tensor | None) -> dict[str, Any]:
    """The keys of the config that give the adapter's classifier its labels."""
    if classifier is None or len(classifier.shape) != 2 or not str(head).endswith("classification"):
        return {}
    count = classifier.shape[0]
    if adapter.labels and len(adapter.labels) == count:
        return {"id2label": dict(enumerate(adapter.labels))}
    return {} if count == len(base.config.labels) else {"id2label": {i: f"LABEL_{i}" for i in range(count)}}
