"""BERT, GPT-2 and CTRL as fast, pure JAX functions that match PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `--help` and the tokenizers never import JAX.
_HOMES = {
    "Embedder": "runners.embedder",
    "Encoder": "runners.encoder",
    "Generation": "runners.generator",
    "Generator": "runners.generator",
    "Model": "models.model",
    "Tokenizer": "text.tokenizer",
    "load": "checkpoints.loading",
    "load_tokenizer": "text.loading",
    "quantize": "quantization.quantize",
    "save": "checkpoints.saved",
}

__all__ = [*_HOMES, "kernels"]

if TYPE_CHECKING:
    from jaxformers import kernels as kernels
    from jaxformers.checkpoints.loading import load as load
    from jaxformers.checkpoints.saved import save as save
    from jaxformers.models.model import Model as Model
    from jaxformers.quantization.quantize import quantize as quantize
    from jaxformers.runners.embedder import Embedder as Embedder
    from jaxformers.runners.encoder import Encoder as Encoder
    from jaxformers.runners.generator import Generation as Generation
    from jaxformers.runners.generator import Generator as Generator
    from jaxformers.text.loading import load_tokenizer as load_tokenizer
    from jaxformers.text.tokenizer import Tokenizer as Tokenizer


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("jaxformers.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxformers' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxformers.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
