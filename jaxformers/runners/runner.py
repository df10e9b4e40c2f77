"""What all runners share: a model flattened once, a tokenizer, and the way from inputs to rows."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.batching.packing import Packed, usual_batches
from jaxformers.batching.rows import Rows, make_rows, refuse_padding
from jaxformers.batching.running import prefetch, run_rows
from jaxformers.batching.shared_batches import SharedBatches
from jaxformers.batching.sharing import Cancelled
from jaxformers.checkpoints.reading.loading import dtype_name, open_checkpoint, read_model, with_dtype
from jaxformers.errors import CheckpointError, InputError, TextsCut, TextTooLong, check_integer, warn_caller
from jaxformers.hub.sources import Source, open_source
from jaxformers.layers.sharding import axis_size
from jaxformers.media.images import is_image
from jaxformers.models.embedding import recipe_of
from jaxformers.models.forward import run
from jaxformers.models.model import Model, image_tower
from jaxformers.models.parts import argument_of
from jaxformers.models.placement import own_mesh, with_mesh
from jaxformers.models.weights import copy_model
from jaxformers.programs.program import Preparation, Program, compile_all
from jaxformers.programs.signatures import FlatModel
from jaxformers.progress import progress
from jaxformers.runners.images import ImageReader
from jaxformers.runners.inputs import Pair, in_chunks, texts_or_rows, types_of
from jaxformers.text.loading import has_tokenizer, load_tokenizer, tokenizer_files, tokenizer_from
from jaxformers.text.tokenizer import Tokenizer, codec_of

_RUNNERS = {
    "embedding": "jf.Embedder",
    "causal-lm": "jf.Generator",
    "seq2seq-lm": "jf.Generator",
    "masked-lm": "jf.MaskFiller",
    "sequence-classification": "jf.Classifier",
    "image-classification": "jf.Classifier",
    "token-classification": "jf.Tagger",
    "question-answering": "jf.Answerer",
}
_READERS = {
    "input_ids": ("text", "a Whisper model, or a runner for text"),
    "input_features": ("sound", "jf.Transcriber"),
    "pixel_values": ("images", "jf.Embedder or jf.Classifier"),
}

_WITH_A_MASK = (
    'Pass the tokenizer\'s whole result, not only its "input_ids". If every id is real, say so with an '
    '"attention_mask" of ones in such a dict.'
)
CHARACTERS_A_TOKEN = 64
"""Far above the average of any vocabulary."""
WARM_TOKENS = 2048
"""`warm_up` compiles for rows and texts of up to this length."""


R = TypeVar("R", bound="Runner")


def _nothing(*given: object) -> bool:
    return False


class Client(NamedTuple):
    """Whom a runner works for. The defaults are for the user's own program."""

    is_gone: Callable[[], bool] = _nothing
    on_read: Callable[[list[int]], object] = _nothing
    """Told how many tokens each row of input has."""
    cuts_texts: bool = True
    """Otherwise a text past the model's limit is an error."""
    is_remote: bool = False


