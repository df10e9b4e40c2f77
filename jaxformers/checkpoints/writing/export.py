"""`jf.export`."""

from collections.abc import Sequence
from pathlib import Path

from jaxformers.checkpoints.writing.saved import check_writable
from jaxformers.checkpoints.writing.stablehlo import write_mlir, write_stablehlo, write_stablehlo_folder
from jaxformers.checkpoints.writing.to_pytorch import write_pytorch
from jaxformers.checkpoints.writing.turbo import write_npz
from jaxformers.errors import InputError, check_choice
from jaxformers.hub.sources import Source
from jaxformers.models.embedding import recipe_of
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import QUANTIZED
from jaxformers.records.atomic import atomic_file, atomic_folder, check_file_target
from jaxformers.text.tokenizer import Tokenizer

FOLDER_WRITERS = {"pytorch": write_pytorch, "stablehlo-folder": write_stablehlo_folder}
FILE_WRITERS = {"stablehlo": write_stablehlo, "turbo-npz": write_npz}


def export(
    model: Model,
    path: Source,
    format: str = "pytorch",
    *,
    tokenizer: Tokenizer | None = None,
    shape: Sequence[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Write `model` for use without jaxformers. The result appears whole or not at all.

    Args:
        format: "pytorch", a folder for transformers and sentence-transformers; "stablehlo", one file for
            `jax.export.deserialize`; "stablehlo-folder", the same program with its weights in a file beside it;
            "mlir", that program as text for one `shape`, which IREE compiles; or "turbo-npz", one file
            of a BERT backbone for TurboTransformers.
        tokenizer: Copied into a folder. sentence-transformers needs one, and a single file has no place for it.
        shape: For "mlir", the inputs' (batch, length). An encoder-decoder may add its target's length.
            For images it is (batch,), and for speech (batch, target's length).
    """
    check_writable(model, tokenizer)
    check_choice("format", format, (*FOLDER_WRITERS, *FILE_WRITERS, "mlir"))
    if shape is not None and format != "mlir":
        raise InputError(f"shape is for the format 'mlir'. The format {format!r} takes any shape.")
    check_exportable(format, model.config.model_type, model.dtype)
    check_head(format, model)
    if format in FOLDER_WRITERS:
        with atomic_folder(path, overwrite=overwrite) as draft:
            FOLDER_WRITERS[format](model, draft, tokenizer)
        return
    if tokenizer is not None:
        raise InputError(
            f"The format {format!r} is one file, with no place for a tokenizer. Leave it out, or export a folder."
        )
    with atomic_file(prepare_file(path, overwrite)) as stream:
        if format == "mlir":
            write_mlir(model, stream, shape)
        else:
            FILE_WRITERS[format](model, stream)


def check_exportable(format: str, model_type: str | None, dtype: str | None) -> None:
    """Either of `model_type` and `dtype` may be None, while it is not yet known."""
    if dtype in QUANTIZED and format in ("pytorch", "turbo-npz"):
        raise InputError(
            f"The format {format!r} cannot hold an {dtype} model. Export the float model that it was made from, "
            f"or keep {dtype} with jf.save or the format 'stablehlo'."
        )
    if format == "turbo-npz" and model_type and not ARCHITECTURES[model_type].fits_turbo_npz:
        raise InputError(f"The format 'turbo-npz' holds only BERT, not {model_type}. Use 'pytorch' or 'stablehlo'.")


def check_head(format: str, model: Model) -> None:
    if format == "turbo-npz" and model.head_name is not None:
        raise InputError(
            f"The format 'turbo-npz' holds the backbone only, so the {model.head_name} head would be lost. "
            "For the backbone alone, load it with head=None, or give --head none."
        )
    recipe = recipe_of(model.head) if format.startswith(("stablehlo", "mlir")) else None
    if recipe and recipe.kind is not None:
        raise InputError(
            f"A StableHLO program cannot hold this {type(recipe.kind).__name__} recipe, which partly runs on the host. "
            "Use the format 'pytorch', or jf.save."
        )
    if recipe and not recipe.include_prompt and any(dict(recipe.prompts).values()):
        raise InputError(
            "This recipe has include_prompt=false, but a StableHLO program cannot tell where a prompt ends. "
            "Use the format 'pytorch', or export the backbone and pool its states yourself."
        )


def prepare_file(path: Source, overwrite: bool) -> Path:
    target = check_file_target(path, overwrite=overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target
