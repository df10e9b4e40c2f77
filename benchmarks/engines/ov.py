"""OpenVINO, with the latency hint on every core. Int8 is NNCF's post-training quantization for transformers."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.cache import converted
from benchmarks.engines import THREADS
from benchmarks.engines.base import BatchedEncoder, MeanEmbedder, Rows, padded

# OpenVINO and NNCF start reporting as they are imported, and fall back to stubs without this package.
if find_spec("openvino_telemetry"):
    raise RuntimeError("OpenVINO could send telemetry: run `pip uninstall openvino-telemetry` in the peers' Python")

import openvino

CALIBRATION = Path(__file__).parents[2] / "jaxformers" / "quantization" / "calibration.txt"
GRAPH = "model.xml"


def prepare(folder: Path, dtype: str) -> Path:
    stem = f"openvino-{openvino.__version__.partition('-')[0]}/{folder.name}"
    graph = converted(f"{stem}-float32", _export, folder)
    return converted(f"{stem}-int8", _quantize, graph, folder) if dtype == "int8" else graph


def _export(folder: Path, path: Path) -> None:
    import torch
    from transformers import BertModel

    class Traceable(torch.nn.Module):
        """transformers' BERT, with the mask built here, since its own mask code does not survive tracing."""

        def __init__(self) -> None:
            super().__init__()
            self.bert = BertModel.from_pretrained(folder, add_pooling_layer=False, attn_implementation="sdpa")

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            x = self.bert.embeddings(input_ids, token_type_ids=torch.zeros_like(input_ids))
            bias = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
            return self.bert.encoder(x, attention_mask=bias).last_hidden_state

    example = torch.ones(2, 8, dtype=torch.int64)
    shapes = [("input_ids", [-1, -1]), ("attention_mask", [-1, -1])]
    _save(openvino.convert_model(Traceable().eval(), example_input=(example, example.clone()), input=shapes), path)


def _quantize(graph: Path, folder: Path, path: Path) -> None:
    import nncf
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    # The text that jaxformers calibrates on, so that neither side has seen the corpus.
    lines = [line for line in CALIBRATION.read_text(encoding="utf-8").splitlines() if line.strip()]
    samples = [_inputs([tokenizer.encode(line).ids], None) for line in lines]
    model = openvino.Core().read_model(graph / GRAPH)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(samples)}
    _save(nncf.quantize(model, nncf.Dataset(samples), **options), path)


def _save(model: openvino.Model, path: Path) -> None:
    # By default, saving rounds the weights to float16.
    openvino.save_model(model, path / GRAPH, compress_to_fp16=False)


def _inputs(rows: Rows, pad_to: int | None) -> dict[str, np.ndarray]:
    return dict(zip(("input_ids", "attention_mask"), padded(rows, pad_to), strict=True))


class Encoder(BatchedEncoder):
    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS, "ENABLE_HYPER_THREADING": True}
        if dtype == "float32":
            # Otherwise it computes in bfloat16 wherever the processor can. Between int8 products it may.
            config["INFERENCE_PRECISION_HINT"] = "f32"
        self.request = openvino.Core().compile_model(source / GRAPH, "CPU", config).create_infer_request()

    def forward(self, rows: Rows, pad_to: int | None) -> np.ndarray:
        return self.request.infer(_inputs(rows, pad_to), share_inputs=True)[0]


class Embedder(MeanEmbedder):
    encoder_class = Encoder
