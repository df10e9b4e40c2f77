"""How each of our weights is stored by PyTorch, worked out from the architecture's name table."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flax import nnx

from jaxformers.layers.context import module_name
from jaxformers.layers.feed_forward import FeedForward
from jaxformers.layers.linear import Layout
from jaxformers.models.architecture import Architecture, Names
from jaxformers.models.embedding import Dense, Norm, RecipeHead, Stage
from jaxformers.models.model import Model, with_vision
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_STAGE_NAMES = {"dense.{}": "dense.{}.linear", "norms.{}": "norms.{}.norm"}


@dataclass(frozen=True)
class Stored:
    """One weight as PyTorch holds it: in one tensor, or in several, as for queries, keys and values."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False
    groups: int = 0
    """Set for a product of several kinds of output. PyTorch orders them by kind, and we by head or group."""
    kinds: tuple[int, ...] = ()
    """How many outputs are of each kind."""
    reshaped: tuple[int, ...] | None = None
    """PyTorch's shape, if it has other axes, as a convolution's matrix does."""

    @property
    def part_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.reshaped is not None:
            return {self.names[0]: self.reshaped}
        sizes = self.kinds if len(self.names) > 1 else self.shape[:1]
        shapes = [(size, *self.shape[1:]) for size in sizes]
        return {name: shape[::-1] if self.transposed else shape for name, shape in zip(self.names, shapes, strict=True)}

    def renamed(self, names: Iterable[str]) -> "Stored":
        return replace(self, names=tuple(names))

    def with_columns(self, columns: int) -> "Stored":
        """For another matrix with the same outputs, such as an adapter's second. PEFT transposes none."""
        return replace(self, shape=(self.shape[0], columns), transposed=False)

    def join(self, parts: list[np.ndarray]) -> np.ndarray:
        """PyTorch's tensors to our weight."""
        parts = [part.T if self.transposed else part for part in parts]
        if not self.groups:
            return parts[0] if self.reshaped is None else parts[0].reshape(self.shape)
        if len(parts) == 1:
            parts = np.split(parts[0], np.cumsum(self.kinds)[:-1])
        by_group = [part.reshape(self.groups, -1, *self.shape[1:]) for part in parts]
        return np.concatenate(by_group, 1).reshape(self.shape)

    def split(self, weight: np.ndarray) -> list[np.ndarray]:
        """Our weight to PyTorch's tensors."""
        parts = [weight if self.reshaped is None else weight.reshape(self.reshaped)]
        if self.groups:
            by_group = weight.reshape(self.groups, -1, *self.shape[1:])
            kinds = np.split(by_group, np.cumsum(self.kinds)[:-1] // self.groups, 1)
            parts = [kind.reshape(-1, *self.shape[1:]) for kind in kinds]
            parts = parts if len(self.names) > 1 else [np.concatenate(parts)]
        return [part.T if self.transposed else part for part in parts]


def plain_name(name: str, architecture: Architecture) -> str:
    """A stored name without the backbone's prefix, and in today's spelling."""
    for pattern, replacement in architecture.renames.items():
        name = re.sub(pattern, replacement, name)
    module, dot, part = name.removeprefix(architecture.prefix).rpartition(".")
    return architecture.aliases.get(module, module) + dot + {"gamma": "weight", "beta": "bias"}.get(part, part)


def stage_prefixes(stages: Sequence[Stage]) -> list[str]:
    """For each sentence-transformers stage, what goes before its tensors' names when they join the backbone's.

    It is also the stage's path in the head, and is empty for a stage with no weights.
    """
    prefixes = []
    for index, stage in enumerate(stages):
        group = {Dense: "dense", Norm: "norms"}.get(type(stage))
        number = sum(type(earlier) is type(stage) for earlier in stages[:index])
        prefixes.append(f"{group}.{number}." if group else "")
    return prefixes


def stored_weights(model: Model) -> dict[str, Stored]:
    """For each of the model's weights, where PyTorch keeps it."""
    if model.vision is not None:
        prefix, tower = ARCHITECTURES[model.vision.config.model_type].prefix, stored_weights(model.vision)
        return stored_weights(with_vision(model, None)) | {
            f"vision.{path}": one if path.startswith("head.") else one.renamed(prefix + name for name in one.names)
            for path, one in tower.items()
        }
    architecture = ARCHITECTURES[model.config.model_type]
    tables: dict[str, Names] = {"backbone": architecture.names, "head": _STAGE_NAMES}
    if architecture.decoder is not None:
        tables["decoder"] = architecture.decoder.names
    if model.head_name is not None and not isinstance(model.head, RecipeHead):
        tables["head"] = architecture.heads[model.head_name].names

    stored, modules = {}, {module_name(path): module for path, module in nnx.iter_modules(model)}
    for path, weight in named_weights(model).items():
        owner, _, inner = path.partition(".")
        numbers, pattern = _LAYER_NUMBER.findall(inner), _LAYER_NUMBER.sub("{}", inner)
        module = modules[path.rpartition(".")[0]]
        layout, experts = getattr(module, "layout", Layout()), getattr(module, "experts", 0)
        parent = modules.get(path.rsplit(".", 2)[0])
        is_gated = isinstance(parent, FeedForward) and parent.spec.gated
        names = _torch_names(tables[owner], pattern, "experts" if experts else "gated" if is_gated else "")
        if is_in_block := inner.startswith("blocks."):
            numbers = list(architecture.layer_numbers(model.config, int(numbers[0])))
        if architecture.qkv_by_head and ".qkv." in path:
            layout = Layout()
        shape, reshaped = tuple(weight.get_value().shape), None
        if layout.kernel and len(shape) == 2:
            reshaped = (shape[0], shape[1] // math.prod(layout.kernel), *layout.kernel)
        elif (rank := architecture.ranks.get(names[0])) is not None:
            reshaped = (*[1] * rank, *shape)[len(shape) :]
        stored[path] = Stored(
            tuple(name.format(*numbers, expert) for expert in range(experts or 1) for name in names),
            shape,
            transposed=architecture.transposed and is_in_block and len(shape) == 2,
            groups=layout.groups,
            kinds=layout.kinds,
            reshaped=reshaped,
        )
    return stored


def _torch_names(table: Names, pattern: str, variant: str) -> list[str]:
    if pattern in table:
        return [str(table[pattern])]
    module, _, part = pattern.rpartition(".")
    entry = table.get(f"{module}, {variant}") or table[module]
    return [f"{name}.{part}" for name in ((entry,) if isinstance(entry, str) else entry)]


def output_module(model: Model) -> str | None:
    """PyTorch's name for the product with the output table, if the model has a language head."""
    head = ARCHITECTURES[model.config.model_type].heads.get(model.head_name or "")
    return str(head.names["decoder"]) if head and "decoder" in head.names else None


def saved_weights(model: Model) -> dict[str, Stored]:
    """The same for `jf.save`, which keeps each weight as it is, under its path."""
    return {path: Stored((path,), tuple(weight.get_value().shape)) for path, weight in named_weights(model).items()}


def is_leftover(name: str, architecture: Architecture) -> bool:
    """Whether a tensor that the model does not use is a known buffer, or part of another head."""
    heads = [str(module) for head in architecture.heads.values() for module in head.names.values()]
    return name in heads or name.rpartition(".")[0] in heads or bool(re.fullmatch(architecture.leftovers, name))
