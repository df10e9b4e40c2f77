"""Sound as blocks of mono samples at 16 kHz, from a file, its bytes or an array."""

import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxformers.errors import InputError, import_extra

RATE = 16_000
Samples = Float[np.ndarray, " samples"]

# Containers that hold their own sound. FFmpeg's others include playlists, which name further files and URLs.
_CONTAINERS = "aac,aiff,amr,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
_MOST_CHANNELS = 8
_LOUDEST = 64  # Floats may pass 1 a little. Far past it, they are integers that were never scaled.
# Encoders pad their last block, and headers round.
_MISSING_SECONDS = 0.25
# What a recorder that cannot seek back writes for a size that it does not know yet.
_UNKNOWN_SIZE = 0x7FFF0000


class Audio(NamedTuple):
    name: str
    seconds: float
    """As a file's packets state it."""
    blocks: Callable[[], Iterator[Samples]]


def one_or_many_clips(given: Any) -> tuple[list[Any], bool]:
    is_several = isinstance(given, list | tuple) and not (given and np.isscalar(given[0]) and not _is_file(given[0]))
    return (list(given), False) if is_several else ([given], True)


def open_audio(given: Any, name: str = "The audio") -> Audio:
    """Checks all that can be checked without decoding. A file is called by its path, and anything else by `name`."""
    if not _is_file(given):
        samples = mono(given, name)
        blocks = range(0, len(samples), 30 * RATE)
        return Audio(name, len(samples) / RATE, lambda: (samples[start : start + 30 * RATE] for start in blocks))
    if not isinstance(given, bytes):
        name, given = os.fspath(given), Path(given).expanduser()
        if not os.path.isfile(given):  # noqa: PTH113
            raise InputError(f"There is no file {name:.200}." + " Download it first." * ("://" in name))
    return Audio(name, _seconds(given, name), lambda: _decoded(given, name))


def _is_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | bytes)


def mono(given: Any, name: str) -> Samples:
    """Integers are scaled by their type's range, and channels are averaged."""
    samples = np.asarray(given if hasattr(given, "__array__") or _are_numbers(given) else None)
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32, np.uint8):
        found = f"{samples.dtype} samples" if samples.ndim else type(given).__name__
        raise InputError(f"{name} must be a path, a file's bytes, or samples as floats or int16, not {found}.")
    if not samples.size:
        raise InputError(f"{name} holds no samples.")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise InputError(
            f"{name} has shape {samples.shape}. Give [samples] or [samples, channels], or a list of clips."
        )
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) // 2
        samples = (samples.astype(np.float32) - (limits.min + half)) / half
    elif not max(samples.max(), -samples.min()) <= _LOUDEST:
        raise InputError(f"{name} holds samples that are NaN, or far outside -1 to 1. Divide 16-bit values by 32768.")
    samples = samples.astype(np.float32, copy=False)
    return samples if samples.ndim == 1 else samples.mean(int(np.argmin(samples.shape)))


def _are_numbers(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(one, int | float | np.number) for one in given)


@contextlib.contextmanager
def _opened(given: Path | bytes, name: str) -> Iterator[tuple[Any, Any, BinaryIO]]:
    """The container, its sound and its file. FFmpeg is given no name, and may open nothing by itself."""
    av = import_extra("av", f"Reading {name}", "audio")
    with io.BytesIO(given) if isinstance(given, bytes) else given.open("rb") as file:
        if not file.read(1):
            raise InputError(f"{name} is empty.")
        file.seek(0)
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        try:
            with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                if (sound := container.streams.best("audio")) is None:
                    raise InputError(f"{name} has no sound.")
                yield container, sound, file
        except av.FFmpegError as error:
            raise InputError(
                f"{name} is damaged, cut short, or no kind of audio or video that is read ({error.strerror})."
            ) from None


def _seconds(given: Path | bytes, name: str) -> float:
    with _opened(given, name) as (container, sound, file):
        ends: dict[int, float] = {}
        for packet in container.demux():
            if packet.pts is not None:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream.index] = max(ends.get(packet.stream.index, 0), end)
        start, size = (container.start_time or 0) / 1e6, file.seek(0, os.SEEK_END)
        found, stated = max(ends.values(), default=start) - start, (container.duration or 0) / 1e6
        if container.format.name in ("mp3", "aac") and stated * (sound.bit_rate or 0) / 8 < 1.01 * size:
            stated = 0  # With no header to state it, FFmpeg has guessed it from the size.
        file.seek(0)
        header = file.read(8)
        if header[:4] == b"RIFF" and size + 8 < (whole := int.from_bytes(header[4:], "little")) < _UNKNOWN_SIZE:
            raise InputError(f"{name} is cut short: it has {size:,} of its {whole + 8:,} bytes.")
        if found < stated - start - _MISSING_SECONDS:
            raise InputError(f"{name} is cut short: it has {found:.1f} of its {stated:.1f} seconds.")
        if sound.index not in ends:
            raise InputError(f"{name} has no sound.")
        return ends[sound.index] - start


def _decoded(given: Path | bytes, name: str) -> Iterator[Samples]:
    import av

    with _opened(given, name) as (container, sound, _):
        # A video's sound may begin after its pictures, by whose clock subtitles go.
        delay = float((sound.start_time or 0) * sound.time_base) - (container.start_time or 0) / 1e6
        for start in range(0, silent := round(delay * RATE), RATE):
            yield np.zeros(min(silent - start, RATE), np.float32)
        # Joined recordings may change their form on the way.
        runs = itertools.groupby(container.decode(sound), lambda one: (one.format.name, one.layout.name, one.rate))
        for _, frames in runs:
            resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)
            for frame in itertools.chain(frames, [None]):
                for block in resampler.resample(frame):
                    yield mono(block.to_ndarray().reshape(block.samples, -1).mean(1), name)
