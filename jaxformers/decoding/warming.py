"""Compiling ahead all that a shared engine will run. Nothing is computed, so no cache is allocated."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxformers.batching.packing import usual_batches
from jaxformers.decoding import loop
from jaxformers.decoding.batch import Batch
from jaxformers.decoding.engine import Engine
from jaxformers.decoding.logprobs import USUAL_ALTERNATIVES
from jaxformers.decoding.options import Options
from jaxformers.decoding.prompts import chunk_sizes, run_chunk, run_packed
from jaxformers.decoding.shapes import Shape
from jaxformers.decoding.stopping import Spellings
from jaxformers.layers.cache import resized, written, zeros
from jaxformers.layers.sharding import axis_size
from jaxformers.models.forward import cache_layout
from jaxformers.models.placement import own_mesh

_USUAL_BIASES = 512


def warm_up(engine: Engine, defaults: Options, longest: int, spellings: Spellings | None) -> None:
    """From here on the engine keeps to coarse shapes, and to one program for every usual option."""
    engine.shapes.is_coarse, engine.spellings = True, spellings
    engine.usual = dataclasses.replace(
        defaults,
        do_sample=True,
        presence_penalty=1,
        logprobs=USUAL_ALTERNATIVES,
        sequence_bias=(*defaults.sequence_bias, *(((token,), 0.0) for token in range(_USUAL_BIASES))),
        stop_strings=defaults.stop_strings or (() if spellings is None else (".",)),
    )
    # XLA compiles on other threads while this one traces.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool, own_mesh(engine.model):
        for compiling in [pool.submit(lowered.compile) for lowered in _programs(engine, longest)]:
            compiling.result()


def _programs(engine: Engine, longest: int) -> Iterator[Any]:
    model, shapes, zero = engine.model, list(engine.shapes.usual(longest)), np.int32(0)
    for shape in shapes:
        arguments = Batch(model, engine.flat, 1, engine.usual).idle_arguments(shape, engine.spellings)
        yield loop.advance.lower(*arguments, zero, zero)

    read_whole = max((shape.source_slots for shape in shapes), default=0) or chunk_sizes()[0]
    readings = []
    for packed in usual_batches(model.config.max_length, read_whole, shards=axis_size(model.mesh, "data")):
        if packed.ids.size <= read_whole * axis_size(model.mesh, "data"):
            readings.append(packed.ids.shape)
            yield run_packed.lower(engine.flat, packed, {})
    reader_slots = {shape.capacity for shape in shapes if not shape.source_slots}
    for slots, size in itertools.product(reader_slots, chunk_sizes()):
        yield run_chunk.lower(
            engine.flat, cache_layout(model, 1, slots), np.zeros((1, min(size, slots)), np.int32), zero
        )
    yield from _copies(engine, shapes, [*readings, *((1, slots) for slots in reader_slots)], longest)


def _copies(engine: Engine, shapes: list[Shape], readings: list[tuple[int, int]], longest: int) -> Iterator[Any]:
    """The small programs that make and move one layer's keys and values."""

    def layer(lines: int, slots: int) -> Any:
        return cache_layout(engine.model, lines, slots)[0]

    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.int32)

    batches = {(shape.lines, shape.capacity) for shape in shapes}
    prefixes = {(1, engine.shapes.prefix_slots(length)) for length in range(1, longest + 1)}
    for old, (lines, slots) in itertools.product(batches | prefixes, batches | prefixes):
        if old in batches or (lines, slots) in readings:
            yield resized.lower(layer(*old), integers(lines), slots, 1)
    for batch, read in itertools.product(batches, readings):
        yield written.lower(layer(*batch), integers(*read), integers(*read), layer(*read))
    for size in batches | {(1, slots) for _, slots in batches}:
        keys = layer(*size).keys
        yield zeros.lower(keys.shape, keys.dtype)
