"""Things from outside the repository that some tests need. A test skips where one is missing."""

import importlib.util
import os
from pathlib import Path

import pytest

from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import open_source

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

without_pytorch = False  # Set by `--without-pytorch`.


def data_path(name):
    folder = os.environ.get("JAXFORMERS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
    path = Path(folder) / name
    if not Path(folder).exists():
        pytest.skip("there is no folder of test data: point JAXFORMERS_TEST_DATA at one")
    if not path.exists():
        pytest.skip(f"{name} is absent: point JAXFORMERS_TEST_DATA at the folder that holds it")
    return path


def on_hub(name):
    """`name`, if that checkpoint is cached or can be downloaded."""
    try:
        open_source(name)
    except CheckpointError as error:
        pytest.skip(f"{name} is unavailable: {error}")
    return name


def has_pytorch():
    return not without_pytorch and importlib.util.find_spec("torch") is not None


def reference(module):
    """PyTorch, transformers or sentence-transformers, which give the expected values."""
    if without_pytorch:
        pytest.skip(f"{module} is not installed")
    return pytest.importorskip(module, reason=f"{module} is not installed")


# For tests of code that itself calls PyTorch, where no stored answer can stand in.
needs_pytorch = pytest.mark.usefixtures("pytorch")
