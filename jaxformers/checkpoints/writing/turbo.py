"""Writing TurboTransformers' `bert.npz`. The module that reads it describes the layout."""

import json
import zipfile
from typing import BinaryIO

import numpy as np

from jaxformers.checkpoints.names import stored_weights
from jaxformers.checkpoints.reading.turbo import PARTS, TRANSPOSED, UNSEEN_IN_SHAPES
from jaxformers.models.model import Model
from jaxformers.models.weights import named_weights


def write_npz(model: Model, stream: BinaryIO) -> None:
    """The backbone in float32, which is all that TurboTransformers reads."""
    weights = named_weights(model)
    with zipfile.ZipFile(stream, "w") as archive:
        for path, stored in stored_weights(model).items():
            if path.startswith("backbone."):
                name = stored.names[0].replace(PARTS[0], "qkv")
                array = np.concatenate(stored.split(np.asarray(weights[path].get_value(), np.float32)))
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    # Turbo's C++ reader takes the memory as it lies.
                    np.save(entry, np.ascontiguousarray(array.T if name.endswith(TRANSPOSED) else array))
        # In the archive's comment, which other readers pass over.
        archive.comment = json.dumps({key: getattr(model.config, key) for key in UNSEEN_IN_SHAPES}).encode()
