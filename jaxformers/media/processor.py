"""From sound or images to a model's arguments, as preprocessor_config.json says."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer, check_number
from jaxformers.media.audio import RATE, one_or_many_clips, open_audio
from jaxformers.media.images import check_pixels, open_image
from jaxformers.media.log_mel import HOP, WINDOW, log_mel

_BILINEAR, _BICUBIC = 2, 3
_SQUASHING = {"size": 224, "resample": _BILINEAR, "image_mean": 0.5, "image_std": 0.5, "do_center_crop": False}
_CROPPING = {
    "size": 224,
    "resample": _BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "do_center_crop": True,
    "crop_size": 224,
    "default_to_square": False,
}
_IMAGE_DEFAULTS: dict[str, dict[str, Any]] = {"ViT": _SQUASHING, "Bit": _CROPPING, "CLIP": _CROPPING}
_FIXED_FOR_AUDIO = {
    "sampling_rate": RATE,
    "hop_length": HOP,
    "n_fft": WINDOW,
    "dither": 0,
    "padding_value": 0,
    "padding_side": "right",
}
_LONGEST_SIDE = 2**13


class AudioProcessor:
    def __init__(self, bands: int, frames: int) -> None:
        self.bands, self.samples = bands, frames * HOP

    def __call__(self, audio: Any) -> dict[str, Float[Array, "batch bands frames"]]:
        """Each clip is a path, a file's bytes or samples at 16 kHz, and is padded to the model's window.

        Floats that `jit` or `grad` is tracing pass too.
        """
        clips = [self._padded(clip) for clip in one_or_many_clips(audio)[0]]
        xp: Any = jnp if any(isinstance(clip, jax.Array) for clip in clips) else np
        samples = xp.stack(clips) if clips else np.zeros((0, self.samples), np.float32)
        return {"input_features": log_mel(samples, bands=self.bands)}

    def _padded(self, clip: Any) -> Any:
        if isinstance(clip, jax.core.Tracer):
            if clip.ndim != 1 or not jnp.issubdtype(clip.dtype, jnp.floating) or len(clip) > self.samples:
                raise InputError(f"A traced clip is {clip.dtype}{list(clip.shape)}. Give up to {self.samples} floats.")
            return jnp.pad(clip.astype(jnp.float32), (0, self.samples - len(clip)))
        audio, padded, filled = open_audio(clip), np.zeros(self.samples, np.float32), 0
        for block in audio.blocks():
            if filled + len(block) > self.samples:
                raise InputError(
                    f"{audio.name} lasts {audio.seconds:.2f} seconds, but the model hears {self.samples / RATE:g} "
                    "at once. Cut it, or use jf.Transcriber."
                )
            padded[filled : filled + len(block)], filled = block, filled + len(block)
        return padded


class ImageProcessor:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        def does(step: str) -> bool:
            check_choice(f"do_{step}", value := settings.get(f"do_{step}", True), (True, False))
            return value

        for key in ("do_pad", "use_square_size"):
            check_choice(key, settings.get(key, False), (False,))
        is_square = settings.get("default_to_square", True)
        self._size = _size("size", settings["size"], is_square) if does("resize") else None
        crop = _size("crop_size", settings.get("crop_size"), True) if does("center_crop") else None
        if isinstance(crop, int):
            raise InputError("crop_size must have a height and a width.")
        self._crop = crop
        self._resample = check_integer("resample", settings["resample"], 0, 5)
        factor = check_number("rescale_factor", settings.get("rescale_factor", 1 / 255), above=0)
        levels = np.tile(np.arange(256) * (factor if does("rescale") else 1.0), (3, 1)).astype(np.float32)
        if does("normalize"):
            levels = (levels - _by_channel(settings, "image_mean")) / _by_channel(settings, "image_std", above=0)
        self._levels = levels

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of every result, unless they follow the image's."""
        size = self._crop or self._size
        return size if isinstance(size, tuple) else None

    def __call__(self, images: Any) -> dict[str, Float[np.ndarray, "batch 3 y x"]]:
        """Each image is a path, a file's bytes, a PIL image, or an array of [height, width, channels] bytes."""
        each = [self.pixels(image) for image in (images if isinstance(images, list | tuple) else [images])]
        if len({pixels.shape for pixels in each}) > 1:
            raise InputError("This processor leaves these images with different sizes. Give them one at a time.")
        return {"pixel_values": np.stack(each) if each else np.zeros((0, 3, *(self.size or (0, 0))), np.float32)}

    def pixels(self, given: Any) -> Float[np.ndarray, "3 y x"]:
        image, size = open_image(given), self._size
        if isinstance(size, int):
            size = int(size * image.height / min(image.size)), int(size * image.width / min(image.size))
        if size is not None:
            check_pixels(f"Resized for the model, {given if hasattr(given, '__fspath__') else 'an image'}", *size[::-1])
            image = image.resize(size[::-1], self._resample)
        if self._crop is not None:  # Past an edge, that gives black.
            top, left = (image.height - self._crop[0]) // 2, (image.width - self._crop[1]) // 2
            image = image.crop((left, top, left + self._crop[1], top + self._crop[0]))
        return self.scaled(np.asarray(image))

    def scaled(self, image: np.ndarray) -> Float[np.ndarray, "3 y x"]:
        """From [height, width, 3] bytes."""
        return np.stack([levels.take(image[..., channel]) for channel, levels in enumerate(self._levels)])


