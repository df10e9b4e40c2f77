"""Whole models in bfloat16 against PyTorch with SDPA, eager and compiled."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxformers as jf
from benchmarks.comparison.workloads import RAGGED
from benchmarks.gpu.models import Pair, hidden_states, random_ids, variant
from benchmarks.gpu.timing import milliseconds, table
from jaxformers.models.model import Model


class Work(NamedTuple):
    model: str
    lengths: list[int]
    new: int = 0
    """How many tokens to generate. With none, the rows are encoded."""

    @property
    def target(self) -> float:
        return 3.0 if self.new else 1.2

    @property
    def options(self) -> dict[str, int]:
        return {"max_new_tokens": self.new, "min_new_tokens": self.new}

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        span = f"{shortest} to {longest}" if shortest < longest else longest
        return f"{len(self.lengths)} x {span} tokens" + (f", {self.new} new" if self.new else "")


_DECODERS = ("gpt2", "llama", "t5")
WORK = [
    *(Work("bert", lengths) for lengths in ([128] * 64, [512] * 16, RAGGED * 16)),
    *(Work(model, [32] * batch, 128) for model in _DECODERS for batch in (1, 32)),
]
TINY_WORK = [Work("bert", [3]), Work("bert", [3, 2]), *(Work(model, [3], 2) for model in _DECODERS)]


def pytorch_rivals(pair: Pair, tiny: bool, work: Work, ids: np.ndarray) -> dict[str, Callable[[], Any]]:
    """There are none if PyTorch cannot use the card. Ragged rows are padded."""
    if pair.pytorch is None:
        return {}
    import torch

    if not tiny and not torch.cuda.is_available():
        return {}
    device = "cpu" if tiny else "cuda"
    eager = copy.deepcopy(pair.pytorch).to(device, torch.bfloat16)
    compiled = copy.deepcopy(eager)
    real = np.arange(ids.shape[1]) < np.array(work.lengths)[:, None]
    inputs = {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(real, device=device).long()}

    @torch.no_grad()
    def run(model: Any, **extra: Any) -> None:
        if work.new:
            model.generate(**inputs, **work.options, **extra, do_sample=False, pad_token_id=0)
        else:
            model(**inputs)
        if not tiny:
            torch.cuda.synchronize()

    # Given a static cache on a card, `generate` compiles its own step.
    extra = {"cache_implementation": "static"} if work.new else {}
    if not work.new:
        # The tiny run traces the model but generates no code, which would take minutes on a CPU.
        compiled.compile(**({"backend": "eager"} if tiny else {"mode": "reduce-overhead"}))
    return {"PyTorch eager": lambda: run(eager), "PyTorch compiled": lambda: run(compiled, **extra)}


def check(pairs: dict[str, Pair], tiny: bool) -> tuple[str, bool]:
    """A section of the report. A missed target is reported, and is no failure."""
    rows, notes = [], []
    for work in (work for work in (TINY_WORK if tiny else WORK) if work.model in pairs):
        pair = pairs[work.model]
        ids = random_ids(pair.ours, len(work.lengths), max(work.lengths))
        rivals = {
            implementation or "default": _ours(variant(pair.ours, "bfloat16", implementation), work, ids)
            for implementation in (None, "pallas")
        }
        if work.new and not tiny:
            rivals["int8"] = _ours(variant(pair.ours, "int8", None), work, ids)
        for rival, run in pytorch_rivals(pair, tiny, work, ids).items():
            try:
                run()
                rivals[rival] = run
            except Exception as error:  # torch.compile needs a toolchain that the machine may lack.
                notes.append(f"{rival} failed on {work.model}: {type(error).__name__}: {str(error)[:200]!r}")
        taken = milliseconds(rivals, 1 if tiny else 3 if work.new else 30)
        theirs = [time for rival, time in taken.items() if rival.startswith("PyTorch")]
        gain = min(theirs) / taken["default"] if theirs else None
        verdict = "not compared" if gain is None else "met" if gain >= work.target else "missed"
        each = [taken.get(rival, "") for rival in ("default", "pallas", "int8", "PyTorch eager", "PyTorch compiled")]
        rows.append([work.model, work, *each, gain or "", f"{work.target}: {verdict}"])
    header = ["Model", "Work", "Default", "Pallas", "In int8", "PyTorch eager", "PyTorch compiled", "Gain", "Target"]
    legend = "Milliseconds in bfloat16. The gain is the default's over PyTorch's best."
    return "\n\n".join([legend, table(header, rows), *notes]), True


def _ours(model: Model, work: Work, ids: np.ndarray) -> Callable[[], Any]:
    rows = [row[:length] for row, length in zip(ids.tolist(), work.lengths, strict=True)]
    if work.new:
        return functools.partial(jf.Generator(model).generate, rows, **work.options)
    if len(set(work.lengths)) > 1:
        return functools.partial(jf.Encoder(model).encode, rows, pooling="mean")
    inputs = jax.device_put((ids, np.ones_like(ids)))
    return lambda: hidden_states(model, *inputs).block_until_ready()
