"""BERT's relatives and fine-tuned checkpoints, against the reference libraries, in float32 and int8."""

import functools
import re

import numpy as np
import pytest

import jaxformers as jf
from tests import tiny
from tests.resources import data_path, on_hub, reference

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.optimized]

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


@functools.cache
def paragraphs(count):
    book = data_path("war-and-peace.txt").read_text("utf-8-sig")
    found = [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", book)]
    return [paragraph for paragraph in found if 100 < len(paragraph) < 400][50::20][:count]


def in_int8(runner):
    return type(runner)(runner.model, tokenizer=runner.tokenizer, dtype="int8")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"]
)
def test_base_models(name):
    transformers, encoder = reference("transformers"), jf.Encoder(jf.load(on_hub(name)), tokenizer=name)
    batch = encoder.tokenizer(["Paris is the capital of France, n'est-ce pas?", "Short."])
    real, output = batch["attention_mask"] == 1, encoder.model(**batch)
    torch_model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    expected = tiny.torch_outputs(torch_model, batch["input_ids"], real.astype(int), output_hidden_states=True)
    del torch_model
    tiny.assert_close(np.asarray(output.last_hidden_state)[real], expected["hidden_states"][-1][real])
    tiny.assert_close(np.asarray(output.logits)[real], expected["logits"][real])

    exact, rough = (np.concatenate(e.encode(paragraphs(16), pooling=None)) for e in (encoder, in_int8(encoder)))
    print(f"{name}: mean token cosine {(cosine := tiny.cosines(exact, rough).mean()):.5f}")
    assert cosine >= 0.999


@pytest.mark.sweep
def test_sentiment():
    texts, truth = zip(*(line.split("\t") for line in data_path("sst2-dev.tsv").read_text().splitlines()), strict=True)
    classifier = jf.Classifier(on_hub(SST2))
    results = classifier.classify(texts)
    expected = reference("transformers").pipeline("text-classification", SST2, device="cpu")(list(texts[:32]))
    assert [one.label for one in results[:32]] == [one["label"] for one in expected]
    tiny.assert_close([one.score for one in results[:32]], [one["score"] for one in expected])

    exact, rough = (
        np.mean([(one.label == "POSITIVE") == (label == "1") for one, label in zip(answers, truth, strict=True)])
        for answers in (results, in_int8(classifier).classify(texts))
    )
    print(f"accuracy {exact:.4f}, and {rough:.4f} in int8")
    assert round(exact, 3) == 0.906
    assert rough >= exact - 0.005


def test_entities():
    tagger, texts = jf.Tagger(on_hub(NER)), paragraphs(12)
    pipeline = reference("transformers").pipeline("ner", NER, aggregation_strategy="first", device="cpu")
    expected = [(at, entity) for at, entities in enumerate(pipeline(texts)) for entity in entities]
    found = [(at, entity) for at, entities in enumerate(tagger.tag(texts)) for entity in entities]
    assert len(expected) > 10
    assert [(at, e.label, e.start, e.end) for at, e in found] == [
        (at, e["entity_group"], e["start"], e["end"]) for at, e in expected
    ]
    tiny.assert_close([e.score for _, e in found], [e["score"] for _, e in expected])

    batch = tagger.tokenizer(paragraphs(24))
    exact, rough = (np.asarray(one.model(**batch).logits).argmax(-1) for one in (tagger, in_int8(tagger)))
    print(f"int8 keeps {(kept := np.mean((exact == rough)[batch['attention_mask'] == 1])):.4f} of token labels")
    assert kept >= 0.99


def test_reranking():
    reranker, query, documents = jf.Reranker(on_hub(RERANKER)), "What did they say about the war?", paragraphs(100)
    expected = reference("sentence_transformers").CrossEncoder(RERANKER, device="cpu").rank(query, documents)
    ranking = reranker.rerank(query, documents)
    assert [one.index for one in ranking] == [one["corpus_id"] for one in expected]
    tiny.assert_close([one.score for one in ranking], [one["score"] for one in expected])

    ranks = [np.argsort([one.index for one in each]) for each in (ranking, in_int8(reranker).rerank(query, documents))]
    print(f"rank correlation {(correlation := np.corrcoef(*ranks)[0, 1]):.5f}")
    assert correlation >= 0.995


def test_answers():
    transformers, answerer = reference("transformers"), jf.Answerer(on_hub(SQUAD))
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SQUAD)
    fact = "The lighthouse on Skerry Island was built in 1874 by Margaret Olsen, to guide the herring fleet."
    long = " \U0001f914 ".join(paragraphs(32)) + " " + fact
    assert len(answerer.tokenizer.encode(long)) > 1500
    for question, context, text in [
        ("When was the lighthouse built?", fact, "1874"),
        ("Why was the lighthouse built?", fact, "to guide the herring fleet"),
        ("Who built the lighthouse?", long, "Margaret Olsen"),
    ]:
        # transformers 5 has no pipeline for this, so every span of every window is tried.
        options = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
        spans = []
        for window in tokenizer(question, context, **options).encodings:
            logits = tiny.torch_outputs(model, [window.ids])
            starts, ends = (logits[name][0].astype(float) for name in ("start_logits", "end_logits"))
            places = [at for at, part in enumerate(window.sequence_ids) if part == 1]
            total = np.exp(starts[[0, *places]]).sum() * np.exp(ends[[0, *places]]).sum()
            logit, i, j = max((starts[i] + ends[j], i, j) for i in places for j in places if i <= j < i + 30)
            spans.append((logit, window.offsets[i][0], window.offsets[j][1], np.exp(logit) / total))
        _, start, end, score = max(spans)
        answer = answerer.answer(question, context)
        assert (answer.text, answer.start, answer.end) == (text, start, end)
        assert answer.score == pytest.approx(score, abs=1e-3)
