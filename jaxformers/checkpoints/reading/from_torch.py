"""`jf.from_torch`."""

import json
import sys
from typing import Any

from jaxformers.checkpoints.reading.assembly import Checkpoint, assemble, read_config
from jaxformers.checkpoints.reading.generation import with_generation, with_special_ids
from jaxformers.checkpoints.reading.loading import dtype_name
from jaxformers.checkpoints.reading.torch_files import torch_tensors
from jaxformers.errors import InputError
from jaxformers.models.model import Model
from jaxformers.models.weights import QUANTIZED


def from_torch(torch_model: Any, *, dtype: str | None = None) -> Model:
    """A copy of a live transformers model, with its head. Training the original later does not change it.

    Args:
        dtype: "float32", the default whatever the original's type, "bfloat16" or "float16".

    >>> import transformers
    >>> jf.from_torch(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")).head_name
    'causal-lm'
    """
    name, transformers = type(torch_model).__name__, sys.modules.get("transformers")
    if transformers is None or not isinstance(torch_model, transformers.PreTrainedModel):
        raise InputError(
            f"from_torch takes a transformers model, not a {name}. For a name, a folder, or a "
            "sentence-transformers model that you have saved, use jf.load."
        )
    if (dtype := dtype_name(dtype)) in QUANTIZED:
        raise InputError(f"{dtype} needs calibrating. Call jf.quantize(jf.from_torch(model), tokenizer=...).")
    # The config's own list names the class that was saved, which need not be this one.
    classes = [kind.__name__ for kind in type(torch_model).__mro__ if kind.__module__.startswith("transformers.")]
    given = torch_model.config.to_dict() | {"architectures": classes[:1]}
    live = getattr(torch_model, "generation_config", None)
    generation = json.loads(live.to_json_string()) if live else None  # What save_pretrained would write.
    config = with_generation(read_config(with_special_ids(given, generation), None, name), generation)
    tensors = torch_tensors(torch_model.state_dict(), name, copy=True)
    return assemble(Checkpoint.from_pytorch(name, config, tensors, given), "auto", dtype or "float32", None, None)
