"""The engines. Each module is imported only in its own workers, which have its libraries.

A module has a class for each task, built as `Task(source, folder, dtype)`. `folder` is the checkpoint,
and `source` is what the module's `prepare(folder, dtype)` converted it to, or else the folder again.
Methods return finished lists and NumPy arrays, so that no work is left for after the clock stops.
"""

import os
from dataclasses import dataclass
from pathlib import Path

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DTYPES = ("float32", "bfloat16", "float16", "int8")
OURS, REFERENCE = "jaxformers", "pytorch"
LLAMA = Path(__file__).parents[2] / ".venv-llama"  # the conda environment that `make bench` creates


@dataclass(frozen=True)
class Engine:
    module: str
    packages: tuple[str, ...]  # whose versions are reported, with the module's own `VERSIONS`
    dtypes: tuple[str, ...]
    tasks: tuple[str, ...] = ("Encoder", "Embedder", "Generator", "Translator", "Classifier", "Reranker")
    beams: bool = True
    exact: bool = True  # whether its float32 has to match PyTorch's


ENGINES = {
    OURS: Engine("ours", ("jaxformers", "jax", "flax"), DTYPES),
    REFERENCE: Engine("pytorch", ("torch", "transformers", "sentence-transformers"), ("float32", "bfloat16")),
    "ctranslate2": Engine(
        "ct2", ("ctranslate2",), ("float32", "int8"), ("Encoder", "Embedder", "Generator", "Translator")
    ),
    "onnxruntime": Engine("ort", ("onnxruntime",), ("float32", "int8"), ("Encoder", "Embedder")),
    "openvino": Engine("ov", ("openvino", "nncf"), ("float32", "int8"), ("Encoder", "Embedder")),
    # Even in float32, its GELU is the tanh form, looked up in a float16 table, and its keys and values are float16.
    "llama.cpp": Engine(
        "llama", (), ("float32", "int8"), ("Encoder", "Embedder", "Generator"), beams=False, exact=False
    ),
}
