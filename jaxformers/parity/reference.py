"""A checkpoint as PyTorch runs it: read by transformers itself, one unpadded row at a time."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxformers.checkpoints.agreement import OUTPUTS, Row
from jaxformers.checkpoints.reading.formats import weights_file
from jaxformers.checkpoints.reading.keys import KEYS
from jaxformers.checkpoints.reading.loading import model_stage, open_checkpoint
from jaxformers.checkpoints.writing.to_pytorch import torch_class
from jaxformers.errors import CheckpointError, InputError, import_extra
from jaxformers.hub.sources import ModelFiles, is_saved
from jaxformers.models.architecture import Architecture
from jaxformers.models.embedding import Colbert, RecipeHead, kind_of
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES


def by_layer(hidden_states: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    names = ["embeddings", *(f"layer {index}" for index in range(len(hidden_states) - 1))]
    return {prefix + name: state for name, state in zip(names, hidden_states, strict=False)}


def check_reference(files: ModelFiles) -> None:
    if is_saved(files) or not _has_torch_weights(files):
        raise InputError(
            f"PyTorch cannot read {files.name}. Give the checkpoint that it was made from as reference= "
            "(or --reference)."
        )
    for module in ("torch", "transformers"):
        import_extra(module, "A parity check")


def _has_torch_weights(files: ModelFiles) -> bool:
    if files.weights:
        return False
    prefix = model_stage(files).prefix
    named = files.json(f"{prefix}config.json", optional=True).get("transformers_weights")
    return weights_file(files, prefix, named).removesuffix(".index.json").endswith((".safetensors", ".bin"))


class Reference:
    """PyTorch's float32 counterpart of `model`, with the weights and config of `files`."""

    def __init__(self, files: ModelFiles, model: Model) -> None:
        checkpoint = open_checkpoint(files)  # Which also downloads what transformers will read.
        is_tower = checkpoint.vision is not None and model.config.model_type == checkpoint.vision.config.model_type
        checkpoint = (is_tower and checkpoint.vision) or checkpoint
        ours, theirs = ((c.model_type, c.num_hidden_layers, c.vocab_size) for c in (model.config, checkpoint.config))
        if ours != theirs:
            raise InputError(
                f"The model's type, layers and vocabulary are {ours}, but those of {files.name} are {theirs}. "
                "Give the checkpoint that it was made from."
            )
        architecture = ARCHITECTURES[model.config.model_type]
        has_pooler = model.backbone.pooler is not None and any(n.startswith("pooler.") for n in checkpoint.tensors)
        # The part of a larger model has some of its settings from the whole.
        config = checkpoint.config.to_dict() if is_tower or _is_part(files, architecture) else None
        self._model = _load(files, torch_class(model) or architecture.torch_class, config)
        if not torch_class(model):
            self._model = self._model.get_encoder()
        self._pooling = None
        if has_pooler and getattr(self._model.base_model, "pooler", None) is None:
            self._pooling = _load(files, architecture.torch_class, config)
        elif has_pooler or model.backbone.spec.pooled_token is not None or model.backbone.spec.pools_first:
            self._pooling = self._model.base_model
        self._recipe = None
        self._embeds = model.head_name == "embedding"
        if isinstance(model.head, RecipeHead):
            output = "embedding" if self._embeds else "score"
            if checkpoint.read_recipe is None or checkpoint.recipe_head != model.head_name:
                raise InputError(
                    f"{files.name} has no sentence-transformers recipe to compare the {output} with. "
                    "Give a reference that has one, or check the backbone: jf.load(..., head=None)."
                )
            import_extra("sentence_transformers", f"Comparing the {output}")
            checkpoint.read_recipe()
            self._by_token = isinstance(kind_of(model.head), Colbert)
            embedder = "MultiVectorEncoder" if self._by_token else "SentenceTransformer"
            self._recipe = _load_recipe(files, embedder if self._embeds else "CrossEncoder")

    def __call__(self, row: Row) -> Row:
        import torch

        inputs = {
            name: torch.tensor(x[None], dtype=torch.long if name.endswith("_ids") else None) for name, x in row.items()
        }
        if "input_ids" in inputs:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        with torch.no_grad():
            output = self._model(**inputs, output_hidden_states=True, return_dict=True)
            found = by_layer(output.get("encoder_hidden_states", ()), "encoder ")
            found |= by_layer(output.get("decoder_hidden_states") or output.hidden_states)
            found |= {name: output.get(name) for name in OUTPUTS}
            found["pooler_output"] = None if self._pooling is None else self._pooling(**inputs).pooler_output
            found["embedding"] = output.get("text_embeds", output.get("image_embeds"))
            if self._recipe is not None and self._embeds:
                vectors = self._recipe(inputs)["token_embeddings" if self._by_token else "sentence_embedding"]
                found["embedding"] = vectors[..., : self._recipe.truncate_dim]
            elif self._recipe is not None:
                found["logits"] = self._recipe(inputs)["scores"]
        return {name: value[0].numpy() for name, value in found.items() if value is not None}


def _is_part(files: ModelFiles, architecture: Architecture) -> bool:
    return files.json(f"{model_stage(files).prefix}config.json").get("model_type") in architecture.part_of


def _load(files: ModelFiles, name: str, config: dict[str, Any] | None) -> Any:
    import torch
    import transformers

    torch.ones(1).cos()  # If two threads make MKL's first cosine at once, it is sometimes off by 1e-4.
    stage, kind = model_stage(files), getattr(transformers, name)
    folder, not_config = files.folder / stage.prefix, KEYS["config_kwargs"].harmless + KEYS["config_kwargs"].refused
    changes = {key: value for key, value in stage.settings.get("config_kwargs", {}).items() if key not in not_config}
    with _quietly(files):
        model, loading = kind.from_pretrained(
            folder,
            config=kind.config_class(**config) if config else kind.config_class.from_pretrained(folder, **changes),
            dtype=torch.float32,
            attn_implementation="eager",
            weights_only=True,
            key_mapping={r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.", r"^language_model\.": ""}
            if config
            else None,
            output_loading_info=True,
        )
    if missing := sorted(name for name in loading["missing_keys"] if "pooler." not in name):
        raise CheckpointError(
            f"{files.name} lacks {', '.join(missing)}, which PyTorch would make up. "
            "Give a reference with the same head as the model."
        )
    return model.eval()


def _load_recipe(files: ModelFiles, library_class: str) -> Any:
    import sentence_transformers

    with _quietly(files):
        kind = getattr(sentence_transformers, library_class)
        return kind(str(files.folder), device="cpu", local_files_only=True).float().eval()


@contextlib.contextmanager
def _quietly(files: ModelFiles) -> Iterator[None]:
    """transformers reports unused heads at length, which would bury the result."""
    from transformers import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:
            raise CheckpointError(f"PyTorch could not load {files.name}: {error}") from error
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()
