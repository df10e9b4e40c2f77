"""From a config and a list of tensors to a model: choosing the head, building, then filling."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.checkpoints.names import Stored, is_leftover, saved_weights, stored_weights
from jaxformers.checkpoints.origin import Origin, set_origin
from jaxformers.checkpoints.reading.filling import by_plain_name, fill
from jaxformers.checkpoints.reading.new_weights import with_more_words, without_later_blocks
from jaxformers.checkpoints.reading.peft.files import PeftAdapter
from jaxformers.checkpoints.reading.shared_tables import as_head_needs, resolve_tied
from jaxformers.checkpoints.tensors import Tensor
from jaxformers.errors import CheckpointError, InputError, check_choice, suggest
from jaxformers.kernels.backends import Implementation
from jaxformers.layers.stack import Stack
from jaxformers.models.architecture import Architecture
from jaxformers.models.config import OTHER_KEYS, SHARED_KEYS, Config
from jaxformers.models.embedding import EmbeddingHead, Recipe, RecipeHead, ScoreHead
from jaxformers.models.heads import ProjectionHead
from jaxformers.models.model import Model, with_vision
from jaxformers.models.placement import check_mesh
from jaxformers.models.registry import ARCHITECTURES, TOWERS, WHOLES
from jaxformers.models.weights import check_key

# transformers accepts these names for any architecture, beside its own.
_ALIASES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_ADDING = "A family is one short file: see docs/development.md#adding-a-family."
_WRITTEN_BY_A_LIBRARY = {"architectures", "transformers_version", "text_config"}

RecipeReader = Callable[[], tuple[Recipe | None, list[Tensor]]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Weights that have been listed but not read, wherever they come from."""

    name: str
    config: Config
    tensors: dict[str, Tensor]
    head: str | None
    """The head that `tensors` are for. A recipe may stand beside it."""
    read_recipe: RecipeReader | None = None
    recipe_head: str | None = None
    """The head that the recipe is for."""
    saved_dtype: str | None = None
    """Set for a folder from `jf.save`, whose tensors have our names rather than PyTorch's."""
    read_from: Mapping[Path, object] = dataclasses.field(default_factory=dict)
    """The files of the config and the tensors, each with its fingerprint when it was opened."""
    origin: Origin = dataclasses.field(default_factory=Origin)
    adapter: PeftAdapter | None = None
    """What goes on the model that `assemble` gives."""
    vision: "Checkpoint | None" = None
    """An image tower, which goes with the model's own head."""

    @classmethod
    def from_pytorch(
        cls, name: str, config: Config, tensors: list[Tensor], given: Mapping[str, Any] | None = None
    ) -> "Checkpoint":
        """`given` is what `config` was read from, which may describe an image tower too."""
        architecture, tower = ARCHITECTURES[config.model_type], read_tower_config(given or {}, name)
        named = by_plain_name(tensors, architecture, name)
        vision = None if tower is None else cls.from_pytorch(name, tower, tensors)
        if tower is not None and not any(
            one.name.startswith(ARCHITECTURES[tower.model_type].prefix) for one in tensors
        ):
            vision = None
        return cls(name, config, named, _stored_head(config, architecture, named), vision=vision)


