"""Compile the real programs for an H100, and report their kernels and memory traffic. Nothing is run or timed."""

import argparse
import collections
import itertools
from importlib import metadata

from benchmarks.gpu.compiled import target
from benchmarks.gpu.compiled.programs import CONTEXT, SHAPES, Work, compile_program
from benchmarks.gpu.simulation import pretend_card
from benchmarks.gpu.timing import table

_DECODERS = [name for name, shape in SHAPES.items() if shape.head]
WORK = [
    *(Work(model, "encoding", 8, dtype) for model in ("bert-base", "t5-base") for dtype in ("bfloat16", "int8")),
    *(Work(model, "decoding", rows, "bfloat16") for model in _DECODERS for rows in (1, 32)),
    *(Work(model, "decoding", rows, dtype) for dtype in ("int8", "int4") for model in _DECODERS for rows in (1, 32)),
    Work("llama3-8b", "looping", 8, "int8"),
    Work("llama3-8b", "prefilling", 8, "bfloat16"),
]
_HEADER = ["Program", "Type", "Kernels", "Kernels a layer", "Loops", "MB moved", "Over the least", "MB written again"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.compiled", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES), help="default: all")
    parser.add_argument(
        "--dtypes", nargs="+", choices=["bfloat16", "int8", "int4"], default=["bfloat16", "int8", "int4"]
    )
    parser.add_argument("--kernels", nargs="+", choices=["pallas", "xla"], default=["pallas", "xla"])
    parser.add_argument(
        "--layers", type=int, choices=range(4, 100), metavar="N", help="fewer than the model's, for speed"
    )
    arguments = parser.parse_args()
    target.use_toolchain()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "nvidia-cuda-nvcc"))
    print(f"Compiled for an {target.H100.kind} with {versions}, and not run. Sequences hold {CONTEXT} tokens.\n")
    print(table([*_HEADER, "Temporary MB"], []), flush=True)

    uses = collections.defaultdict(list)
    chosen = [work for work in WORK if work.model in arguments.models and work.dtype in arguments.dtypes]
    with pretend_card(target.H100):
        for work, kernels in itertools.product(chosen, arguments.kernels):
            layers = arguments.layers or SHAPES[work.model].layers
            shallow, (compiled, found, least) = (compile_program(work, kernels, count) for count in (3, layers))
            for use in shallow.compiled.pallas + compiled.pallas:
                uses[use.name].append(use)
            each = (found.kernels - shallow.traffic.kernels) / (layers - 3)
            cells = [work, work.dtype, kernels, f"{each:.1f}", found.loops, f"{found.moved / 1e6:,.0f}"]
            cells += [
                f"{found.moved / least:.2f}",
                *(f"{x / 1e6:,.1f}" for x in (found.rewritten, compiled.temporary_bytes)),
            ]
            print(table([], [cells]).splitlines()[-1], flush=True)
    rows = [
        [name, len(all_of), max(use.registers for use in all_of), max(use.spilled for use in all_of)]
        for name, all_of in sorted(uses.items())
    ]
    print("\n" + table(["Pallas kernel", "Shapes", "Most registers", "Most bytes spilled"], rows))


if __name__ == "__main__":
    main()