class Runner:
    """Any number of threads can share a runner. Calls that they make at once are batched together."""

    _head: ClassVar[str | None] = None
    _reads: ClassVar[tuple[str, ...]] = ("input_ids",)
    _cuts_nothing: ClassVar[bool] = False
    """Whether `max_length` stands in for the model's own limit, rather than saying where texts are cut."""

    def __init__(
        self,
        source_or_model: Source | Model,
        *,
        tokenizer: Tokenizer | Source | None = None,
        dtype: str | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
        max_length: int | None = None,
    ) -> None:
        if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
            tokenizer = load_tokenizer(tokenizer)
        self._tokenizer = tokenizer
        self._tokenizer_problem: str | None = None
        if isinstance(source_or_model, Model):
            if revision is not None:
                raise InputError(f"revision={revision!r} is for Hub names, but this model is loaded already.")
            model, name, checkpoint = source_or_model, "This model", None
        else:
            name = str(source_or_model)
            dtype, checkpoint = dtype_name(dtype), open_checkpoint(open_source(source_or_model, revision))
            bare = None if checkpoint.config.decoder_start_token_id is None else "encoder"
            # Calibration comes further down, with the runner's tokenizer.
            model = read_model(checkpoint, bare if self._head is None else "auto", dtype, mesh=mesh)
            if tokenizer is None and checkpoint.config.vocab_size:
                self._read_tokenizer(source_or_model, revision)
        if (argument := argument_of(model)) not in self._reads:
            kind, runners = _READERS[argument]
            raise InputError(f"{name} reads {kind}, which jf.{type(self).__name__} does not take. Use {runners}.")
        model = self._adapted(model)
        self._check_head(model, name)
        if max_length is not None:
            max_length = check_integer("max_length", max_length, 1, model.config.max_length)
        self._max_length = max_length
        self._use(with_dtype(model, dtype, lambda: self.tokenizer, checkpoint), mesh)
        self._client = Client()

    def _use(self, model: Model, mesh: Mesh | None) -> None:
        whole = own = with_mesh(model, mesh)
        if self._max_length is not None and self._cuts_nothing:
            own, positions = copy_model(whole), self._max_length + model.config.first_position
            own.config = dataclasses.replace(model.config, max_position_embeddings=positions)
        if own.mesh and own.mesh.is_multi_process:
            raise InputError("A runner's mesh must hold this process's devices only: use jax.local_devices().")
        self._model, self._whole_model, self._flat, self._batches = own, whole, FlatModel.of(own), SharedBatches()
        self._images = ImageReader(own) if argument_of(image_tower(own)) == "pixel_values" else None

    @property
    def model(self) -> Model:
        """The model that runs, in the runner's dtype and on its mesh."""
        return self._whole_model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that was given, or else the one beside the weights or an adapter's base, if any."""
        if self._tokenizer_problem is not None:
            raise CheckpointError(self._tokenizer_problem)
        return self._tokenizer

    def _read_tokenizer(self, source: Source, revision: str | None) -> None:
        """Now, since the files may change later. One that cannot be read is no obstacle to a caller with ids."""
        try:
            files = tokenizer_files(source, revision)
            self._tokenizer = tokenizer_from(files) if has_tokenizer(files) else None
        except CheckpointError as error:
            self._tokenizer_problem = str(error)

    def warm_up(self) -> None:
        """Compile now what calls with the default options would stop to compile, for up to 2,048 tokens a row."""
        limit, shards = self._model.config.max_length, axis_size(self._model.mesh, "data")
        longest = min(token_limit(self), WARM_TOKENS)
        preparations = list(self._images.preparations()) if self._images else []
        for call, is_paired in self._usual_programs() if self._model.config.vocab_size else ():
            has_types = is_paired and self._model.config.type_vocab_size > 1
            for packed in usual_batches(limit, longest, shards=shards, has_types=has_types):
                preparations.append(
                    functools.partial(cast(Program, call.func).prepare, *call.args, packed, **call.keywords)
                )
        self._compile(preparations)

    def _compile(self, preparations: Iterable[Preparation]) -> None:
        with own_mesh(self._model):
            compile_all(list(preparations))

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        """Each with whether its rows come with segment ids."""
        raise NotImplementedError

    def _adapted(self, model: Model) -> Model:
        """A runner's chance to change the model before its head is checked."""
        return model

    def _check_head(self, model: Model, name: str) -> None:
        if self._head in (None, model.head_name) or (self._head, model.head_name) == ("causal-lm", "seq2seq-lm"):
            return
        has = f"the {model.head_name!r} head" if model.head_name else "no head"
        fits = f"{_RUNNERS[model.head_name]}, or " if model.head_name in _RUNNERS else ""
        if model.head_name == "sequence-classification" and len(model.config.labels) == 1:
            fits = f"jf.Reranker, {fits}"
        raise InputError(
            f"{name} has {has}, but jf.{type(self).__name__} needs the {self._head!r} head. "
            f"It fits {fits}jf.Encoder for pooled hidden states."
            + (' Or give pooling=, such as "mean".' if self._head == "embedding" else "")
        )

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("This runner has no tokenizer, so it takes token ids only. Pass tokenizer= for text.")
        return self.tokenizer

    @property
    def _limit(self) -> int:
        """The most tokens in a row: the caller's or recipe's, or else the lower of the model's and the tokenizer's."""
        if self._max_length is not None:
            return self._max_length
        recipe = None if self._head is None else recipe_of(self._model.head)
        if recipe is not None and recipe.max_length:
            return recipe.max_length
        limit = self._model.config.max_length
        return limit if self.tokenizer is None else min(limit, self.tokenizer.max_length or limit)

    def _pair_rows(self, ids: Sequence[Any], types: Sequence[Any] | None) -> Rows:
        """Some checkpoints with no second segment come with BERT's tokenizer, which marks one all the same."""
        config = self._model.config
        return make_rows(config, ids, types if config.type_vocab_size > 1 else None)

    def _inputs(self, given: Any) -> tuple[list[Any], bool]:
        """Texts and rows of real ids, and whether only one was given."""
        if is_image(given[0] if isinstance(given, list) and given else given):
            raise InputError("This model reads texts, and not images or other files. For images, use one such as CLIP.")
        inputs, single = texts_or_rows(given)
        if not (isinstance(given, Mapping) and given.get("attention_mask") is not None):
            refuse_padding(inputs, self._model.config, self._tokenizer, _WITH_A_MASK)
        return inputs, single

    def _refuse_far_too_long(self, inputs: Sequence[Any]) -> None:
        """For methods that cut nothing: spare the time of tokenizing megabytes that cannot fit."""
        limit = self._model.config.max_length
        sample = CHARACTERS_A_TOKEN * limit
        for index, text in enumerate(inputs):
            # Cutting a text changes only the tokens near the cut, so twice the limit leaves no doubt.
            if (
                isinstance(text, str)
                and len(text) > 4 * sample
                and len(self._require_tokenizer().encode(text[:sample])) > 2 * limit
            ):
                raise TextTooLong(
                    f"Text {index} has {len(text):,} characters, far past the model's limit of {limit} tokens. "
                    "Shorten it, or cut it into windows."
                )

    def _to_ids(self, inputs: Sequence[Any], max_length: int | None = None) -> tuple[list[Any], int]:
        """Tokenize the texts among `inputs`. Also returns how many were cut to `max_length`."""
        places = [index for index, item in enumerate(inputs) if isinstance(item, str)]
        if not places:
            return list(inputs), 0
        encoded = codec_of(self._require_tokenizer()).encode_rows([inputs[i] for i in places], max_length=max_length)
        rows = list(inputs)
        for place, ids in zip(places, encoded.ids, strict=True):
            rows[place] = ids
        return rows, encoded.truncated

    def _progress(self, total: int) -> contextlib.AbstractContextManager[Callable[[int], object]]:
        return progress(total, is_quiet=self._client.is_remote)

    def _run_rows(
        self,
        program: functools.partial,
        rows: Rows,
        *,
        per_token: bool,
        advance: Callable[[int], object] | None = None,
    ) -> list[np.ndarray]:
        client, limit, shards = self._client, self._model.config.max_length, axis_size(self._model.mesh, "data")

        def run_some(rows: Rows, advance: Callable[[int], object] | None = None) -> list[np.ndarray]:
            with own_mesh(self._model):
                return run_rows(program, rows, limit, per_token=per_token, shards=shards, advance=advance)

        def after_batch(count: int) -> None:
            if client.is_gone():
                raise Cancelled
            if advance is not None:
                advance(count)

        client.on_read(rows.lengths.tolist())
        if not self._batches.would_gain(rows):
            return run_some(rows, after_batch)
        results = self._batches.run(program, rows, run_some, client.is_gone)
        after_batch(len(results))
        return results

    def _run_inputs(
        self,
        program: functools.partial,
        inputs: Sequence[Any],
        *,
        truncation: str = "longest_first",
        most_rows: int | None = None,
    ) -> Iterator[np.ndarray]:
        """Each input's result, in order, cutting texts to the limit and saying how many were cut.

        The inputs are texts and lists of ids, or else all are `Pair`s. `most_rows` bounds the results in memory.
        """
        limit = self._limit

        def prepare(chunk: list[Any]) -> tuple[Rows, int]:
            if isinstance(chunk[0], Pair):
                firsts, seconds = [pair.first for pair in chunk], [pair.second for pair in chunk]
                encoded = codec_of(self._require_tokenizer()).encode_rows(
                    firsts, seconds, max_length=limit, truncation=truncation
                )
                return self._pair_rows(encoded.ids, encoded.types), encoded.truncated
            ids, cut = self._to_ids(chunk, limit)
            return self._pair_rows(ids, types_of(ids)), cut

        truncated = 0
        with self._progress(len(inputs)) as advance:
            for rows, cut in prefetch(prepare, in_chunks(inputs, most_rows)):
                self._check_cut(cut)
                truncated += cut
                yield from self._run_rows(program, rows, per_token=False, advance=advance)
        if truncated:
            warn_caller(TextsCut(truncated, limit))

    def _check_cut(self, count: int, limit: int | None = None) -> None:
        if count and not self._client.cuts_texts:
            raise TextTooLong(
                f"A text is past the model's limit of {limit or self._limit} tokens. "
                "Shorten it, or start the server with --truncate."
            )


def for_client(runner: R, client: Client) -> R:
    """The same runner, with its model and its batches, working for a server's client."""
    view = copy.copy(runner)
    view._client = client
    return view


def client_of(runner: Runner) -> Client:
    return runner._client


def token_limit(runner: Runner) -> int:
    """Where a runner cuts a text, or the window of one that cuts nothing."""
    return runner._model.config.max_length if runner._cuts_nothing else runner._limit


@Program
def head_outputs(flat: FlatModel, packed: Packed, *, names: tuple[str, ...] = ("logits",)) -> Array:
    """One of the head's outputs, or several along a last axis."""
    outputs = run(flat.model, packed.tokens(), reads_hidden=False, skips_padding=True).outputs
    return outputs[names[0]] if len(names) == 1 else jnp.stack([outputs[name] for name in names], -1)