Processor = AudioProcessor | ImageProcessor


def processor_from(settings: Mapping[str, Any], source: str) -> Processor:
    settings = {key: value for key, value in settings.items() if value is not None}
    kind = str(settings.get("image_processor_type") or settings.get("feature_extractor_type") or "")
    try:
        if kind.startswith("Whisper"):
            for key, value in _FIXED_FOR_AUDIO.items():
                check_choice(key, settings.get(key, value), (value,))
            seconds = check_integer("chunk_length", settings.get("chunk_length", 30), 1, 3600)
            return AudioProcessor(
                check_integer("feature_size", settings.get("feature_size", 80), 1, 2**10), seconds * RATE // HOP
            )
        # The first ViT checkpoints name no class.
        family = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", kind) or (
            "CLIP" if settings.get("do_center_crop") else "ViT"
        )
        if family not in _IMAGE_DEFAULTS:
            raise InputError(f"{kind} is not supported. Whisper's, ViT's, Bit's and CLIP's are.")
        return ImageProcessor(_IMAGE_DEFAULTS[family] | settings)
    except InputError as error:
        raise CheckpointError(f"The preprocessor_config.json of {source} cannot be used: {error}") from None


def _size(key: str, given: Any, is_square: bool) -> tuple[int, int] | int:
    """A height and a width, or else the length of the shorter side."""
    if isinstance(given, dict):
        sides = {name: side for name, side in given.items() if side is not None}
    elif isinstance(given, list):
        sides = dict(zip(("height", "width", "more"), given, strict=False))
    else:
        sides = {"height": given, "width": given} if is_square else {"shortest_edge": given}
    if sides.keys() not in ({"height", "width"}, {"shortest_edge"}):
        raise InputError(f"{key}={given!r} is not supported. Give a height and a width, or a shortest_edge.")
    sides = {name: check_integer(key, side, 1, _LONGEST_SIDE) for name, side in sides.items()}
    return sides.get("shortest_edge") or (sides["height"], sides["width"])


def _by_channel(settings: Mapping[str, Any], key: str, above: float = -np.inf) -> Float[np.ndarray, "3 1"]:
    values = settings[key] if isinstance(settings[key], list) else [settings[key]] * 3
    if len(values) != 3:
        raise InputError(f"{key}={values!r} is not supported. Give a number for each of red, green and blue.")
    return np.array([[check_number(key, value, above=above)] for value in values], np.float32)
