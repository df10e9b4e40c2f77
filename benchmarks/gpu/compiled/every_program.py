"""Compile for an H100 every size of every program that a warm-up prepares, to find those that the compiler refuses."""

import sys
from typing import Any
from unittest import mock

import jaxformers as jf
from benchmarks.gpu.compiled import target
from benchmarks.gpu.compiled.programs import model_of
from benchmarks.gpu.simulation import pretend_card
from jaxformers.decoding.engine import Engine
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel


def main(name: str, dtype: str, kernels: str) -> None:
    compiled = []

    def prepare(program: Program, *arguments: Any, **static: Any) -> Any:
        compiled.append(target.compile_for_h100(program.jitted, *arguments, **static))
        return lambda: None

    target.use_toolchain()
    with pretend_card(target.H100), mock.patch.object(Program, "prepare", prepare):
        model = model_of(name, dtype, kernels, layers=1)
        if model.head is None:
            jf.Encoder(model).warm_up()
        for preparation in Engine(model, FlatModel.of(model), 10**8).preparations(512) if model.head else ():
            preparation()
    spilled = [use for one in compiled for use in one.pallas if use.spilled]
    print(f"{len(compiled)} programs compile. Spills: {spilled or 'none'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
