"""The `checkpoint` fixture's folders, with or without PyTorch.

What transformers wrote is stored as its config files and its tensors' names and shapes. The values are drawn again.
"""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save_file

from tests import answers, tiny
from tests.resources import has_pytorch, reference

WEIGHTS = "model.safetensors"
CONFIG_FILES = ("config.json", "generation_config.json")


class StandIn:
    """Takes a PyTorch model's place as an argument of recorded functions. Any other use skips the test."""

    def __init__(self, config=None, state=None):
        if config is not None:
            self.config, self.state = SimpleNamespace(to_dict=lambda: dict(config)), state
            self.base_model = StandIn()

    def __getattr__(self, name):
        reference("torch")

    def __call__(self, *arguments, **options):
        reference("torch")


def state_of(model):
    """A copy of a model's `state_dict`, as NumPy arrays."""
    if isinstance(model, StandIn):
        return {name: value.copy() for name, value in model.state.items()}
    return {name: value.numpy().copy() for name, value in model.state_dict().items()}


def make(folder, model_type, head="lm", seed=0, **config):
    settings = tiny.settings(model_type, head, **config)
    key = answers.key_of(model_type, "checkpoint", settings, seed)
    if has_pytorch():
        model = tiny.write(folder, model_type, head, seed=seed, **config).torch
        if answers.recording:
            answers.keep(key, _describe(model, folder))
    else:
        model = _restore(answers.find(key, f"checkpoint({model_type!r}, {head!r}, ...)"), folder, seed)
        tiny.TOKENIZERS[model_type](folder)
    contents = _digest(folder)
    for part, value in (("base model", model.base_model), ("model", model), ("folder", folder)):
        # A backbone is its own base model.
        is_whole = part == "base model" and head is None
        answers.name(value, answers.key_of(model_type, "model" if is_whole else part, settings, contents))
    return tiny.Tiny(model, folder)


def _describe(model, folder):
    """Each tensor is the name of a drawn weight or, if it is none of them, its values."""
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    names = {weight.tobytes(): name for name, weight in weights.items()}

    def by_name(tensors):
        return [[name, names.get(value.tobytes(), value)] for name, value in tensors.items()]

    return {
        "files": {name: (folder / name).read_text() for name in CONFIG_FILES if (folder / name).exists()},
        "shapes": {name: list(weight.shape) for name, weight in weights.items()},
        "saved": by_name(dict(sorted(load_file(folder / WEIGHTS).items()))),
        "state": by_name(state_of(model)),
    }


def _restore(description, folder, seed):
    weights = {name: tiny.draw(name, tuple(shape), seed) for name, shape in description["shapes"].items()}

    def tensors(part):
        return {name: weights[value] if isinstance(value, str) else value for name, value in description[part]}

    for name, text in description["files"].items():
        (folder / name).write_text(text)
    save_file(tensors("saved"), folder / WEIGHTS, metadata={"format": "pt"})
    return StandIn(json.loads(description["files"]["config.json"]), tensors("state"))


def _digest(folder):
    """Of the weights and the tokenizer. The config's files are left out, since they name transformers' version."""
    digest = hashlib.sha256()
    for name, value in sorted(load_file(folder / WEIGHTS).items()):
        digest.update(name.encode() + np.ascontiguousarray(value).tobytes())
    for path in sorted(folder.iterdir()):
        if path.name not in (WEIGHTS, *CONFIG_FILES):
            digest.update(path.read_bytes())
    return digest.hexdigest()
