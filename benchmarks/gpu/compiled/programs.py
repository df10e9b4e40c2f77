"""The programs that the runners run, for models of real sizes that have shapes in place of weights."""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from benchmarks.gpu.compiled.hlo import Traffic, traffic
from benchmarks.gpu.compiled.target import Compiled, compile_for_h100
from benchmarks.gpu.shapes import shapes_of
from jaxformers.batching.packing import Packed
from jaxformers.decoding.model_runner import ModelRunner
from jaxformers.decoding.multi_step import decode, empty_loop
from jaxformers.decoding.pool import Pool
from jaxformers.decoding.step import step
from jaxformers.kernels.pages import PAGE_TOKENS
from jaxformers.models.forward import run
from jaxformers.models.model import Model, encoder_of
from jaxformers.models.weights import named_weights
from jaxformers.programs.signatures import FlatModel

CONTEXT = 512
"""Tokens in the cache for each sequence, and in each line of an encoder's batch."""
_CACHE_BYTES = 16 * 10**9

_QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
_QWEN3 |= {"head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True, "max_position_embeddings": 40960}
_LLAMA3 = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA3 |= {"vocab_size": 128256, "tie_word_embeddings": False, "max_position_embeddings": 8192}
_T5 = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "decoder_start_token_id": 0}


class Shape(NamedTuple):
    model_type: str
    head: str | None
    layers: int
    config: dict[str, Any]


SHAPES = {
    "bert-base": Shape("bert", None, 12, {}),
    "gpt2": Shape("gpt2", "causal-lm", 12, {}),
    "qwen3-0.6b": Shape("qwen3", "causal-lm", 28, _QWEN3),
    "llama3-8b": Shape("llama", "causal-lm", 32, _LLAMA3),
    "t5-base": Shape("t5", "seq2seq-lm", 12, _T5),
}


class Work(NamedTuple):
    model: str
    kind: Literal["decoding", "looping", "prefilling", "encoding"]
    rows: int
    """Sequences that each decode one token, or that are run whole. The loop is a beam search, with its sampling."""
    dtype: str

    @property
    def tokens(self) -> int:
        return self.rows * (1 if self.kind in ("decoding", "looping") else CONTEXT)

    def __str__(self) -> str:
        return f"{self.model}, {self.kind} {self.rows}" + ("" if self.tokens == self.rows else f"x{CONTEXT}")


class Program(NamedTuple):
    compiled: Compiled
    traffic: Traffic
    least_bytes: int
    """The weights that it must read whole, the cache in use and, but for decoding, each layer's input and output."""


def model_of(name: str, dtype: str, implementation: Any, layers: int) -> Model:
    shape = SHAPES[name]
    depth = {{"t5": "num_layers", "gpt2": "n_layer"}.get(shape.model_type, "num_hidden_layers"): layers}
    return shapes_of(shape.model_type, shape.head, dtype, implementation, **shape.config, **depth)


def compile_program(work: Work, implementation: Any, layers: int) -> Program:
    model = model_of(work.model, work.dtype, implementation, layers)
    leaves = jax.tree.leaves(_weights_read(model, work.kind != "encoding"))
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in leaves]
    matrices = {(leaf.size, size) for leaf, size in zip(leaves, sizes, strict=True) if leaf.ndim in (2, 5)}
    states = 2 * layers * work.tokens * model.config.hidden_size * 4 * (work.tokens > work.rows)
    if work.kind == "encoding":
        ids = jax.ShapeDtypeStruct((work.rows, CONTEXT), np.int32)
        compiled = compile_for_h100(_encode, encoder_of(model), Packed(ids, ids, ids, ids, None))
        return Program(compiled, traffic(compiled.hlo, matrices, -1, 0), sum(sizes) + states)

    flat, pool = FlatModel.of(model), Pool(model, _CACHE_BYTES * layers // SHAPES[work.model].layers)
    inputs, _ = ModelRunner(model, flat, pool)._flat_inputs([[]], work.tokens)
    program, loop = (decode, [empty_loop(model, work.rows, has_beams=True)]) if work.kind == "looping" else (step, [])
    inputs = inputs if loop else inputs._replace(drawn=np.zeros(pool.limits.sequences, np.int32))
    compiled = compile_for_h100(program.jitted, flat, pool.layout(), inputs, *loop, {}, spelled_out=False)
    in_use = work.rows * CONTEXT // PAGE_TOKENS * (1 if model.decoder is None else 2) * pool.page_bytes
    found = traffic(compiled.hlo, matrices, pool.layout().pages.stored.size, in_use)
    return Program(compiled, found, sum(sizes) + in_use + states)


@jax.jit
def _encode(model: Model, packed: Packed) -> Any:
    return run(model, packed.tokens(), select="mean").selected


def _weights_read(model: Model, decodes: bool) -> list[Any]:
    """Of a table only a few rows are read, unless the head multiplies by it."""
    weights = {path: weight.get_value() for path, weight in named_weights(model).items()}
    stack = "decoder" if decodes and model.decoder is not None else "backbone"
    read = [one for path, one in weights.items() if path.startswith(f"{stack}.blocks.") and ".kv." not in path]
    if not decodes:
        return read
    return read + (
        [one for path, one in weights.items() if path.startswith("head.")] or [weights["backbone.words.weight"]]
    )
