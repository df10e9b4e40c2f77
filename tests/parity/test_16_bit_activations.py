"""Real checkpoints with 16-bit activations, as on an accelerator, against PyTorch's own error in that type."""

import jax
import numpy as np
import pytest

import jaxformers as jf
from benchmarks.gpu.simulation import pretend_card
from jaxformers.kernels.matrices import quantized
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import cast
from jaxformers.quantization.calibration import shipped_texts
from jaxformers.runners.generator import prompt_logprobs
from tests import tiny
from tests.resources import BERT, GPT2, MINILM, on_hub, reference

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.optimized]

NAMES = [
    BERT,
    GPT2,
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "google-t5/t5-small",
    "google/flan-t5-small",
]


def pytorch_states(name, dtype, ids):
    torch = reference("torch")
    model = reference("transformers").AutoModel.from_pretrained(name, dtype=getattr(torch, dtype))
    targets = {"decoder_input_ids": torch.tensor(ids)} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(torch.tensor(ids), **targets).last_hidden_state.float().numpy()


@pytest.mark.sweep(but="all-MiniLM")
@pytest.mark.parametrize("name", NAMES)
def test_the_error_is_at_most_half_again_pytorchs(name):
    model = jf.load(on_hub(name), head=None, implementation="xla")
    ids = np.array(jf.load_tokenizer(name)(" ".join(shipped_texts()), max_length=96)["input_ids"], np.int64)
    exact = pytorch_states(name, "float32", ids)

    def error(states):
        return (np.linalg.norm(states - exact, axis=-1) / np.linalg.norm(exact, axis=-1)).mean()

    for dtype in ("bfloat16",) if ARCHITECTURES[model.config.model_type].overflows_float16 else ("bfloat16", "float16"):
        with pretend_card():
            states = jax.jit(lambda model: model(**tiny.inputs(model, ids)).last_hidden_state)(cast(model, dtype))
        ours, theirs = error(np.asarray(states)), error(pytorch_states(name, dtype, ids))
        print(f"{name} in {dtype}: {ours:.1e}, which is {ours / theirs:.2f} times PyTorch's")
        assert np.isfinite(ours) and ours <= 1.5 * theirs


def test_on_a_card_int8_pythia_is_about_as_close_to_pytorch_as_on_a_cpu(monkeypatch):
    """Its keys are long. With them in bfloat16, the error is several times as large."""
    name, torch = on_hub("EleutherAI/pythia-70m"), reference("torch")
    ids = jf.load_tokenizer(name)(" ".join(shipped_texts()), max_length=256)["input_ids"][0]
    theirs = reference("transformers").AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        exact = theirs(torch.tensor(ids)[None]).logits[0].log_softmax(-1).numpy()[range(len(ids) - 1), ids[1:]]
    model = jf.load(name, dtype="int8", implementation="xla")

    def errors():
        called = np.asarray(jax.nn.log_softmax(model(ids).logits))[range(len(ids) - 1), ids[1:]]
        (paged,) = prompt_logprobs(jf.Generator(model, cache_mb=16), [list(map(int, ids))], 0, None)
        return [np.abs(found - exact).mean() for found in (called, [entry.logprob for entry in paged])]

    on_a_cpu = errors()
    monkeypatch.setattr(quantized, "integer_product", quantized.widened_product)
    with pretend_card():
        on_a_card = errors()
    assert max(on_a_card) < 2 * max(on_a_cpu)
