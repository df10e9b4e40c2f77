"""BERT, GPT-2 and CTRL as fast, pure JAX functions that match PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `--help` and the tokenizers never import JAX.
_HOMES = {
    "Answer": "runners.answerer",
    "Answerer": "runners.answerer",
    "Attribution": "runners.generator",
    "Candidate": "runners.mask_filler",
    "Classification": "runners.classifier",
    "Classifier": "runners.classifier",
    "Embedder": "runners.embedder",
    "Encoder": "runners.encoder",
    "Entity": "runners.tagger",
    "Generation": "runners.generator",
    "Generator": "runners.generator",
    "MaskFiller": "runners.mask_filler",
    "Model": "models.model",
    "Output": "models.model",
    "ParityReport": "parity.report",
    "Ranked": "runners.reranker",
    "Reranker": "runners.reranker",
    "Tagger": "runners.tagger",
    "Tokenizer": "text.tokenizer",
    "Window": "text.windows",
    "check_parity": "parity.compare",
    "export": "checkpoints.export",
    "from_torch": "checkpoints.from_torch",
    "load": "checkpoints.loading",
    "load_tokenizer": "text.loading",
    "quantize": "quantization.quantize",
    "save": "checkpoints.saved",
}

_SUBMODULES = ("inspection", "kernels", "training")

__all__ = [*_HOMES, *_SUBMODULES]

if TYPE_CHECKING:
    from jaxformers import inspection as inspection
    from jaxformers import kernels as kernels
    from jaxformers import training as training
    from jaxformers.checkpoints.export import export as export
    from jaxformers.checkpoints.from_torch import from_torch as from_torch
    from jaxformers.checkpoints.loading import load as load
    from jaxformers.checkpoints.saved import save as save
    from jaxformers.models.model import Model as Model
    from jaxformers.models.model import Output as Output
    from jaxformers.parity.compare import check_parity as check_parity
    from jaxformers.parity.report import ParityReport as ParityReport
    from jaxformers.quantization.quantize import quantize as quantize
    from jaxformers.runners.answerer import Answer as Answer
    from jaxformers.runners.answerer import Answerer as Answerer
    from jaxformers.runners.classifier import Classification as Classification
    from jaxformers.runners.classifier import Classifier as Classifier
    from jaxformers.runners.embedder import Embedder as Embedder
    from jaxformers.runners.encoder import Encoder as Encoder
    from jaxformers.runners.generator import Attribution as Attribution
    from jaxformers.runners.generator import Generation as Generation
    from jaxformers.runners.generator import Generator as Generator
    from jaxformers.runners.mask_filler import Candidate as Candidate
    from jaxformers.runners.mask_filler import MaskFiller as MaskFiller
    from jaxformers.runners.reranker import Ranked as Ranked
    from jaxformers.runners.reranker import Reranker as Reranker
    from jaxformers.runners.tagger import Entity as Entity
    from jaxformers.runners.tagger import Tagger as Tagger
    from jaxformers.text.loading import load_tokenizer as load_tokenizer
    from jaxformers.text.tokenizer import Tokenizer as Tokenizer
    from jaxformers.text.windows import Window as Window


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxformers.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxformers' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxformers.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
