"""What plain rounding costs a PyTorch model. Our lower precisions are held to that, and not to a chosen figure."""

import copy

import numpy as np

from tests.resources import reference


def plainly_rounded(original, dtype, block=None):
    """With every matrix, and every product's input, rounded to that type. int8 has a scale a row, or a `block`."""
    torch = reference("torch")

    def rounded(x, axis=-1):
        if dtype != "int8":
            return x.to(getattr(torch, dtype)).float()
        blocks = x.transpose(axis, -1).unflatten(-1, (-1, block or x.shape[axis]))
        step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        return ((blocks / step).round() * step).flatten(-2).transpose(axis, -1)

    model = copy.deepcopy(original)
    for weight in model.parameters():  # Also the experts', and in 16 bits the small tables.
        if (weight.ndim == 3 and weight.shape[1] > 1) or (weight.ndim == 2 and dtype != "int8"):
            weight.data = rounded(weight.data)
    for module in model.modules():
        kind = type(module).__name__
        if kind in ("Linear", "Conv1D") or module is model.get_input_embeddings():
            module.weight.data = rounded(module.weight.data, 0 if kind == "Conv1D" else -1)
        if kind in ("Linear", "Conv1D"):
            module.register_forward_pre_hook(lambda module, inputs: rounded(inputs[0]))
    return model


def relative_errors(actual, expected):
    """For each vector."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
