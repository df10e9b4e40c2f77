"""Moving a window along a recording of any length, and finding its sounds and pauses."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jaxformers.media.audio import RATE, Samples
from jaxformers.media.log_mel import HOP

_BLOCK_FRAMES, _BAND_GROUPS = 10, 8
_RISE = 7 / 40  # 7 dB, in the features' unit. Steady noise stays within 5.
_EDGE_FRAMES = 2  # These reach past the sound, and hold the click of its edge.
_PAUSE_FRAMES = 40
_QUIET, _SILENT = -12, -35  # In dB, from a window's loud parts.
_DECIBELS_A_SECOND = 1  # A later pause leaves less of the window unused, so it may be a little louder.


class Tape:
    """Holds only the window, and at most one block beyond it."""

    def __init__(self, blocks: Iterator[Samples], length: int) -> None:
        self._blocks, self._length, self._held = blocks, length, np.zeros(0, np.float32)
        self.start = 0

    def window(self) -> tuple[Samples, bool]:
        """The samples from `start` on, and whether more follow them."""
        parts = [self._held]
        while sum(map(len, parts)) <= self._length and (block := next(self._blocks, None)) is not None:
            parts.append(block)
        self._held = np.concatenate(parts)
        return self._held[: self._length], len(self._held) > self._length

    def advance(self, count: int) -> None:
        self._held, self.start = self._held[count:], self.start + count


def sounding(features: Float[np.ndarray, "bands frames"], samples: int) -> tuple[int, int] | None:
    """The first and last sample at which some band is above its usual level. None for silence, a hum or steady noise.

    Whisper tends to hear a word in those, with too much confidence for its own rule to drop it.
    """
    blocks = (samples // HOP - 2 * _EDGE_FRAMES) // _BLOCK_FRAMES
    if blocks < 2:
        return None
    by_block = features[:, _EDGE_FRAMES:][:, : blocks * _BLOCK_FRAMES].reshape(-1, blocks, _BLOCK_FRAMES).mean(-1)
    levels = np.stack([group.mean(0) for group in np.array_split(by_block, min(_BAND_GROUPS, len(by_block)))])
    (loud,) = np.nonzero((levels - np.quantile(levels, 0.2, 1, keepdims=True) > _RISE).any(0))
    return (int(loud[0]) * _BLOCK_FRAMES * HOP, int(loud[-1] + 1) * _BLOCK_FRAMES * HOP) if len(loud) else None


def last_pause(samples: Samples) -> int | None:
    """Where to end a window so that no word is cut: in a pause near its end, if there is one."""
    frames = len(samples) // HOP
    if frames < 3 * _PAUSE_FRAMES:
        return None
    power = samples[: frames * HOP].reshape(frames, HOP).var(-1)
    levels = 10 * np.log10(np.convolve(power, np.ones(_PAUSE_FRAMES), "valid") + 1e-12)
    levels, middles = levels - np.quantile(levels, 0.8), (np.arange(len(levels)) + _PAUSE_FRAMES // 2) * HOP
    # Without some padding after it, Whisper takes the last phrase for a cut one, and leaves it out.
    fitting = (levels < _QUIET) & (middles > 0.6 * len(samples)) & (middles < 0.95 * len(samples))
    costs = np.maximum(levels, _SILENT) - _DECIBELS_A_SECOND * middles / RATE
    return int(middles[fitting][costs[fitting].argmin()]) if fitting.any() else None
