"""Hidden states of ragged rows, pooled or whole."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.batching.rows import make_rows
from jaxformers.errors import InputError, TextsCut, check_choice, warn_caller
from jaxformers.models.forward import run
from jaxformers.models.model import Model, encoder_of
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.runners.inputs import Batch, Input, types_of
from jaxformers.runners.runner import Runner


class Encoder(Runner):
    """Runs any model's backbone, or an encoder-decoder's encoder, on rows of different lengths.

    >>> encoder = jf.Encoder("sentence-transformers/all-MiniLM-L6-v2")
    >>> [states.shape for states in encoder.encode(["Hello", "Hello world"], pooling=None)]
    [(3, 384), (4, 384)]
    """

    def _adapted(self, model: Model) -> Model:
        return encoder_of(model)

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        return [(functools.partial(_encode, self._flat, pooling="first", use_pooler=False), False)]

    def encode(
        self,
        rows: Sequence[Input] | Batch,
        token_type_ids: Sequence[Sequence[int]] | None = None,
        position_ids: Sequence[Sequence[int]] | None = None,
        *,
        pooling: str | None = "first",
        use_pooler: bool = False,
    ) -> Float[np.ndarray, "rows width"] | list[Float[np.ndarray, "length width"]]:
        """One vector a row, by "first", "last", "mean" or "max" pooling and then, if asked, the pooler.

        With `pooling=None`, a list of each row's hidden states. A row is a text or a list of ids with no
        padding. A tokenizer's whole result may stand for the rows.

        >>> encoder = jf.Encoder("sentence-transformers/all-MiniLM-L6-v2")
        >>> encoder.encode([[101, 7592, 102], [101, 102]], pooling="mean").shape
        (2, 384)
        """
        check_choice("pooling", pooling, ("first", "last", "mean", "max", None))
        config = self._model.config
        if use_pooler and self._model.backbone.pooler is None:
            raise InputError("use_pooler=True, but this checkpoint has no pooler. Leave it False.")
        if use_pooler and pooling is None:
            raise InputError("use_pooler=True needs a pooling to apply it to, but pooling is None.")
        inputs, single = self._inputs(rows)
        if self._max_length is None:
            self._refuse_far_too_long(inputs)
        ids, cut = self._to_ids(inputs, self._max_length)
        if cut:
            warn_caller(TextsCut(cut, self._limit))
        types, positions = (
            [given] if single and given is not None else given for given in (token_type_ids, position_ids)
        )
        checked = make_rows(config, ids, types_of(inputs) if types is None else types, positions)
        if not checked.lengths.all():
            raise InputError(f"Row {checked.lengths.argmin()} is empty. Each row needs at least 1 token.")

        program = functools.partial(_encode, self._flat, pooling=pooling, use_pooler=bool(use_pooler))
        with self._progress(len(ids)) as advance:
            results = self._run_rows(program, checked, per_token=pooling is None, advance=advance)
        if single:
            return results[0]
        return results if pooling is None else np.array(results, np.float32).reshape(-1, config.hidden_size)


@Program
def _encode(flat: FlatModel, packed: Packed, *, pooling: str | None, use_pooler: bool) -> Array | None:
    result = run(flat.model, packed.tokens(), select=pooling, reads_hidden=pooling is None, skips_padding=True)
    if pooling is None:
        return result.hidden
    return result.pooled if use_pooler and result.pooled is not None else result.selected
