"""A model as a `jax.export` program, which runs with JAX alone."""

from typing import BinaryIO

import jax
import numpy as np
from jaxtyping import Array

from jaxformers.errors import InputError
from jaxformers.models.config import Config
from jaxformers.models.inputs import Inputs
from jaxformers.models.model import Model, run_padded

# The file is a FlatBuffer, which ends at 2 GiB. The rest is left for the program.
_MOST_BYTES = 2_100_000_000


def input_names(config: Config) -> tuple[str, ...]:
    """The program's arguments, in order: the arrays that the model's tokenizer gives."""
    return ("input_ids", "attention_mask", "token_type_ids")[: 3 if config.type_vocab_size > 1 else 2]


def write_stablehlo(model: Model, stream: BinaryIO) -> None:
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(model))) > _MOST_BYTES:
        raise InputError(
            f"The weights take {size / 1e9:.1f} GB, but a StableHLO file holds {_MOST_BYTES / 1e9} GB. "
            "Use a smaller dtype, or the format 'pytorch'."
        )
    portable = jax.device_get(model)
    portable.implementation, portable.mesh = "xla", None

    def program(ids: Array, mask: Array, types: Array | None = None) -> dict[str, Array]:
        inputs = Inputs(ids, mask != 0, types, None, None)
        # The file is the same whatever machine writes it.
        output = run_padded(jax.tree.map(jax.numpy.asarray, portable), inputs, compute="float32")
        return {name: value for name, value in vars(output).items() if value is not None}

    shape = jax.export.symbolic_shape("batch, length", constraints=[f"length <= {model.config.max_length}"])
    arguments = [jax.ShapeDtypeStruct(shape, np.int32) for _ in input_names(model.config)]
    stream.write(jax.export.export(jax.jit(program), platforms=("cpu", "cuda", "tpu"))(*arguments).serialize())
