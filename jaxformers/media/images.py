"""An image as a viewer shows it: upright, in RGB, and on white where it is transparent."""

import io
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.errors import InputError, import_extra

MOST_PIXELS = 80_000_000
# Pillow would hand some others, such as PostScript, to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".heic")


def is_image(given: Any) -> bool:
    """A `str` is a text, even if it names a file."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(given, os.PathLike) or (pillow is not None and isinstance(given, pillow.Image))


def open_image(given: Any) -> Any:
    """From a path, a file's bytes, a PIL image, or an array of [height, width, channels] bytes."""
    is_path = isinstance(given, str | os.PathLike)
    name = os.fspath(given) if is_path else getattr(given, "filename", "") or "The image"
    pillow = import_extra("PIL.Image", "Reading an image", "vision")
    if is_path and not os.path.isfile(Path(given).expanduser()):  # noqa: PTH113
        raise InputError(f"There is no file {name:.200}.")
    if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] in ((), (3,), (4,)):
        given = pillow.fromarray(np.atleast_2d(given))
    if not (is_path or isinstance(given, bytes | pillow.Image)):
        raise InputError(f"An image is a path, a PIL image or uint8[height, width, 3], not {type(given).__name__}.")
    try:
        if isinstance(given, pillow.Image):
            return _as_shown(given, name)
        with pillow.open(Path(given).expanduser() if is_path else io.BytesIO(given), formats=_known(pillow)) as image:
            return _as_shown(image, name)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise InputError(f"{name} is past the limit of {MOST_PIXELS:,} pixels. Scale it down.") from None
    except pillow.UnidentifiedImageError:
        raise InputError(f"{name} is empty, damaged, or none of {', '.join(_FORMATS)}.") from None
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InputError(f"{name} is damaged or cut short ({error}).") from None


def _known(pillow: Any) -> list[str]:
    return [name for name in _FORMATS if name in pillow.registered_extensions().values()]


def check_pixels(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= MOST_PIXELS:
        raise InputError(f"{name} has {width} by {height} pixels. Give from 1 to {MOST_PIXELS:,} in all.")


def _as_shown(image: Any, name: str) -> Any:
    from PIL import Image, ImageOps

    check_pixels(name, *image.size)
    if image.mode == "F":
        raise InputError(f"{name} holds floats, whose range is unknown. Save it with 8 or 16 bits.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
