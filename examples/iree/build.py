"""Makes a folder that embeds token ids with no Python: python build.py MODEL FOLDER [LENGTH]

It needs `pip install iree-base-compiler iree-base-runtime`. Those packages hold no C headers, so the folder gets
IREE's own native program, `iree-run-module`, and the script `embed` that calls it.
"""

import importlib.resources
import shutil
import sys
import tempfile
from pathlib import Path

import iree.compiler

import jaxformers as jf

# For the CPU that builds it. IREE's documentation has the flags for other CPUs and for GPUs.
TARGET = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
TARGET += ["--iree-llvmcpu-target-cpu=host"]


def build(source: str, folder: Path, length: int) -> None:
    model = jf.load(source)
    if model.head_name != "embedding":
        sys.exit(f"{source} has no sentence-transformers recipe, so it gives no embedding.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "model.mlir"
        jf.export(model, program, format="mlir", shape=(1, length))
        with program.open() as lines:
            signature = next(line for line in lines if "@main" in line)
        iree.compiler.compile_file(str(program), output_file=str(folder / "model.vmfb"), extra_args=TARGET)
    has_segments, has_pooler = "%arg2" in signature, "pooler_output" in signature
    (folder / "settings").write_text(f"length={length} has_segments={has_segments:d} has_pooler={has_pooler:d}\n")
    shutil.copy(str(importlib.resources.files("iree._runtime_libs") / "iree-run-module"), folder)
    shutil.copy(Path(__file__).with_name("embed"), folder)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    build(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 128)
