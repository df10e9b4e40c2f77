"""ColBERT's rows: a marker after the start token, mask tokens that fill a query, and tokens that give no vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.batching.rows import Rows, make_rows, ranks
from jaxformers.errors import CheckpointError
from jaxformers.models.embedding import Colbert, without_last_scaling
from jaxformers.models.forward import run
from jaxformers.models.model import Model
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.text.codec import Codec


def marked_ids(codec: Codec, texts: list[str], prompt: str, limit: int) -> tuple[list[list[int]], int]:
    """With how many were cut. A marker such as "[unused0]" is in the vocabulary, but a tokenizer would split it."""
    marker = next((one for one in (prompt, *prompt.split()[:1]) if codec.token_id(one) is not None), "")
    ids = [codec.pipeline.vocab[marker]] if marker else []
    if codec.bare_ids([marker]) == [ids]:
        marker, ids = "", []
    encoded = codec.encode_rows([prompt.replace(marker, "", 1) + text for text in texts], max_length=limit - len(ids))
    start = [slot.text for slot in codec.conventions.single.slots].index(0)
    return [[*row[:start], *ids, *row[start:]] for row in encoded.ids], encoded.truncated


def query_rows(model: Model, colbert: Colbert, codec: Codec, ids: Sequence[Any]) -> Rows:
    """Their `types` mark the tokens that none may attend to."""
    if colbert.expanded_length is None:
        return make_rows(model.config, ids)
    roles = codec.conventions.role_ids
    filler = codec.token_id(colbert.expansion_token) if colbert.expansion_token else roles.get("mask", roles.get("eos"))
    if filler is None or codec.conventions.pads_left:
        raise CheckpointError("query_expansion needs a tokenizer that has its token, and that pads on the right.")
    if model.backbone.distances is not None and not colbert.attends_to_expansion:
        raise CheckpointError(
            "DeBERTa blanks masked tokens, so its query_expansion is supported only with attend=true."
        )
    rows = make_rows(model.config, [[*row, *[filler] * (colbert.expanded_length - len(row))] for row in ids])
    if colbert.attends_to_expansion:
        return rows
    is_filler = ranks(rows.lengths) >= np.repeat([len(row) for row in ids], rows.lengths)
    return rows._replace(types=is_filler.astype(np.int32))


def skipped_ids(colbert: Colbert, codec: Codec) -> list[int]:
    return [id for id in map(codec.token_id, colbert.skipped) if id is not None]


@Program
def token_vectors(flat: FlatModel, packed: Packed) -> Float[Array, "lines length width"]:
    tokens = packed.tokens()._replace(types=None, unseen=None if packed.types is None else packed.types > 0)
    return run(without_last_scaling(flat.model), tokens, skips_padding=True).outputs["embedding"]
