"""Offsets in long documents, for each kind of tokenizer. No PyTorch is needed, so both tokenizers versions run it.

The model is a look-up table: its blocks do nothing, so each token's logits are the ones that a test gives it.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxformers as jf
from jaxformers.text.tokenizer import codec_of
from tests.text import samples

WIDTH, WINDOW = 32, 64
KINDS = [pytest.param(name, marks=pytest.mark.hub) for name in ("bert-cased", "roberta", "xlm-r")]
FILLER = "so \U0001f914 the \U0001f469\u200d\U0001f4bb cafe\u0301 is\n here "


def look_up_model(folder, tokenizer, classes, labels=None):
    """Tokens in `classes` get that class and the rest get class 0. For a span head, 1 starts and 2 ends."""
    words = np.zeros((tokenizer.vocab_size, WIDTH))
    words[np.arange(len(words)), [classes.get(id, 0) for id in range(len(words))]] = 1
    head = "classifier" if labels else "qa_outputs"
    weight = 3 * (np.eye(WIDTH)[: len(labels)] if labels else np.eye(WIDTH)[1:3])
    tensors = {
        "embeddings.word_embeddings.weight": words,
        "embeddings.position_embeddings.weight": np.zeros((WINDOW, WIDTH)),
        f"{head}.weight": weight,
        f"{head}.bias": np.zeros(len(weight)),
    }
    layer = "transformer.layer.0."
    for name in ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2"):
        tensors |= {f"{layer}{name}.weight": np.zeros((WIDTH, WIDTH)), f"{layer}{name}.bias": np.zeros(WIDTH)}
    for name in ("embeddings.LayerNorm", f"{layer}sa_layer_norm", f"{layer}output_layer_norm"):
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    save_file({name: value.astype(np.float32) for name, value in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "distilbert",
        "architectures": ["DistilBertFor" + ("TokenClassification" if labels else "QuestionAnswering")],
        "id2label": dict(enumerate(labels or [])),
        "vocab_size": len(words),
        "max_position_embeddings": WINDOW,
    }
    sizes = {"dim": WIDTH, "hidden_dim": WIDTH, "n_layers": 1, "n_heads": 2}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return jf.load(folder)


def first_tokens(tokenizer, *words):
    return {tokenizer.encode(" " + word, add_special_tokens=False)[0]: at for at, word in enumerate(words, 1)}


@pytest.mark.sweep(but="bert-cased")
@pytest.mark.parametrize("kind", KINDS)
def test_a_target_is_found_once_wherever_the_windows_fall(kind, tmp_path):
    tokenizer, target = samples.ours(kind), "Maria Wolfeschlegel"
    assert len(tokenizer.tokenize(target)) > 3
    classes = first_tokens(tokenizer, *target.split())
    tagger = jf.Tagger(look_up_model(tmp_path, tokenizer, classes, ["O", "B-PER", "I-PER"]), tokenizer=tokenizer)
    answerer = jf.Answerer(look_up_model(tmp_path, tokenizer, classes), tokenizer=tokenizer)

    long = FILLER * 260
    assert len(tokenizer.encode(long)) > 2000
    # One token further each time, so that the target meets every edge and every seam.
    sliding = [(FILLER * 4 + "a " * count, ", " + FILLER * 8) for count in range(WINDOW)]
    for before, after in [(long, ""), (long, "."), *sliding]:
        text, span = before + target + after, (len(before), len(before + target))
        assert [(e.label, e.text, e.start, e.end) for e in tagger.tag(text)] == [("PER", target, *span)]
        answer = answerer.answer("who?", text)
        assert (answer.text, answer.start, answer.end) == (target, *span)


@pytest.mark.parametrize("kind", KINDS)
def test_words_end_at_punctuation_and_within_chinese_but_never_within_a_character(kind):
    tokenizer, text = samples.ours(kind), "Hi  (Z\u00fcrich),\n\U0001f914 我住在北京。"
    words = [
        text[w.start : w.end]
        for w in codec_of(tokenizer).words(text, codec_of(tokenizer).cover(text, None, 512, 0).spans)
    ]
    assert words[:3] == ["Hi", "(", "Z\u00fcrich"]
    assert "".join(words) == "".join(text.split())
    assert "\U0001f914" in words and words[-1] == "。" and words[-2] in ("在北京", "京")


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        ("B-X I-X I-Y", "a b a b b c . b", [("X", "a b"), ("X", "a b b"), ("Y", "c"), ("X", "b")]),
        ("B-X E-X S-X", "a b b c c", [("X", "a b"), ("X", "b"), ("X", "c"), ("X", "c")]),
        ("B-X L-X U-X", "a b c a", [("X", "a b"), ("X", "c"), ("X", "a")]),
        ("X Y SUB-Z", "as a b . c", [("X", "as a"), ("Y", "b"), ("SUB-Z", "c")]),
    ],
)
def test_label_schemes(tmp_path, labels, text, expected):
    tokenizer = jf.load_tokenizer(samples.tiny_bert(tmp_path / "tokenizer"))
    model = look_up_model(tmp_path, tokenizer, first_tokens(tokenizer, *"abc"), ["O", *labels.split()])
    assert [(entity.label, entity.text) for entity in jf.Tagger(model, tokenizer=tokenizer).tag(text)] == expected
