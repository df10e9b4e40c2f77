import contextlib

import pytest

from benchmarks.gpu.simulation import interpreter, pretend_card
from jaxformers.kernels.gpu import cards


@pytest.fixture(scope="module")
def on_card():
    """Whether a real Hopper card is here. If not, one is pretended for the rest of the module."""
    real = cards.why_no_pallas() is None
    with contextlib.nullcontext() if real else pretend_card():
        yield real


@pytest.fixture
def pallas(on_card):
    """Lets `implementation="pallas"` run: on the card, or else in the interpreter."""
    with contextlib.nullcontext() if on_card else interpreter():
        yield