def written_or_typed(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A whole config as `read_config`'s `given` and `overrides`.

    One that a library wrote holds keys that mean nothing here. In one typed by hand, they are mistakes.
    """
    return (config, {}) if _WRITTEN_BY_A_LIBRARY & config.keys() else ({}, config)


def read_tower_config(given: Mapping[str, Any], source: str) -> Config | None:
    if (whole := TOWERS.get(str(given.get("model_type")))) is None:
        return None
    with _refusing(source):
        own = whole.take(given)
    return read_config(own, None, source)


def read_config(
    given: Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    source: str,
    config_kwargs: Mapping[str, Any] | None = None,
) -> Config:
    """`given`, under a sentence-transformers stage's `config_kwargs`, under the caller's `overrides`."""
    if not isinstance(overrides := overrides or {}, Mapping):
        raise InputError(f"config must be a dict of keys to override, not {type(overrides).__name__}.")
    config_kwargs = config_kwargs or {}
    model_type = {**given, **config_kwargs, **overrides}.get("model_type")
    if not isinstance(model_type, str) or model_type not in (*ARCHITECTURES, *WHOLES):
        raise CheckpointError(
            f"{source} has model_type {model_type!r}, which is not supported. "
            f"Supported: {', '.join([*ARCHITECTURES, *WHOLES])}. "
            + ('If it is one of them, say so: config={"model_type": "bert"}.' if model_type is None else _ADDING)
        )
    if model_type in WHOLES:
        with _refusing(source):
            given = ARCHITECTURES[WHOLES[model_type]].part_of[model_type](given)
        overrides = {**overrides, "model_type": (model_type := given["model_type"])}
    architecture = ARCHITECTURES[model_type]
    own = {field: key for field, (key, _) in {**SHARED_KEYS, **architecture.keys}.items()}
    known = {*given, *own.values(), *architecture.fixed, *architecture.other_keys, *OTHER_KEYS, *_ALIASES}
    if unknown := overrides.keys() - known:
        key = unknown.pop()
        mend = f" Use {own[key]!r}." if key in own else suggest(key, known)
        raise InputError(f"config key {key!r} means nothing to a {model_type} model.{mend}")

    merged: dict[str, Any] = {}
    # transformers ignores an argument that is no key of the config.
    for layer in (given, {key: value for key, value in config_kwargs.items() if key in known}, overrides):
        if "id2label" in layer:
            merged.pop("num_labels", None)
        merged |= {key: value for key, value in layer.items() if key not in _ALIASES}
        merged |= {own[key]: layer[key] for key in _ALIASES if key in layer and key in own}
    with _refusing(source):
        return architecture.read_config(merged)


@contextlib.contextmanager
def _refusing(source: str) -> Iterator[None]:
    try:
        yield
    except (InputError, TypeError) as error:
        raise CheckpointError(f"The config of {source} cannot be used: {error}") from None


def empty_model(
    config: Config,
    head: str | None,
    recipe: Recipe | None,
    has_pooler: bool,
    implementation: Implementation | None,
) -> Model:
    """The modules, with shapes where their weights will be."""
    architecture = ARCHITECTURES[config.model_type]
    module: Any = None
    needs_pooler = False
    if head == "embedding" and (recipe is not None or head not in architecture.heads):
        module = EmbeddingHead(recipe or Recipe(max_length=config.max_length), config.hidden_size)
    elif recipe is not None and recipe.poolings:
        module = ScoreHead(recipe, config.hidden_size)
    elif head is not None:
        module = architecture.heads[head].build(config)
        if recipe is not None:
            module.recipe = recipe  # A cross-encoder's prompts and limit.
        needs_pooler = architecture.heads[head].needs_pooler
    spec = architecture.describe(config)
    backbone = Stack(dataclasses.replace(spec, pooler=needs_pooler or (spec.pooler and has_pooler)))
    decoder = None
    if architecture.decoder is not None and runs_decoder(architecture, head, module):
        decoder = Stack(architecture.decoder.describe(config))
    model = Model(config, backbone, head, module, implementation, decoder=decoder)
    set_origin(model, Origin())  # So that a new model has the structure of a loaded one.
    return model


def runs_decoder(architecture: Architecture, head: str | None, module: Any) -> bool:
    """Like sentence-transformers, a recipe pools the encoder's states unless the decoder can do without ids."""
    return head != "encoder" and not (isinstance(module, RecipeHead) and architecture.needs_decoder_ids)


def assemble(
    checkpoint: Checkpoint,
    head: str | None,
    dtype: str,
    key: Array | None = None,
    implementation: Implementation | None = None,
    mesh: Mesh | None = None,
    overridden: Collection[str] = (),
) -> Model:
    """`overridden` names the keys of the config that the caller has set."""
    architecture = ARCHITECTURES[checkpoint.config.model_type]
    check_choice("head", head, dict.fromkeys(("auto", None, "embedding", *architecture.heads)))
    own_head = checkpoint.recipe_head or checkpoint.head
    head = own_head if head == "auto" else head
    if architecture.decoder is not None and not _has_decoder(checkpoint.tensors):
        head = head or "encoder"
        if head not in ("encoder", "embedding", own_head):
            raise CheckpointError(f"{checkpoint.name} holds an encoder alone, and the {head!r} head needs a decoder.")
    if not checkpoint.saved_dtype:
        config, tensors = as_head_needs(checkpoint.config, checkpoint.tensors, head)
        checkpoint = dataclasses.replace(checkpoint, config=config, tensors=tensors)
    config, tensors = checkpoint.config, dict(checkpoint.tensors)

    recipe, stages = _recipe_for(checkpoint, head, may_replace=key is not None)
    tensors |= {tensor.name: tensor for tensor in stages}
    has_pooler = any(name.startswith(("pooler.", "backbone.pooler.")) for name in tensors)
    model = empty_model(config, head, recipe, has_pooler, implementation)
    if mesh is not None:
        check_mesh(mesh, config)
        model.mesh = mesh
    plan = saved_weights(model) if checkpoint.saved_dtype else stored_weights(model)

    fresh = {}
    from_recipe = recipe is not None and isinstance(model.head, RecipeHead)
    if not from_recipe and _lacks_head(checkpoint, head, plan, may_replace=key is not None):
        if key is None:
            has = f"the {own_head!r} head" if own_head not in (None, head) else "no head"
            raise CheckpointError(
                f"{checkpoint.name} has {has}, not the {head!r} head. "
                "To add a new, untrained one, pass key=jax.random.key(0)."
            )
        check_key(key)
        # For another number of labels, the trained layers below the classifier are kept.
        new: tuple[str, ...] = ("head.classifier." if head == checkpoint.head else "head.",)
        new += () if has_pooler else ("backbone.pooler.",)
        fresh = {path: jax.random.fold_in(key, i) for i, path in enumerate(plan) if path.startswith(new)}
        for path in _pretrained(checkpoint, head, plan):
            if plan[path].names[0] in tensors:
                fresh.pop(path, None)

    wanted = {name for path, stored in plan.items() if path not in fresh for name in stored.names}
    if checkpoint.saved_dtype:
        unused = {name for name in tensors if name.startswith("head.") and (fresh or head != own_head)}
    else:
        tensors = resolve_tied(model, tensors, plan, checkpoint.name)
        unused = {name for name in tensors if is_leftover(name, architecture)}
    if architecture.decoder is not None and model.decoder is None:
        unused |= {name for name in tensors if name.startswith("decoder.")}
    if key is not None and "vocab_size" in overridden:
        check_key(key)
        tensors = with_more_words(model, tensors, plan, key)
    layer_keys = {"num_hidden_layers", architecture.keys["num_hidden_layers"][0]}
    if architecture.decoder is not None:
        layer_keys.add(architecture.decoder.layers_key)
    if key is not None and layer_keys & set(overridden):
        tensors = without_later_blocks(model, tensors, saved=checkpoint.saved_dtype is not None)
    used = {name: tensor for name, tensor in tensors.items() if name in wanted or name not in unused}
    fill(model, plan, used, fresh, dtype, checkpoint.name)
    set_origin(model, checkpoint.origin)
    if checkpoint.vision is not None and isinstance(model.head, ProjectionHead):
        return with_vision(model, assemble(checkpoint.vision, "auto", dtype, None, implementation, mesh))
    return model


def _recipe_for(checkpoint: Checkpoint, head: str | None, may_replace: bool) -> tuple[Recipe | None, list[Tensor]]:
    if checkpoint.read_recipe is None or head != checkpoint.recipe_head:
        return None, []
    recipe, tensors = checkpoint.read_recipe()
    if head == "embedding" or recipe is None or not recipe.poolings:
        return recipe, tensors
    scores, labels = ScoreHead(recipe, checkpoint.config.hidden_size).width, len(checkpoint.config.labels)
    if scores == labels:
        return recipe, tensors
    if not may_replace:
        raise CheckpointError(
            f"The last stage of {checkpoint.name} gives {scores} scores, but the config has {labels} labels. "
            "To add a new, untrained classifier, pass key=jax.random.key(0)."
        )
    return None, []


def _pretrained(checkpoint: Checkpoint, head: str | None, plan: Mapping[str, Stored]) -> list[str]:
    """The weights that `head` has in common with its family's other heads."""
    spec = ARCHITECTURES[checkpoint.config.model_type].heads.get(head or "")
    modules = tuple(f"head.{module}." for module in (spec.pretrained if spec else ()))
    return [path for path in plan if path.startswith(modules)]


def _lacks_head(checkpoint: Checkpoint, head: str | None, plan: Mapping[str, Stored], may_replace: bool) -> bool:
    if head is None or head not in ARCHITECTURES[checkpoint.config.model_type].heads:
        return head is not None
    shared = _pretrained(checkpoint, head, plan)
    paths = [path for path in plan if path.startswith("head.") and path not in shared]
    own = [(plan[path], checkpoint.tensors.get(plan[path].names[0])) for path in paths]
    if head == checkpoint.head:
        # With a key, a classifier for another number of labels is replaced. Without one, it is misshapen.
        resized = any(tensor and tensor.shape not in stored.part_shapes.values() for stored, tensor in own)
        return may_replace and resized and head.endswith("classification")
    # Different classifiers share their tensors' names, so only a language head is recognised by them.
    found = head.endswith("-lm") and not checkpoint.saved_dtype and any(tensor for _, tensor in own)
    return bool(own) and not found


def _has_decoder(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("decoder.") for name in tensors)


def _stored_head(config: Config, architecture: Architecture, tensors: Mapping[str, Tensor]) -> str | None:
    """The head that the config's class has, or else a language head whose tensors are there."""
    classes = config.to_dict().get("architectures")
    classes = classes if isinstance(classes, list) else []
    if architecture.decoder is not None and not _has_decoder(tensors):
        return "encoder"
    for name, head in architecture.heads.items():
        if head.torch_class in classes:
            return name
    if architecture.torch_class in classes:
        return None
    language_heads = [name for name in architecture.heads if name.endswith("-lm")]
    if not language_heads:
        return None
    name, head = language_heads[0], architecture.heads[language_heads[0]]
    modules = tuple(map(str, head.names.values()))
    no_weights_of_its_own = (len(modules) == 1 or head.bias_is_buffer) and config.tie_word_embeddings
    return name if no_weights_of_its_own or any(tensor.startswith(modules) for tensor in tensors) else None
