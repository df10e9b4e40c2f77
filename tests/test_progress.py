"""Long waits show on a terminal, and nowhere else."""

import io
import sys
import time

import numpy as np
import pytest

import jaxformers as jf
from jaxformers import progress
from jaxformers.programs.program import Program


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize("place", ["terminal", "notebook", "file"])
def test_calibrating_and_compiling(checkpoint, monkeypatch, place):
    model = jf.load(checkpoint("bert", None).folder)
    monkeypatch.setattr(sys, "stderr", Stream(place == "terminal"))
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    if place != "notebook":
        del sys.modules["ipykernel"]
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 1e-3)
    monkeypatch.setattr("tqdm.std.time", lambda: time.time() * 1e6)  # So that no update comes too soon to be shown.

    Program(lambda x: time.sleep(0.05) or x)(np.float32(1))
    assert ("Compiling: " in sys.stderr.getvalue()) == (place != "file")
    jf.Encoder(jf.quantize(model, [[1, 2, 3]])).warm_up()
    assert ("Calibrating: " in sys.stderr.getvalue()) == (place != "file") == bool(sys.stderr.getvalue())
