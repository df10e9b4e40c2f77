"""ONNX Runtime, on a graph fused by its transformer optimiser, with every graph optimisation on."""

from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.cache import converted
from benchmarks.engines import THREADS, cpu_features, model_type, saturates
from benchmarks.engines.base import BatchedEncoder, MeanEmbedder, Rows, padded


def prepare(folder: Path, dtype: str) -> Path:
    stem = f"onnxruntime-{onnxruntime.__version__}/{folder.name}"
    fused = converted(f"{stem}-float32.onnx", _export, folder)
    return converted(f"{stem}-int{8 - saturates()}.onnx", _quantize, fused) if dtype == "int8" else fused


def instructions() -> str:
    return f"its choice of {' '.join(cpu_features())}"


def _export(folder: Path, path: Path) -> None:
    from benchmarks.engines.onnx_export import export, export_vit

    (export_vit if model_type(folder) == "vit" else export)(folder, path)


def _quantize(fused: Path, path: Path) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        fused,
        path,
        # Quantizing the embeddings too would cost accuracy and gain no speed.
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=saturates(),
        # Shape inference cannot see through the fused operators.
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )


class Encoder(BatchedEncoder):
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def forward(self, rows: Rows, pad_to: int | None) -> np.ndarray:
        ids, mask = padded(rows, pad_to)
        return self.session.run(None, {"input_ids": ids, "attention_mask": mask})[0]


class Embedder(MeanEmbedder):
    encoder_class = Encoder


class ImageClassifier(Encoder):
    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self.session.run(None, {"pixel_values": pixels})[0]
