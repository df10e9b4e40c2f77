"""Transformer models as fast, pure JAX functions that match PyTorch."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `--help` and the tokenizers never import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
