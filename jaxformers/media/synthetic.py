"""Made-up pictures and sounds with the statistics of real ones, to calibrate on and to compare models with."""

import numpy as np
from jaxtyping import Float, UInt8

from jaxformers.media.audio import RATE, Samples


def picture(height: int, width: int, seed: int) -> UInt8[np.ndarray, "height width 3"]:
    """Shaded discs of every size that cover each other, with some texture: the dead leaves of Lee et al. (2001)."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:height, :width] / max(height, width)
    tint, image = rng.normal(0, 0.08, 3), np.full((height, width, 3), 0.5)
    smallest = rng.uniform(0.01, 0.06)
    for radius in np.sort(np.minimum(smallest * rng.random(300) ** -0.7, 0.7))[::-1]:
        down, across = y - rng.random(), x - rng.random()
        inside = down**2 + (across * rng.uniform(0.4, 2.5)) ** 2 < radius**2
        shade = (down[inside] * rng.normal() + across[inside] * rng.normal()) * 0.1 / radius
        image[inside] = rng.normal(0.47, 0.22) + tint + rng.normal(0, 0.07, 3) + shade[:, None]
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.01
    texture = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(height, width))) / frequencies, (height, width))
    image += 0.05 * (texture / max(texture.std(), 1e-9))[..., None]
    return np.rint(255 * image.clip(0, 1)).astype(np.uint8)


def babble(length: int, seed: int) -> Samples:
    """Syllables of a buzz or a hiss through three resonances, with pauses, over a room's faint noise."""
    rng, parts, filled = np.random.default_rng(seed), [], 0
    voice = rng.uniform(90, 220)
    while filled < length:
        count = int(rng.uniform(0.06, 0.22) * RATE)
        pitch = voice * np.linspace(rng.uniform(0.85, 1.2), rng.uniform(0.85, 1.2), count)
        is_voiced = rng.random() < 0.7
        source = np.cumsum(pitch / RATE) % 1 - 0.5 if is_voiced else rng.normal(size=count)
        centres = rng.uniform([300, 900, 2300], [800, 2200, 3300]) * (1 if is_voiced else 2)
        sound = np.fft.irfft(np.fft.rfft(source) * _resonances(centres, count), count) * np.hanning(count) ** 0.5
        loudness = rng.uniform(0.02, 0.1) * (1 if is_voiced else 0.3)
        parts += [sound / sound.std() * loudness, np.zeros(int(rng.exponential(0.4) * RATE) * (rng.random() < 0.12))]
        filled += sum(map(len, parts[-2:]))
    return (np.concatenate(parts)[:length] + rng.normal(0, 3e-4, length)).astype(np.float32)


def _resonances(centres: Float[np.ndarray, " formants"], count: int) -> Float[np.ndarray, " frequencies"]:
    return (1 / (1 + ((np.fft.rfftfreq(count, 1 / RATE)[:, None] - centres) / 110) ** 2)).sum(1)
