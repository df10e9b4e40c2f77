"""OpenVINO, with the latency hint on every core.

In int8, an encoder has NNCF's post-training quantization for transformers, and a decoder its weight compression.
"""

import functools
import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import cache
from benchmarks.cache import converted
from benchmarks.engines import PICTURES, THREADS, model_type, saturates
from benchmarks.engines.base import BatchedEncoder, MeanEmbedder, Rows, padded

# OpenVINO and NNCF start reporting as they are imported, and fall back to stubs without this package.
if find_spec("openvino_telemetry"):
    raise RuntimeError("OpenVINO could send telemetry: run `pip uninstall openvino-telemetry` in the peers' Python")

import openvino

CALIBRATION = Path(__file__).parents[2] / "jaxformers" / "quantization" / "calibration.txt"
GRAPH = "model.xml"


_INSTRUCTIONS: set[str] = set()


def instructions() -> str:
    return " ".join(sorted(_INSTRUCTIONS))


def prepare(folder: Path, dtype: str) -> Path:
    stem = f"openvino-{openvino.__version__.partition('-')[0]}/{folder.name}"
    decodes = model_type(folder) in ("gpt2", "llama")
    graph = converted(f"{stem}-float32", _export, folder, decodes)
    if dtype == "float32":
        return graph
    if decodes:
        return converted(f"{stem}-int8", _compress, graph)
    return converted(f"{stem}-int{8 - saturates()}", _quantize, graph, folder)


def _export(folder: Path, decodes: bool, path: Path) -> None:
    from benchmarks.engines import ov_export

    _save(
        (ov_export.vit if model_type(folder) == "vit" else ov_export.decoder if decodes else ov_export.encoder)(folder),
        path,
    )


def _compress(graph: Path, path: Path) -> None:
    import nncf

    _save(nncf.compress_weights(openvino.Core().read_model(graph / GRAPH)), path)


def _samples(folder: Path) -> list:
    """What jaxformers calibrates on, so that neither side has seen the inputs."""
    from tokenizers import Tokenizer

    if model_type(folder) == "vit":
        return list(np.load(cache.FOLDER / PICTURES)[:, None])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    lines = [line for line in CALIBRATION.read_text(encoding="utf-8").splitlines() if line.strip()]
    return [_inputs([tokenizer.encode(line).ids], None) for line in lines]


def _quantize(graph: Path, folder: Path, path: Path) -> None:
    import nncf

    model, samples = openvino.Core().read_model(graph / GRAPH), _samples(folder)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(samples)}
    if saturates():
        options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    _save(nncf.quantize(model, nncf.Dataset(samples), **options), path)


def _save(model: openvino.Model, path: Path) -> None:
    # By default, saving rounds the weights to float16.
    openvino.save_model(model, path / GRAPH, compress_to_fp16=False)


def _inputs(rows: Rows, pad_to: int | None) -> dict[str, np.ndarray]:
    return dict(zip(("input_ids", "attention_mask"), padded(rows, pad_to), strict=True))


def _request(source: Path, dtype: str, shape: tuple[int, ...] | None = None) -> openvino.InferRequest:
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS, "ENABLE_HYPER_THREADING": True}
    if dtype == "float32":
        # Otherwise it computes in bfloat16 wherever the processor can, and keeps a cache of bytes.
        config |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    graph = openvino.Core().read_model(source / GRAPH)
    if shape is not None:
        graph.reshape(shape)
    compiled = openvino.Core().compile_model(graph, "CPU", config)
    for node in compiled.get_runtime_model().get_ops():
        _INSTRUCTIONS.update(re.findall(r"avx\d+(?:_amx)?|acl", node.get_rt_info()["primitiveType"].astype(str)))
    return compiled.create_infer_request()


class Encoder(BatchedEncoder):
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.request = _request(source, dtype)

    def forward(self, rows: Rows, pad_to: int | None) -> np.ndarray:
        return self.request.infer(_inputs(rows, pad_to), share_inputs=True)[0]


class Embedder(MeanEmbedder):
    encoder_class = Encoder


class Generator:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.request = _request(source, dtype)
        self.end = json.loads((folder / "config.json").read_text())["eos_token_id"]

    def generate(self, prompts: Rows, new: int) -> Rows:
        self.request.reset_state()
        ids, start, steps = np.array(prompts), 0, []
        beams = np.arange(len(ids), dtype=np.int32)
        for _ in range(new):
            positions = np.tile(np.arange(start, start := start + ids.shape[1]), (len(ids), 1))
            bias = np.where(np.arange(start) > positions[:, None, :, None], np.float32(-1e30), np.float32(0))
            logits = self.request.infer([ids, positions, bias, beams], share_inputs=True, share_outputs=True)[0][:, -1]
            logits[:, self.end] = -np.inf
            steps.append(logits.argmax(-1))
            ids = steps[-1][:, None]
        return np.transpose(steps).tolist()


class ImageClassifier:
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.request_for = functools.cache(functools.partial(_request, source, dtype))  # Fixed shapes run faster.

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self.request_for(pixels.shape).infer([pixels], share_inputs=True)[0]
