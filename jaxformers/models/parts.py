"""What a model is made of. The forward pass needs no more of it."""

from typing import Any

from flax import nnx
from jax.sharding import Mesh

from jaxformers.kernels.backends import Implementation
from jaxformers.layers.stack import Stack
from jaxformers.models.config import Config


class Parts(nnx.Module):
    def __init__(
        self,
        config: Config,
        backbone: Stack,
        head_name: str | None,
        head: Any,
        implementation: Implementation | None,
        mesh: Mesh | None = None,
        decoder: Stack | None = None,
    ) -> None:
        self.config = config
        self.backbone, self.decoder = backbone, decoder
        self.head_name, self.head = head_name, head
        self.implementation = implementation
        self.mesh = mesh
        self.vision: Any = None


def telling_matrix(model: Parts) -> Any:
    """One whose type is the model's."""
    return (model.backbone.words or model.backbone.blocks[0].mixer.out).weight.get_value()


def argument_of(model: Parts) -> str:
    """The argument of a call that the backbone reads."""
    media = model.backbone.spec.media
    return "input_ids" if media is None else media.argument
