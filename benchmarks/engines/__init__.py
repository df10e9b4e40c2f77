"""The engines. Each module is imported only in its own workers, which have its libraries.

A module has a class for each task, built as `Task(source, folder, dtype)`. `folder` is the checkpoint,
and `source` is what the module's `prepare(folder, dtype)` converted it to, or else the folder again.
Its `instructions()` says which instruction set it runs on.
Methods return finished lists and NumPy arrays, so that no work is left for after the clock stops.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DTYPES = ("float32", "bfloat16", "float16", "int8", "int4")
OURS, REFERENCE = "jaxformers", "pytorch"
LLAMA = Path(__file__).parents[2] / ".venv-llama"  # where `make bench` builds it
PICTURES = "made-up-pictures.npy"  # in the cache, for the peers to calibrate on
CAP_VARIABLE = "BENCHMARK_AVX2"


def is_capped() -> bool:
    """Whether this run holds every engine to AVX2."""
    return CAP_VARIABLE in os.environ


def cpu_features() -> list[str]:
    """The instruction sets that matter here, as this process sees them."""
    from numpy._core._multiarray_umath import __cpu_features__

    notable = ("AVX2",) if is_capped() else ("AVX2", "AVX512F", "AVX512VNNI", "AVX512BF16", "ASIMDDP")
    return [name for name in notable if __cpu_features__.get(name)]


def model_type(folder: Path) -> str:
    return json.loads((folder / "config.json").read_text())["model_type"]


def saturates() -> bool:
    """Whether the peers' eight-bit products overflow here, unless their weights are held to seven bits."""
    return cpu_features()[-1:] in (["AVX2"], ["AVX512F"])


@dataclass(frozen=True)
class Engine:
    module: str
    packages: tuple[str, ...]  # whose versions are reported, with the module's own `VERSIONS`
    dtypes: tuple[str, ...]
    tasks: tuple[str, ...] = ("Encoder", "Embedder", "Generator", "Translator", "Classifier", "Reranker")
    beams: bool = True
    exact: bool = True  # whether its float32 has to match PyTorch's
    has_cap: bool = True  # whether it has a switch that holds it to AVX2


ENGINES = {
    OURS: Engine("ours", ("jaxformers", "jax", "flax"), DTYPES),
    REFERENCE: Engine("pytorch", ("torch", "transformers", "sentence-transformers"), ("float32", "bfloat16")),
    "ctranslate2": Engine(
        "ct2", ("ctranslate2",), ("float32", "int8"), ("Encoder", "Embedder", "Generator", "Translator")
    ),
    "onnxruntime": Engine("ort", ("onnxruntime",), ("float32", "int8"), ("Encoder", "Embedder"), has_cap=False),
    "openvino": Engine(
        "ov", ("openvino", "nncf"), ("float32", "int8"), ("Encoder", "Embedder", "Generator"), beams=False
    ),
    # Even in float32, its GELU is the tanh form, looked up in a float16 table, and its keys and values are float16.
    "llama.cpp": Engine(
        "llama", (), ("float32", "int8", "int4"), ("Encoder", "Embedder", "Generator"), beams=False, exact=False
    ),
}
