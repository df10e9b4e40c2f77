"""PyTorch's float32 answers to the soak test's calls, and whether ours are near enough to them."""

from typing import Any

import numpy as np

from benchmarks.soak.calls import CLASSIFIER, DECODER, ENCODER, Call

# Those of docs/parity.md: the largest error in float32, and the mean relative error otherwise.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.01, "int8": 0.25}


def torch_answers(calls: list[Call]) -> list[list[Any] | None]:
    """Each text is run alone. None where PyTorch has no answer to compare with, as for another generator's draws."""
    import torch
    import transformers as tf
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)  # These calls are small, and its threads spin on a busy machine.
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    embedder, encoder = SentenceTransformer(ENCODER, device="cpu"), tf.AutoModel.from_pretrained(ENCODER)
    classifier = tf.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    decoder = tf.AutoModelForCausalLM.from_pretrained(DECODER)
    wordpiece, bpe = tf.AutoTokenizer.from_pretrained(ENCODER), tf.AutoTokenizer.from_pretrained(DECODER)

    def answer(call: Call, text: str) -> Any:
        if call.kind == "embed":
            return embedder.encode(text)
        ids = wordpiece(text, return_tensors="pt").input_ids
        if call.kind == "encode":
            hidden = encoder(ids).last_hidden_state[0]
            return (hidden.mean(0) if call.options["pooling"] else hidden).numpy()
        if call.kind == "classify":
            return classifier(ids).logits[0].softmax(-1).numpy()
        prompt = bpe(text, return_tensors="pt")
        if call.kind == "score":
            scores = decoder(**prompt).logits[0, :-1].log_softmax(-1)
            return scores.gather(1, prompt.input_ids[0, 1:, None])[:, 0].numpy()
        tokens = decoder.generate(**prompt, **call.options)[0, prompt.input_ids.shape[1] :]
        return bpe.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    with torch.no_grad():
        return [
            None if call.kind in ("sample", "bad input") else [answer(call, text) for text in call.texts]
            for call in calls
        ]


def difference(call: Call, dtype: str, found: list[Any], expected: list[Any] | None) -> str | None:
    """What is wrong with `found`, if anything."""
    if expected is None:
        return None
    if isinstance(expected[0], str):
        agrees = found[0] and expected[0].startswith(found[0]) if call.kind == "abandon" else found == expected
        # In a lower precision, rounding may rightly turn a text aside.
        return None if agrees or dtype != "float32" else f"{found} where PyTorch gives {expected}"
    if list(map(np.shape, found)) != list(map(np.shape, expected)):
        return "other shapes than PyTorch's"
    pairs = list(zip(found, expected, strict=True))
    if dtype == "float32":
        error = np.max([np.abs(a - b).max() for a, b in pairs])
    else:
        error = np.max([np.mean(np.linalg.norm(a - b, axis=-1) / np.linalg.norm(b, axis=-1)) for a, b in pairs])
    return None if error <= TOLERANCES[dtype] else f"an error of {error:.2g} against PyTorch"
