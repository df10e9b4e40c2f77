"""BERT-base and GPT-2 with random weights: parity on the card, then speed against PyTorch."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxformers as jf
from benchmarks.gpu.timing import milliseconds, table
from jaxformers.checkpoints.reading.assembly import empty_model, read_config
from jaxformers.models.model import Model
from jaxformers.models.weights import cast, copy_model, named_weights

HAS_PYTORCH = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 300}
VARIANTS = [
    ("float32", None),
    ("float32", "pallas"),
    ("bfloat16", None),
    ("bfloat16", "pallas"),
    ("float16", "pallas"),
    ("int8", None),
]
FLOAT32_ERROR = 1e-3
LEAST_COSINE = {"bfloat16": 0.999, "float16": 0.999, "int8": 0.99}
TARGETS = {"bert": 1.2, "gpt2": 3.0}


class Pair(NamedTuple):
    ours: Model
    pytorch: Any
    """The same weights, on the CPU. None where PyTorch is not installed."""


def build(model_type: str, tiny: bool) -> Pair:
    """The default configs are those of BERT-base and GPT-2."""
    sizes: dict[str, Any] = TINY | {"bos_token_id": 0, "eos_token_id": 0} if tiny else {}
    if HAS_PYTORCH:
        import torch
        import transformers

        torch.manual_seed(0)
        auto = transformers.AutoModelForCausalLM if model_type == "gpt2" else transformers.AutoModel
        theirs = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()
        with torch.no_grad():
            # Biases of zero and scales of one would hide faults.
            for weight in theirs.parameters():
                weight += 0.02 * torch.randn_like(weight) * (weight.ndim == 1)
        return Pair(jf.from_torch(theirs), theirs)

    config = read_config({"model_type": model_type} | sizes, None, model_type)
    model = empty_model(config, "causal-lm" if model_type == "gpt2" else None, None, True, None)
    rng = np.random.default_rng(0)
    for name, weight in named_weights(model).items():
        shape = weight.get_value().shape
        is_scale = len(shape) == 1 and name.endswith("weight")
        weight.set_value(jax.device_put(0.02 * rng.standard_normal(shape, np.float32) + np.float32(is_scale)))
    return Pair(model, None)


def random_ids(model: Model, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, model.config.vocab_size, shape)


def variant(model: Model, dtype: str, implementation: Any) -> Model:
    model = copy_model(model)
    model.implementation = implementation
    return jf.quantize(model, [random_ids(model, 4, 64)]) if dtype == "int8" else cast(model, dtype)


@jax.jit
def hidden_states(model: Model, ids: jax.Array, mask: jax.Array) -> jax.Array:
    return model(ids, mask).last_hidden_state


def expected_states(pair: Pair, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if pair.pytorch is None:
        on_cpu = jax.device_put((variant(pair.ours, "float32", "xla"), ids, mask), jax.devices("cpu")[0])
        return np.asarray(hidden_states(*on_cpu))
    import torch

    with torch.no_grad():
        return pair.pytorch.base_model(torch.tensor(ids), attention_mask=torch.tensor(mask)).last_hidden_state.numpy()


def parity(pairs: dict[str, Pair], tiny: bool) -> tuple[str, bool]:
    """A section of the report, and whether every variant was within its limit."""
    rows, passed, length = [], True, 4 if tiny else 129
    for name, pair in pairs.items():
        ids, real = random_ids(pair.ours, 2, length), np.arange(length) < np.array([[length], [length // 2]])
        expected = expected_states(pair, ids, real.astype(int))[real]
        for dtype, implementation in VARIANTS:
            actual = np.asarray(hidden_states(variant(pair.ours, dtype, implementation), ids, real))[real]
            error = float(np.abs(actual - expected).max())
            cosines = (actual * expected).sum(-1) / np.linalg.norm(actual, axis=-1) / np.linalg.norm(expected, axis=-1)
            right = bool(error <= FLOAT32_ERROR if dtype == "float32" else cosines.min() >= LEAST_COSINE[dtype])
            passed &= right
            rows.append(
                [name, dtype, implementation or "default", error, f"{cosines.min():.6f}", "yes" if right else "NO"]
            )
    against = "PyTorch" if HAS_PYTORCH else "our own XLA reference, since PyTorch is not installed,"
    header = ["Model", "Type", "Kernels", "Largest error", "Least cosine", "Right"]
    return f"Last hidden states against {against} in float32 on the CPU.\n\n{table(header, rows)}", passed


def pytorch_rivals(pair: Pair, tiny: bool, ids: np.ndarray, options: dict[str, int]) -> dict[str, Callable[[], Any]]:
    """Eager and compiled, in bfloat16. With `options` they generate. There are none if PyTorch cannot use the card."""
    if pair.pytorch is None:
        return {}
    import torch

    if not tiny and not torch.cuda.is_available():
        return {}
    device = "cpu" if tiny else "cuda"
    eager = copy.deepcopy(pair.pytorch).to(device, torch.bfloat16)
    compiled = copy.deepcopy(eager)
    # The tiny run traces the model but generates no code, which would take minutes on a CPU.
    how = {"backend": "eager"} if tiny else {"mode": "reduce-overhead"}
    inputs = {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.ones(ids.shape, device=device).long(),
    }

    @torch.no_grad()
    def run(model: Any, **extra: Any) -> None:
        if options:
            model.generate(**inputs, **options, **extra, do_sample=False, pad_token_id=0)
        else:
            model(**inputs)
        if not tiny:
            torch.cuda.synchronize()

    # Given a static cache on a card, `generate` compiles its own step.
    extra = {"cache_implementation": "static"} if options else {}
    if not options:
        compiled.compile(**how)
    return {"PyTorch eager": lambda: run(eager), "PyTorch compiled": lambda: run(compiled, **extra)}


def speed(pairs: dict[str, Pair], tiny: bool) -> tuple[str, bool]:
    """A section of the report. A missed target is reported, and is no failure."""
    rows, notes = [], []
    for name, pair in pairs.items():
        tokens = 2 if tiny else 128
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens} if name == "gpt2" else {}
        ids = random_ids(pair.ours, *((1, 3) if tiny else (1, 32) if options else (32, 128)))
        rivals = {
            implementation or "default": _ours(variant(pair.ours, "bfloat16", implementation), ids, options)
            for implementation in (None, "pallas")
        }
        for rival, run in pytorch_rivals(pair, tiny, ids, options).items():
            try:
                run()
                rivals[rival] = run
            except Exception as error:  # torch.compile needs a toolchain that the machine may lack.
                notes.append(f"{rival} failed on {name}: {type(error).__name__}: {str(error)[:200]!r}")
        taken = milliseconds(rivals, 1 if tiny else 5 if options else 30)
        theirs = [time for rival, time in taken.items() if rival.startswith("PyTorch")]
        gain = min(theirs) / taken["default"] if theirs else None
        verdict = "not compared" if gain is None else "met" if gain >= TARGETS[name] else "missed"
        work = f"{ids.shape[0]} x {ids.shape[1]} tokens" + (f", {tokens} new" if options else "")
        each = [taken.get(rival, "") for rival in ("default", "pallas", "PyTorch eager", "PyTorch compiled")]
        rows.append([name, work, *each, gain or "", f"{TARGETS[name]}: {verdict}"])
    header = ["Model", "Work", "Default", "Pallas", "PyTorch eager", "PyTorch compiled", "Gain", "Target"]
    legend = "Milliseconds in bfloat16. The gain is the default's over PyTorch's best."
    return "\n\n".join([legend, table(header, rows), *notes]), True


def _ours(model: Model, ids: np.ndarray, options: dict[str, int]) -> Callable[[], Any]:
    if options:
        return functools.partial(jf.Generator(model).generate, ids.tolist(), **options)
    inputs = jax.device_put((ids, np.ones_like(ids)))
    return lambda: hidden_states(model, *inputs).block_until_ready()
