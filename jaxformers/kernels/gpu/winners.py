"""The back ends that `jaxformers tune` found right and fastest on this card, as the user's cache keeps them."""

import functools
import json
from pathlib import Path

import jax
import jaxlib

from jaxformers.cache import fingerprints
from jaxformers.cache.folder import user_cache
from jaxformers.cache.private_files import read_private, write_private
from jaxformers.kernels.gpu import cards


def winners() -> dict[str, str]:
    """For each of `cards.KERNELS`: "pallas", "cudnn" or "xla". Empty unless this card and software have been tuned."""
    return _read(record_file())


def record_file() -> Path | None:
    """Another card, library or version of the kernels has another file, so a stale record is never found."""
    if (card := cards.card()) is None or (cache := user_cache()) is None:
        return None
    libraries = (jax.__version__, jaxlib.__version__, jax.local_devices()[0].client.platform_version)
    return cache.entry("tuning", card, libraries, fingerprints.package())


def store(file: Path, chosen: dict[str, str]) -> None:
    write_private(file, json.dumps(chosen).encode())
    _read.cache_clear()


@functools.cache  # What one program was traced with must hold for the next, even if another process tunes meanwhile.
def _read(file: Path | None) -> dict[str, str]:
    content = None if file is None else read_private(file)
    return {} if content is None else json.loads(content)
