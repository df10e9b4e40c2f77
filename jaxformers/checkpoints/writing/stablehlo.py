"""A model as StableHLO: a `jax.export` program, which runs with JAX alone, or its text for another compiler."""

import functools
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from jaxtyping import Array
from safetensors.numpy import load_file

from jaxformers.checkpoints.reading.recipes import SETTINGS
from jaxformers.checkpoints.tensors import write_safetensors
from jaxformers.checkpoints.writing.index_guards import guard_indices
from jaxformers.checkpoints.writing.saved import write_json, write_settings
from jaxformers.errors import InputError, check_integer
from jaxformers.models.embedding import recipe_of
from jaxformers.models.inputs import Inputs, media_inputs, takes_decoder_inputs
from jaxformers.models.model import Model, run_padded, with_vision
from jaxformers.models.parts import argument_of
from jaxformers.models.processors import usual_shape
from jaxformers.models.weights import copy_model
from jaxformers.text.tokenizer import Tokenizer, codec_of

_PROGRAM, _WEIGHTS = "program.stablehlo", "weights.safetensors"
# The file is a FlatBuffer, which ends at 2 GiB. The rest is left for the program.
_MOST_BYTES = 2_100_000_000


def input_names(model: Model) -> tuple[str, ...]:
    """The program's arguments, in order: what the model's tokenizer or processor gives, and then a decoder's."""
    names: tuple[str, ...] = (argument_of(model),)
    if names == ("input_ids",):
        names += ("attention_mask", "token_type_ids")[: 2 if model.config.type_vocab_size > 1 else 1]
    return names + ("decoder_input_ids", "decoder_attention_mask") * takes_decoder_inputs(model)


def write_stablehlo(model: Model, stream: BinaryIO) -> None:
    """One file, with the weights as constants."""
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(with_vision(model, None)))) > _MOST_BYTES:
        raise InputError(
            f"The weights take {size / 1e9:.1f} GB, but a StableHLO file holds {_MOST_BYTES / 1e9} GB. "
            "Use a smaller dtype, or the format 'stablehlo-folder'."
        )
    weights, program = _as_function(model)
    with_constants = functools.partial(program, jax.device_get(weights))
    stream.write(_serialize(with_constants, model))


def write_mlir(model: Model, stream: BinaryIO, shape: Any) -> None:
    """Text for one size of input, since IREE takes no symbolic shapes. The weights are constants."""
    inputs = _input_shapes(model, _fixed_sizes(model, shape))
    weights, program = _as_function(model)
    with_constants = jax.jit(functools.partial(program, jax.device_get(weights)), keep_unused=True)
    # Plain lowering would turn large constants into arguments, in newer JAX.
    exported = jax.export.export(with_constants, platforms=("cpu",))(*inputs)
    module = ir.Module.parse(exported.mlir_module(), make_ir_context())
    guard_indices(module)
    module.operation.print(file=stream, binary=True)


def _fixed_sizes(model: Model, shape: Any) -> dict[str, int]:
    names = ["batch", *_length_names(model)]
    if isinstance(shape, Sequence) and len(shape) == 2 and len(names) == 3:
        shape = (*shape, shape[1])
    if not isinstance(shape, Sequence) or len(shape) != len(names):
        wanted = ", ".join(names) + "," * (len(names) == 1)
        raise InputError(f"The format 'mlir' needs shape=({wanted}) for this model, not {shape!r}.")
    sizes = {name: check_integer(f"shape's {name}", size, 1) for name, size in zip(names, shape, strict=True)}
    if any(sizes[name] > model.config.max_length for name in names[1:]):
        raise InputError(f"shape={tuple(shape)} is longer than the model's {model.config.max_length} tokens.")
    return sizes


def write_stablehlo_folder(model: Model, folder: Path, tokenizer: Tokenizer | None) -> None:
    """A program whose first argument is the weights, so that every shape that is compiled shares them."""
    weights, program = _as_function(model)
    write_safetensors(folder / _WEIGHTS, weights)
    if tokenizer is not None:
        _write_tokenizer(model, tokenizer, folder)
    if model.backbone.spec.media is not None:
        write_settings(model, folder)
    if (recipe := recipe_of(model.head)) is not None and recipe.prompts:
        write_json(
            folder / SETTINGS, {"prompts": dict(recipe.prompts), "default_prompt_name": recipe.default_prompt_name}
        )
    shapes = {name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in weights.items()}
    (folder / _PROGRAM).write_bytes(_serialize(program, model, shapes))


