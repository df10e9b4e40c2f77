"""Running images through a model, a few at a time, while the next are decoded."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed, tokens_per_batch
from jaxformers.batching.running import prefetch
from jaxformers.errors import InputError
from jaxformers.layers.sharding import axis_size
from jaxformers.media.images import is_image
from jaxformers.models.embedding import without_last_scaling
from jaxformers.models.forward import run
from jaxformers.models.inputs import check_media
from jaxformers.models.model import Model, image_tower
from jaxformers.models.placement import own_mesh
from jaxformers.models.processors import image_processor, usual_shape
from jaxformers.programs.program import Preparation, Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.progress import progress
from jaxformers.runners.inputs import one_or_many


class ImageReader:
    def __init__(self, model: Model) -> None:
        self._model, self._reads_texts = image_tower(model), model.vision is not None
        self._spec: Any = self._model.backbone.spec.media
        self._program = functools.partial(_result, FlatModel.of(self._model))

    def listed(self, given: Any) -> tuple[Any, bool]:
        """The inputs, which are a list if any is an image, and whether only one was given."""
        if isinstance(given, Mapping) and self._reads_texts:
            return given, False
        items, single = ([given], True) if is_image(given) else one_or_many(given)
        if not self._reads_texts:
            require_images(items)
        return items, single

    def results(self, images: Sequence[Any]) -> Iterator[Float[np.ndarray, " outputs"]]:
        """The head's vector or logits for each."""
        processor, size = image_processor(self._model), self._batch_sizes()[-1]
        parts = (images[start : start + size] for start in range(0, len(images), size))
        with progress(len(images), "image") as advance:
            for part in prefetch(lambda part: list(map(processor.pixels, part)), parts):
                for _, alike in itertools.groupby(part, np.shape):
                    yield from self.of_pixels(check_media(self._spec, np.stack(list(alike))))
                advance(len(part))

    def of_pixels(self, pixels: Float[np.ndarray, "batch channels y x"]) -> Iterator[np.ndarray]:
        while len(pixels):
            count = max(size for size in self._batch_sizes() if size <= len(pixels))
            with own_mesh(self._model):
                found = np.asarray(self._program(Packed.of_media(self._spec, pixels[:count])))
            yield from found
            pixels = pixels[count:]

    def _batch_sizes(self) -> list[int]:
        room = 2 * tokens_per_batch() * axis_size(self._model.mesh, "data")
        return [2**power for power in range(max(room // self._spec.tokens(usual_shape(self._model)), 1).bit_length())]

    def preparations(self) -> Iterator[Preparation]:
        for size in self._batch_sizes():
            packed = Packed.of_media(self._spec, np.zeros((size, *usual_shape(self._model)), np.float32))
            yield functools.partial(_result.prepare, *self._program.args, packed)


def require_images(items: Sequence[Any]) -> None:
    for item in items:
        if not is_image(item):
            raise InputError(f"Expected images, each a pathlib.Path or a PIL image, not {item!r:.60}.")


@Program
def _result(flat: FlatModel, packed: Packed) -> Array:
    (output,) = run(without_last_scaling(flat.model), packed.tokens(), reads_hidden=False).outputs.values()
    return output
