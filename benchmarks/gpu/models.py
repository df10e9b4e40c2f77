"""Models of the sizes of BERT-base, GPT-2, SmolLM2-135M and t5-small with random weights, and their parity."""

import importlib.util
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxformers as jf
from benchmarks.gpu.timing import table
from jaxformers.checkpoints.reading.assembly import empty_model, read_config
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import cast, copy_model, named_weights

HAS_PYTORCH = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
SIZES: dict[str, dict[str, Any]] = {"bert": {}, "gpt2": {}, "llama": _SMOLLM2, "t5": {"decoder_start_token_id": 0}}
_TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
TINY_SIZES = {
    "bert": _TINY,
    "gpt2": _TINY,
    "llama": _TINY | {"intermediate_size": 32},
    "t5": SIZES["t5"] | {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1},
}
HEADS = {"bert": None, "gpt2": "causal-lm", "llama": "causal-lm", "t5": "seq2seq-lm"}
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


class Pair(NamedTuple):
    ours: Model
    pytorch: Any
    """The same weights, on the CPU. None where PyTorch is not installed."""


def build(model_type: str, tiny: bool) -> Pair:
    sizes = SIZES[model_type]
    if tiny:
        sizes = TINY_SIZES[model_type] | {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0}
    if HAS_PYTORCH:
        import torch
        import transformers

        torch.manual_seed(0)
        suffix = {None: "", "causal-lm": "ForCausalLM", "seq2seq-lm": "ForSeq2SeqLM"}[HEADS[model_type]]
        auto = getattr(transformers, f"AutoModel{suffix}")
        theirs = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).eval()
        with torch.no_grad():
            # Biases of zero and scales of one would hide faults.
            for weight in theirs.parameters():
                weight += 0.02 * torch.randn_like(weight) * (weight.ndim == 1)
        return Pair(jf.from_torch(theirs), theirs)

    config = read_config({"model_type": model_type} | sizes, None, model_type)
    model = empty_model(config, HEADS[model_type], None, True, None)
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
    targets = {} if model.decoder is None else {"decoder_input_ids": ids}
    return model(ids, mask, **targets).last_hidden_state


def expected_states(pair: Pair, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if pair.pytorch is None:
        on_cpu = jax.device_put((variant(pair.ours, "float32", "xla"), ids, mask), jax.devices("cpu")[0])
        return np.asarray(hidden_states(*on_cpu))
    import torch

    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
    with torch.no_grad():
        if pair.ours.decoder is None:
            return pair.pytorch.base_model(**inputs).last_hidden_state.numpy()
        output = pair.pytorch(**inputs, decoder_input_ids=inputs["input_ids"], output_hidden_states=True)
        return output.decoder_hidden_states[-1].numpy()


def parity(pairs: dict[str, Pair], tiny: bool) -> tuple[str, bool]:
    """A section of the report, and whether every variant was within its limit."""
    rows, passed, length = [], True, 4 if tiny else 129
    for name, pair in pairs.items():
        ids, real = random_ids(pair.ours, 2, length), np.arange(length) < np.array([[length], [length // 2]])
        expected = expected_states(pair, ids, real.astype(int))[real]
        for dtype, implementation in VARIANTS:
            if dtype == "float16" and ARCHITECTURES[name].overflows_float16:
                continue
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
