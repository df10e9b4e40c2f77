"""A model: a backbone, perhaps a head, and a frozen config."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx import reprlib
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxformers.errors import InputError, check_integer
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.layers.cache import Cache
from jaxformers.layers.context import Hook, Watch
from jaxformers.layers.specs import AttentionSpec
from jaxformers.layers.tokens import Tokens
from jaxformers.models.embedding import unit_length
from jaxformers.models.forward import empty_cache, last_stack, run
from jaxformers.models.heads import zero_padding
from jaxformers.models.inputs import Inputs, check_call, to_tokens
from jaxformers.models.parts import Parts, telling_matrix
from jaxformers.models.summary import summarize
from jaxformers.programs.program import Program, is_eager
from jaxformers.programs.signatures import FlatModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """What a model returns: float32 whatever its dtype, zero at masked positions, None where absent.

    >>> out = jf.load("sentence-transformers/all-MiniLM-L6-v2")([[101, 7592, 102]])
    >>> out.last_hidden_state.shape, out.logits
    ((1, 3, 384), None)
    """

    last_hidden_state: Float[Array, "batch length width"]
    pooler_output: Float[Array, "batch width"] | None = None
    logits: Float[Array, "batch *length classes"] | None = None
    embedding: Float[Array, "batch features"] | None = None
    start_logits: Float[Array, "batch length"] | None = None
    end_logits: Float[Array, "batch length"] | None = None
    hidden_states: tuple[Float[Array, "batch length width"], ...] | None = None
    attentions: tuple[Float[Array, "batch heads length keys"], ...] | None = None
    cache: Cache | None = None
    encoder_last_hidden_state: Float[Array, "batch source width"] | None = None
    """Set for an encoder-decoder, whose other states and attentions are the decoder's."""


class Model(Parts):
    """A pytree of weights that is also a pure function. Get one from `jf.load`.

    Give it to `jax.jit` as an argument. A closure over it works too, but copies the weights into the
    compiled program, which is slow to build.

    Attributes:
        config: Its sizes and labels, under BERT's names. `config.to_dict()` has the checkpoint's own.
        head_name: Such as "causal-lm", or None for a backbone alone.
        implementation, mesh: As given to `jf.load`.
        vision: A whole CLIP's image tower, which is a model too. Otherwise None.
        backbone, decoder, head: The inner modules, which may change between releases.

    >>> model = jf.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> jax.jit(lambda model, ids: model(ids).embedding)(model, np.array([[101, 7592, 102]])).shape
    (1, 384)
    """

    @property
    def dtype(self) -> str:
        """The type of the weight matrices. An int4 model keeps some of them in int8."""
        dtype = str(telling_matrix(self).dtype)
        weights = jax.tree.leaves(self, lambda node: type(node) is Int4Matrix) if dtype == "int8" else ()
        return "int4" if Int4Matrix in map(type, weights) else dtype

    def __repr__(self) -> str:
        return summarize(self)

    __str__ = __repr__

    def __nnx_repr__(self) -> Iterator[Any]:
        """Inside a user's own module, too, a model shows no weights."""
        yield reprlib.Object(type=repr(self), start="", end="")

    def __call__(
        self,
        input_ids: Int[ArrayLike, "batch length"] | None = None,
        attention_mask: Shaped[ArrayLike, "batch length"] | None = None,
        token_type_ids: Int[ArrayLike, "batch length"] | None = None,
        position_ids: Int[ArrayLike, "batch length"] | None = None,
        *,
        inputs_embeds: Float[ArrayLike, "batch length width"] | None = None,
        input_features: Float[ArrayLike, "batch bands frames"] | None = None,
        pixel_values: Float[ArrayLike, "batch channels y x"] | None = None,
        decoder_input_ids: Int[ArrayLike, "batch target"] | None = None,
        decoder_attention_mask: Shaped[ArrayLike, "batch target"] | None = None,
        cache: Cache | None = None,
        key: Array | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Output:
        """Run a padded batch, or one row without the batch axis. `key` turns dropout on.

        An id or position out of range raises. Under `jit`, where it cannot, its row comes out as NaN.
        Given both texts and images, CLIP returns the images' outputs, with `logits` of [images, texts].

        >>> model = jf.load("sentence-transformers/all-MiniLM-L6-v2")
        >>> model([[101, 7592, 102]], attention_mask=[[1, 1, 1]]).embedding.shape
        (1, 384)
        """
        texts, model = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds), self
        if pixel_values is not None and self.vision is not None:
            model = image_tower(self)
            if input_ids is not None:
                options: Any = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
                # The image tower refuses these, as a call of it alone would.
                options |= {"inputs_embeds": inputs_embeds, "input_features": input_features, "cache": cache}
                options |= {"decoder_input_ids": decoder_input_ids, "decoder_attention_mask": decoder_attention_mask}
                images = model(pixel_values=pixel_values, key=key, **options)
                embedded = self(input_ids, attention_mask, token_type_ids, position_ids, key=key).embedding
                return dataclasses.replace(images, logits=matching_logits(self, images.embedding, embedded))
        if cache is not None:
            model._require_decoder()
        media = {"input_features": input_features, "pixel_values": pixel_values}
        inputs, one_row = check_call(model, texts, media, (decoder_input_ids, decoder_attention_mask), cache)
        wanted = Wanted(bool(output_hidden_states), bool(output_attentions), one_row)
        # Spelled out, attention is slow to compile. In stages, one block's program serves the others.
        if wanted.attentions and is_eager():
            return _call(model, inputs, cache, key, wanted)
        return _compiled(FlatModel.of(model), inputs, cache, key, wanted=wanted)

    def init_cache(self, batch: int, length: int) -> Cache:
        """An empty cache for `batch` rows of up to `length` real tokens. Pass it in, and take `out.cache`.

        >>> model = jf.load("distilbert/distilgpt2")
        >>> out = model([[464]], cache=model.init_cache(batch=1, length=16))
        >>> model([[3616]], cache=out.cache).logits.shape
        (1, 1, 50257)
        """
        self._require_decoder()
        batch = check_integer("batch", batch, 1)
        length = check_integer("length", length, 1, self.config.max_length)
        return Cache(empty_cache(self, batch, length), jnp.zeros(batch, jnp.int32))

    def _require_decoder(self) -> None:
        if self.decoder is not None:
            raise InputError("A call of an encoder-decoder takes no cache. jf.Generator keeps one of its own.")
        if not self.backbone.spec.causal:
            raise InputError(f"A {self.config.model_type} model has no cache: only decoders have one.")


