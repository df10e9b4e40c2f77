"""The word table, which PyTorch may store under several names, and what goes with it in a language head."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxformers.checkpoints.names import Stored
from jaxformers.checkpoints.tensors import Tensor, in_memory
from jaxformers.errors import CheckpointError
from jaxformers.models.config import Config, with_tying
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES

EACH_STACKS_COPY = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def as_head_needs(config: Config, tensors: Mapping[str, Tensor], head: str | None) -> tuple[Config, dict[str, Tensor]]:
    """Settle what transformers decides from a checkpoint's tensors, and not from its config."""
    architecture, tensors = ARCHITECTURES[config.model_type], dict(tensors)
    spec = architecture.heads.get(head or "")
    if spec and "decoder" in spec.names:
        output = tensors.get(f"{spec.names['decoder']}.weight")
        names = (f"{architecture.names['words']}.weight", *EACH_STACKS_COPY)
        table = next((tensors[name] for name in names if name in tensors), None)
        if output is None or table is None:
            config = with_tying(config, spec.tied_by_tensors or config.tie_word_embeddings)
        elif config.tie_word_embeddings:
            config = with_tying(config, are_equal(table, output))
    if spec and spec.bias_is_buffer:
        name = str(spec.names["bias"])
        row = tensors.get(name) or in_memory(name, np.zeros((1, config.vocab_size), np.float32))
        if row.shape[:-1] == (1,):
            tensors[name] = dataclasses.replace(row, shape=row.shape[1:], read=lambda: row.read()[0])
    return config, tensors


def resolve_tied(
    model: Model, tensors: Mapping[str, Tensor], plan: Mapping[str, Stored], source: str
) -> dict[str, Tensor]:
    """PyTorch may store a tied table under any of its names, or all. Put it under the one that `plan` reads."""
    architecture, resolved = ARCHITECTURES[model.config.model_type], dict(tensors)
    if model.backbone.words is None:
        return resolved
    (words,) = plan["backbone.words.weight"].names
    if architecture.shares_words:
        for name in EACH_STACKS_COPY if model.decoder is not None else EACH_STACKS_COPY[:1]:
            if (own := resolved.pop(name, None)) and not are_equal(table := resolved.setdefault(words, own), own):
                raise CheckpointError(f"{source} holds {own.name} and {table.name}, which should be one but differ.")

    decoder = next((head.names["decoder"] for head in architecture.heads.values() if "decoder" in head.names), None)
    if decoder is None:
        return resolved
    copy = tensors.get(f"{decoder}.weight")
    if model.config.tie_word_embeddings and copy is not None:
        resolved.setdefault(words, copy)
    # BERT holds its output bias twice. PyTorch adds the decoder's.
    if "head.bias" in plan and f"{decoder}.bias" in tensors:
        resolved[plan["head.bias"].names[0]] = tensors[f"{decoder}.bias"]
    return resolved


def are_equal(a: Tensor, b: Tensor) -> bool:
    return a is b or ("float" in a.dtype and "float" in b.dtype and np.array_equal(a.read(), b.read()))
