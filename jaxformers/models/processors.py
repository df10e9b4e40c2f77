"""The processor that goes with a loaded model."""

from jaxformers.errors import CheckpointError
from jaxformers.layers.specs import FramesSpec, PatchesSpec
from jaxformers.media.log_mel import HOP
from jaxformers.media.processor import AudioProcessor, ImageProcessor, processor_from
from jaxformers.models.config import processor_file
from jaxformers.models.parts import Parts


def audio_processor(model: Parts) -> AudioProcessor:
    """The model's sizes settle it, so the file may be absent."""
    spec, settings = model.backbone.spec.media, processor_file(model.config)
    assert isinstance(spec, FramesSpec)
    stated = settings and processor_from(settings, "this model")
    if stated and (not isinstance(stated, AudioProcessor) or (stated.bands, stated.samples // HOP) != spec.shape):
        raise CheckpointError(
            f"This model takes features of {spec.shape}, which its preprocessor_config.json does not give."
        )
    return AudioProcessor(*spec.shape)


def image_processor(model: Parts) -> ImageProcessor:
    if (settings := processor_file(model.config)) is None:
        raise CheckpointError(
            "This model came without a preprocessor_config.json, which says how to prepare an image. "
            "Put that file in its folder, or call the model with pixel_values."
        )
    if not isinstance(processor := processor_from(settings, "this model"), ImageProcessor):
        raise CheckpointError("This model takes images, but its preprocessor_config.json is for sound.")
    return processor


def usual_shape(model: Parts) -> tuple[int, ...]:
    """Of one image or spectrogram, as the model's processor gives it."""
    spec = model.backbone.spec.media
    assert spec is not None
    if isinstance(spec, PatchesSpec) and spec.interpolates and processor_file(model.config) is not None:
        return spec.channels, *(image_processor(model).size or spec.size)
    return spec.shape
