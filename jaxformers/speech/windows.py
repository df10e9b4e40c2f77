"""Moving a window along a recording of any length, and telling where in it something happens."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jaxformers.media.audio import Samples
from jaxformers.media.log_mel import HOP

_BLOCK_FRAMES, _BAND_GROUPS = 10, 8
_RISE = 7 / 40  # 7 dB, in the features' unit. Steady noise stays within 5.
_EDGE_FRAMES = 2  # These reach past the sound, and hold the click of its edge.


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


def first_sound(features: Float[np.ndarray, "bands frames"], samples: int) -> int | None:
    """The first sample at which some band rises above its usual level. None for silence, a hum or steady noise.

    Whisper tends to hear a word in those, with too much confidence for its own rule to drop it.
    """
    blocks = (samples // HOP - 2 * _EDGE_FRAMES) // _BLOCK_FRAMES
    if blocks < 2:
        return None
    by_block = features[:, _EDGE_FRAMES:][:, : blocks * _BLOCK_FRAMES].reshape(-1, blocks, _BLOCK_FRAMES).mean(-1)
    levels = np.stack([group.mean(0) for group in np.array_split(by_block, min(_BAND_GROUPS, len(by_block)))])
    (loud,) = np.nonzero((levels - np.quantile(levels, 0.2, 1, keepdims=True) > _RISE).any(0))
    return int(loud[0]) * _BLOCK_FRAMES * HOP if len(loud) else None
