"""Whisper's features: the logarithm of a mel spectrogram."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformers.media.audio import RATE
from jaxformers.programs.program import Program

HOP, WINDOW = 160, 400
"""In samples: from one frame to the next, and the length of each."""
_DECADES = 8


@Program
def log_mel(samples: Float[Array, "batch samples"], *, bands: int) -> Float[Array, "batch bands frames"]:
    """Each clip has a floor of its own, 80 dB under its loudest point."""
    frames, padded = samples.shape[1] // HOP, jnp.pad(samples, ((0, 0), (WINDOW // 2, WINDOW // 2)), "reflect")
    # A frame is two hops and a half, so slices serve where an index would need a gather.
    hops = jnp.pad(padded, ((0, 0), (0, -padded.shape[1] % HOP))).reshape(len(samples), -1, HOP)
    framed = jnp.concatenate([hops[:, start : start + frames] for start in range(3)], -1)[..., :WINDOW]
    spectrum = jnp.fft.rfft(framed * np.hanning(WINDOW + 1)[None, None, :-1].astype(np.float32))
    power = jnp.square(spectrum.real) + jnp.square(spectrum.imag)
    mel = jnp.einsum("mk,bfk->bmf", _filters(bands), power, precision=jax.lax.Precision.HIGHEST)
    levels = jnp.log10(jnp.maximum(mel, 1e-10))
    return (jnp.maximum(levels, levels.max((1, 2), keepdims=True) - _DECADES) + 4) / 4


def _filters(bands: int) -> Float[np.ndarray, "bands frequencies"]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))[:, None]
    hertz, low, peak, high = np.fft.rfftfreq(WINDOW, 1 / RATE), edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)