def _write_tokenizer(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    """The tokenizers library follows tokenizer.json alone, so that file must cut and pad as a runner does."""
    codec, recipe = codec_of(tokenizer), recipe_of(model.head)
    codec.save(folder)
    limit = (recipe and recipe.max_length) or min(model.config.max_length, tokenizer.max_length or sys.maxsize)
    _update(folder / "tokenizer_config.json", {"model_max_length": limit})
    if not (folder / "tokenizer.json").is_file():
        return
    truncation = None
    if model.head_name in ("embedding", "sequence-classification"):
        side = "Left" if codec.conventions.cuts_left else "Right"
        truncation = {"direction": side, "max_length": limit, "strategy": "LongestFirst", "stride": 0}
    pad = tokenizer.pad_token_id or 0
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None, "pad_type_id": 0}
    padding |= {"pad_id": pad, "pad_token": codec.pipeline.tokens[pad]}
    stages = {"truncation": truncation, "padding": padding, "normalizer": codec.pipeline.normalizer}
    _update(folder / "tokenizer.json", stages)


def _update(file: Path, values: Mapping[str, Any]) -> None:
    write_json(file, {**(json.loads(file.read_bytes()) if file.is_file() else {}), **values})


def run_exported(path: Path, names: Sequence[str], batch: Mapping[str, Any]) -> dict[str, Array]:
    """What either form gives for a padded batch, when it is run as a user would."""
    file, weights = (path / _PROGRAM, [load_file(path / _WEIGHTS)]) if path.is_dir() else (path, [])
    program = jax.export.deserialize(bytearray(file.read_bytes()))
    return program.call(*weights, *(batch[name] for name in names))


def _as_function(model: Model) -> tuple[dict[str, Array], Callable[..., dict[str, Array]]]:
    """The model's arrays by name, and `program(arrays, *inputs)`, which needs nothing but XLA."""
    portable = copy_model(with_vision(model, None))
    portable.implementation, portable.mesh = "xla", None
    leaves, structure = jax.tree.flatten_with_path(portable)
    weights = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}

    def program(given: Mapping[str, Any], *arguments: Array) -> dict[str, Array]:
        rebuilt = jax.tree.unflatten(structure, [jnp.asarray(given[name]) for name in weights])
        if (media := model.backbone.spec.media) is None:
            types = arguments[2] if "token_type_ids" in input_names(model) else None
            inputs = Inputs(arguments[0], arguments[1] != 0, types, None, None)
        else:
            inputs = media_inputs(media, arguments[0])
        if takes_decoder_inputs(model):
            inputs = inputs._replace(decoder=Inputs(arguments[-2], arguments[-1] != 0, None, None, None))
        # The program is the same whatever machine writes it.
        output = run_padded(rebuilt, inputs, compute="float32")
        return {name: value for name, value in vars(output).items() if value is not None}

    return weights, program


def _length_names(model: Model) -> list[str]:
    return ["length"] * (model.backbone.spec.media is None) + ["target"] * takes_decoder_inputs(model)


def _input_shapes(model: Model, sizes: Mapping[str, Any]) -> list[jax.ShapeDtypeStruct]:
    def shape_of(name: str) -> jax.ShapeDtypeStruct:
        if name in ("input_features", "pixel_values"):
            return jax.ShapeDtypeStruct((sizes["batch"], *usual_shape(model)), np.float32)
        length = sizes["target" if name.startswith("decoder_") else "length"]
        return jax.ShapeDtypeStruct((sizes["batch"], length), np.int32)

    return [shape_of(name) for name in input_names(model)]


def _serialize(program: Callable[..., Any], model: Model, *first_arguments: Any) -> bytes:
    lengths = _length_names(model)
    names, limits = ["batch", *lengths], [f"{length} <= {model.config.max_length}" for length in lengths]
    sizes = dict(zip(names, jax.export.symbolic_shape(", ".join(names), constraints=limits), strict=True))
    export = jax.export.export(jax.jit(program), platforms=("cpu", "cuda", "tpu"))
    return bytes(export(*first_arguments, *_input_shapes(model, sizes)).serialize())