def encoder_of(model: Model) -> Model:
    """An encoder-decoder's first half, or else the model as it is."""
    if model.decoder is None:
        return model
    return Model(model.config, model.backbone, "encoder", None, model.implementation, model.mesh)


def image_tower(model: Model) -> Model:
    """The part that reads images: CLIP's second tower, or else the model as it is."""
    if (tower := model.vision) is None:
        return model
    if (tower.implementation, tower.mesh) != (model.implementation, model.mesh):
        tower = jax.tree.map(lambda leaf: leaf, tower)
        tower.implementation, tower.mesh = model.implementation, model.mesh
    return tower


def with_vision(model: Model, tower: Model | None) -> Model:
    """The same modules, with another image tower or none."""
    if model.vision is None and tower is None:
        return model
    changed = jax.tree.map(lambda leaf: leaf, model)
    changed.vision = nnx.static(None) if tower is None else nnx.data(tower)
    return changed


def matching_logits(model: Model, images: Any, texts: Any) -> Float[Array, "*images_by_texts"]:
    """How well each of CLIP's images fits each text, from their embeddings."""
    cosines = jnp.inner(unit_length(images), unit_length(texts), precision=jax.lax.Precision.HIGHEST)
    return jnp.exp(model.vision.head.logit_scale.get_value()[0]) * cosines


class Wanted(NamedTuple):
    hidden_states: bool = False
    attentions: bool = False
    one_row: bool = False
    """Whether the caller gave a row without the batch axis, which its results and its hooks then lack too."""


def run_padded(
    model: Model,
    inputs: Inputs,
    cache: Cache | None = None,
    key: Array | None = None,
    wanted: Wanted = Wanted(),  # noqa: B008
    hooks: Mapping[str, Hook] | None = None,
    compute: str | None = None,
) -> Output:
    """The whole pass over a padded batch that `check_call` has seen. `hooks` go without wanted activations."""
    stack_name, stack = last_stack(model)
    watches: dict[str, Hook] = {}

    def watch(point: str, steps: Iterable[int]) -> list[Watch]:
        named = {f"{stack_name}.blocks.{step}.{point}": Watch() for step in steps}
        watches.update(named)
        return list(named.values())

    steps = range(len(stack.spec.schedule))
    states = watch("input", steps) if wanted.hidden_states else []
    last = watch("output", steps[-1:]) if states and not stack.spec.reports_normed_last else []
    attending = [step for step in steps if isinstance(stack.spec.steps[step].mixer, AttentionSpec)]
    weights = watch("attention.weights", attending) if wanted.attentions else []
    first = to_tokens(model.config, inputs, cache)
    tokens, source = (first, None) if inputs.decoder is None else (to_tokens(model.config, inputs.decoder, None), first)
    layers, one_row = cache.layers if cache else None, wanted.one_row and bool(hooks)
    result = run(
        model, tokens, cache=layers, source=source, key=key, hooks=hooks or watches, one_row=one_row, compute=compute
    )
    output = Output(
        last_hidden_state=result.hidden,
        pooler_output=result.pooled,
        hidden_states=(*(one.value for one in states), last[0].value if last else result.hidden) if states else None,
        attentions=tuple(one.value for one in weights) or None,
        cache=None,
        encoder_last_hidden_state=result.encoded,
        **result.outputs,
    )
    output = _finished(output, tokens, first, one_row=wanted.one_row)
    if cache is None:
        return output
    return dataclasses.replace(output, cache=Cache(result.cache, cache.lengths + inputs.real.sum(-1, dtype=jnp.int32)))


@Program
def _finished(output: Output, tokens: Tokens, source: Tokens, *, one_row: bool) -> Output:
    states, encoded = output.hidden_states, output.encoder_last_hidden_state
    output = dataclasses.replace(
        output,
        last_hidden_state=zero_padding(output.last_hidden_state, tokens),
        hidden_states=None if states is None else tuple(zero_padding(x, tokens) for x in states),
        encoder_last_hidden_state=None if encoded is None else zero_padding(encoded, source),
    )
    return jax.tree.map(lambda x: x[0], output) if one_row else output


def _call(model: Model, inputs: Inputs, cache: Cache | None, key: Array | None, wanted: Wanted) -> Output:
    return with_automatic_axes(functools.partial(run_padded, wanted=wanted), model, inputs, cache, key)


@Program
def _compiled(flat: FlatModel, inputs: Inputs, cache: Cache | None, key: Array | None, *, wanted: Wanted) -> Output:
    return _call(flat.model, inputs, cache, key, wanted)


def with_automatic_axes(function: Callable[..., Any], model: Model, *arguments: Any) -> Any:
    """`function(model, *arguments)`, also where the model's mesh has explicit axes. Results are then replicated."""
    mesh = model.mesh
    if mesh is None or not mesh.explicit_axes:
        return function(model, *arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=P())(model, *arguments)
