"""BERT and ViT as the ONNX graphs that ONNX Runtime runs best."""

from pathlib import Path

import torch
from onnxruntime.transformers.optimizer import optimize_model
from transformers import BertModel, ViTForImageClassification


class FusableBert(torch.nn.Module):
    """transformers' BERT, with attention and its mask spelled out in the pattern that the optimiser fuses."""

    def __init__(self, bert: BertModel) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        x = self.bert.embeddings(input_ids, token_type_ids=torch.zeros_like(input_ids))
        bias = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        for layer in self.bert.encoder.layer:
            x = layer.attention.output(self.attend(layer.attention.self, x, bias), x)
            x = layer.output(layer.intermediate(x), x)
        return x

    def attend(self, attention: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        heads, size = attention.num_attention_heads, attention.attention_head_size
        projections = attention.query(x), attention.key(x), attention.value(x)
        q, k, v = (y.view(*y.shape[:2], heads, size).permute(0, 2, 1, 3) for y in projections)
        weights = (q @ k.transpose(-1, -2) / size**0.5 + bias).softmax(-1)
        mixed = (weights @ v).permute(0, 2, 1, 3).contiguous()
        return mixed.view(*mixed.shape[:2], heads * size)


def export(folder: Path, path: Path) -> None:
    bert = BertModel.from_pretrained(folder, add_pooling_layer=False)
    example = torch.ones(2, 8, dtype=torch.int64)
    inputs, outputs = ["input_ids", "attention_mask"], ["last_hidden_state"]
    torch.onnx.export(
        FusableBert(bert).eval(),
        (example, example.clone()),
        str(path),
        input_names=inputs,
        output_names=outputs,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in inputs + outputs},
        opset_version=17,
        dynamo=False,  # The optimiser's patterns were written for the tracing exporter.
    )
    config = bert.config
    model = optimize_model(str(path), "bert", config.num_attention_heads, config.hidden_size)
    fused = model.get_fused_operator_statistics()
    if fused["Attention"] != config.num_hidden_layers:
        raise RuntimeError(f"attention was not fused, which would be unfair to ONNX Runtime: {fused}")
    model.save_model_to_file(str(path))


def export_vit(folder: Path, path: Path) -> None:
    vit = ViTForImageClassification.from_pretrained(folder, attn_implementation="eager").eval()
    config, axes = vit.config, {"pixel_values": {0: "batch"}}
    example = torch.zeros(2, 3, config.image_size, config.image_size)
    torch.onnx.export(
        vit, (example,), str(path), input_names=list(axes), dynamic_axes=axes, opset_version=17, dynamo=False
    )
    optimize_model(str(path), "vit", config.num_attention_heads, config.hidden_size).save_model_to_file(str(path))
