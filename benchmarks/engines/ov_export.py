"""Checkpoints as the graphs that OpenVINO runs best. Masks are built here: transformers' own do not survive tracing."""

from pathlib import Path

import numpy as np
import openvino
import torch
from openvino import opset13 as ops
from openvino._offline_transformations import apply_make_stateful_transformation
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, DynamicCache


class TraceableEncoder(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(folder, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        x = self.model.embeddings(input_ids, token_type_ids=torch.zeros_like(input_ids))
        bias = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        return self.model.encoder(x, attention_mask=bias)[0]


def encoder(folder: Path) -> openvino.Model:
    example = torch.full((2, 8), 5)
    shapes = [("input_ids", [-1, -1]), ("attention_mask", [-1, -1])]
    return openvino.convert_model(TraceableEncoder(folder).eval(), example_input=(example, example // 5), input=shapes)


def vit(folder: Path) -> openvino.Model:
    model = AutoModelForImageClassification.from_pretrained(folder).eval()
    example = torch.zeros(2, 3, model.config.image_size, model.config.image_size)
    return openvino.convert_model(model, example_input=example, input=[-1, *example.shape[1:]])


class TraceableDecoder(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, bias: torch.Tensor, *past: torch.Tensor) -> tuple:
        cache = DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        output = self.model(ids, position_ids=positions, attention_mask=bias, past_key_values=cache, logits_to_keep=1)
        return output.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def decoder(folder: Path) -> openvino.Model:
    """With the cache as its own state, picked by `beams`, which is the pattern that it fuses into one attention."""
    traceable = TraceableDecoder(folder).eval()
    config = traceable.model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    depth = config.hidden_size // config.num_attention_heads
    past = [torch.zeros(2, heads, 5, depth) for _ in range(2 * config.num_hidden_layers)]
    example = (torch.full((2, 3), 5), torch.full((2, 3), 5), torch.zeros(2, 1, 3, 8), *past)
    shapes = [[-1, -1], [-1, -1], [-1, 1, -1, -1], *[[-1, heads, -1, depth]] * len(past)]
    model = openvino.convert_model(traceable, example_input=example, input=shapes)

    beams = ops.parameter([-1], np.int32, name="beams")
    states = {}
    for index, (before, after) in enumerate(zip(model.inputs[3:], model.outputs[1:], strict=True)):
        before.set_names({f"before{index}"})
        after.set_names({f"after{index}"})
        states[f"before{index}"] = f"after{index}"
        readers = before.get_target_inputs()
        picked = ops.gather(before, beams, ops.constant(0))
        for reader in readers:
            reader.replace_source_output(picked.output(0))
    model.add_parameters([beams])
    model.validate_nodes_and_infer_types()
    apply_make_stateful_transformation(model, states)

    batch = ops.gather(ops.shape_of(model.input(0)), ops.constant([0]), ops.constant(0))
    empty = ops.broadcast(ops.constant(np.float32(0)), ops.concat([batch, ops.constant([heads, 0, depth])], 0))
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            node.set_arguments([empty])
    model.validate_nodes_and_infer_types()
    return model
