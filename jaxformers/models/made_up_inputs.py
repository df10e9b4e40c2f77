"""Made-up inputs for a model that reads images or sound."""

import contextlib

import numpy as np
from jaxtyping import Float

from jaxformers.errors import CheckpointError
from jaxformers.layers.specs import FramesSpec
from jaxformers.media.processor import AudioProcessor
from jaxformers.media.synthetic import babble, picture
from jaxformers.models.parts import Parts
from jaxformers.models.processors import image_processor, usual_shape


def made_up_media(model: Parts, count: int) -> Float[np.ndarray, "count *shape"]:
    shape = usual_shape(model)
    if isinstance(model.backbone.spec.media, FramesSpec):
        processor = AudioProcessor(*shape)
        # Every second one ends early, as a short clip does.
        clips = [babble(processor.samples // (1 + 3 * (seed % 2)), seed) for seed in range(count)]
        return np.concatenate([processor(clip)["input_features"] for clip in clips])
    pictures = [picture(shape[1], shape[2], seed) for seed in range(count)]
    scaled = [one.transpose(2, 0, 1) / np.float32(64) - 2 for one in pictures]
    with contextlib.suppress(CheckpointError):  # The scale matters little, and a model may lack its processor.
        scaled = list(map(image_processor(model).scaled, pictures))
    return np.stack(scaled)[:, np.arange(shape[0]) % 3]
