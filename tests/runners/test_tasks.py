"""The task runners on tiny random checkpoints, against the reference libraries."""

import dataclasses
import pickle

import numpy as np
import pytest

import jaxformers as jf
from tests import tiny
from tests.answers import recorded
from tests.resources import reference

TEXTS = ["the cat sat.", "a dog, 12 cats!", "no", "the cat, the cat: why?"]
SEQUENCE, TOKEN, SPAN = "sequence-classification", "token-classification", "question-answering"
BIO = dict(enumerate(["O", "B-PER", "I-PER", "B-<b>", "I-<b>"]))


@recorded
def pipeline(task, made, inputs, **options):
    (model, folder), transformers = made, reference("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.pipeline(task, model, tokenizer=tokenizer, device="cpu")(inputs, **options)


@recorded
def ranked_by_cross_encoder(folder, query, documents):
    return reference("sentence_transformers").CrossEncoder(str(folder), device="cpu").rank(query, documents)


@recorded
def best_span(made, question, context):
    """(first character, last character + 1, score), from PyTorch's logits for every span."""
    model, folder = made
    encoded = reference("transformers").AutoTokenizer.from_pretrained(folder)(question, context)
    segments = {"token_type_ids": [encoded["token_type_ids"]]} if model.config.model_type == "bert" else {}
    logits = tiny.torch_outputs(model, [encoded["input_ids"]], **segments)
    places = [at for at, part in enumerate(encoded.sequence_ids()) if part == 1]
    starts, ends = (
        np.exp(logits[name][0]) / np.exp(logits[name][0, [0, *places]]).sum() for name in ("start_logits", "end_logits")
    )
    score, first, last = max((starts[i] * ends[j], i, j) for i in places for j in places if i <= j)
    return encoded.token_to_chars(first).start, encoded.token_to_chars(last).end, score


def assert_same_classes(results, expected):
    for result, scores in zip(results, expected, strict=True):
        assert (result.label, result.score) == (scores[0]["label"], pytest.approx(scores[0]["score"], abs=1e-3))
        assert result.scores == pytest.approx({one["label"]: one["score"] for one in scores}, abs=1e-3)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"num_labels": 3}),
        ("bert", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("bert", {"num_labels": 1, "problem_type": "regression"}),
        ("distilbert", {"num_labels": 1}),
        ("gpt2", {"num_labels": 3}),
        ("ctrl", {"num_labels": 3}),
    ],
)
def test_classifying_matches_the_pipeline(checkpoint, model_type, config):
    made = checkpoint(model_type, SEQUENCE, **config)
    expected = pipeline("text-classification", made, TEXTS, top_k=None)
    assert_same_classes(jf.Classifier(made.folder).classify(TEXTS), expected)


@pytest.mark.sweep(but="^(bert|roberta)$")
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_pairs_match_the_pipeline_and_cuts_are_counted(checkpoint, model_type):
    made, seconds = checkpoint(model_type, SEQUENCE, num_labels=3), ["a cat", "b " * 90, "", "c d " * 40]
    pairs = [{"text": text, "text_pair": second} for text, second in zip(TEXTS, seconds, strict=True) if second]
    expected = pipeline("text-classification", made, pairs, top_k=None, truncation=True, max_length=tiny.WINDOW)
    with pytest.warns(UserWarning, match=f"2 texts were cut .* {tiny.WINDOW} tokens") as caught:
        results = jf.Classifier(made.folder).classify(TEXTS, seconds)
    assert_same_classes(results[:2] + results[3:], expected)
    assert __file__ in [warning.filename for warning in caught]


def test_a_model_without_segments_takes_pairs_from_berts_tokenizer(checkpoint):
    made = checkpoint("distilbert", SEQUENCE, num_labels=3)
    result = jf.Classifier(made.folder, tokenizer=checkpoint("bert").folder).classify("the cat", "a dog")
    expected = pipeline("text-classification", made, [{"text": "the cat", "text_pair": "a dog"}], top_k=None)
    assert_same_classes([result], expected)


def test_without_a_tokenizer_a_classifier_takes_ids(checkpoint):
    made, rows = checkpoint("bert", SEQUENCE, num_labels=1, problem_type="regression"), tiny.random_rows([5, 9])
    classifier = jf.Classifier(jf.load(made.folder))
    expected = [tiny.torch_outputs(made.torch, [row])["logits"].item() for row in rows]
    tiny.assert_close([result.score for result in classifier.classify(rows)], expected)
    with pytest.raises(ValueError, match="tokenizer="):
        classifier.classify("the cat")


@pytest.mark.parametrize("form", ["default", "older", "old", "today"])
def test_reranking_matches_the_cross_encoder(checkpoint, tmp_path, form):
    identity = "torch.nn.modules.linear.Identity"
    configs = {
        "older": {"sbert_ce_default_activation_function": identity},
        "old": {"sentence_transformers": {"activation_fn": identity}},
    }
    folder = checkpoint("bert", SEQUENCE, num_labels=1, **configs.get(form, {})).folder
    if form == "today":
        torch, cross_encoder = reference("torch"), reference("sentence_transformers").CrossEncoder
        cross_encoder(str(folder), activation_fn=torch.nn.Identity(), device="cpu").save(str(folder := tmp_path))
    expected = ranked_by_cross_encoder(folder, "a cat?", TEXTS)
    ranking = jf.Reranker(folder).rerank("a cat?", TEXTS)
    assert [one.index for one in ranking] == [one["corpus_id"] for one in expected]
    tiny.assert_close([one.score for one in ranking], [one["score"] for one in expected])


@pytest.mark.parametrize(("dtype", "shift"), [("bfloat16", 12.0), ("float16", 64.0)])
def test_good_candidates_do_not_tie_in_16_bits(tmp_path, dtype, shift):
    """Such logits are a few 16-bit steps apart at most, and at 64 even a float64 sigmoid gives 1 for all."""
    torch = reference("torch")
    model, _ = tiny.write(tmp_path, "bert", SEQUENCE, num_labels=1)
    with torch.no_grad():
        model.classifier.weight /= 64
        model.classifier.bias.fill_(shift)
    model.to(getattr(torch, dtype)).float().save_pretrained(tmp_path)
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    with torch.no_grad():
        logits = model(**tokenizer(["a cat?"] * 4, TEXTS, padding=True, return_tensors="pt")).logits[:, 0]
    assert len(set(logits.to(getattr(torch, dtype)).tolist())) < 4
    ranking = jf.Reranker(tmp_path, dtype=dtype).rerank("a cat?", TEXTS)
    assert [one.index for one in ranking] == logits.argsort(descending=True).tolist() != [0, 1, 2, 3]


def test_tagging_matches_the_pipeline(checkpoint):
    made = checkpoint("bert", TOKEN, id2label=BIO)
    expected = pipeline("token-classification", made, TEXTS, aggregation_strategy="first")
    assert sum(map(len, expected)) > 3
    for text, entities, theirs in zip(TEXTS, jf.Tagger(made.folder).tag(TEXTS), expected, strict=True):
        assert [(e.label, e.start, e.end) for e in entities] == [
            (e["entity_group"], e["start"], e["end"]) for e in theirs
        ]
        assert [e.text for e in entities] == [text[e["start"] : e["end"]] for e in theirs]
        tiny.assert_close([e.score for e in entities], [e["score"] for e in theirs])


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_an_answer_is_the_best_span_by_pytorchs_logits(checkpoint, model_type):
    made, context = checkpoint(model_type, SPAN), "a b c d e f g h i j k l m n o p"
    start, end, score = best_span(made, "who?", context)
    answer = jf.Answerer(made.folder).answer("who?", context)
    assert (answer.start, answer.end) == (start, end)
    assert (answer.text, answer.score) == (context[answer.start : answer.end], pytest.approx(score, rel=1e-3))
    assert list(dataclasses.asdict(answer)) == ["text", "start", "end", "score"]
    assert pickle.loads(pickle.dumps(answer))._repr_html_() == answer._repr_html_()


@pytest.mark.parametrize(("model_type", "text"), [("bert", "[MASK] a " * 18), ("roberta", "the <mask> sat <mask>")])
def test_filling_matches_the_pipeline(checkpoint, model_type, text):
    made = checkpoint(model_type, vocab_size={"bert": 84, "roberta": 287}[model_type])
    expected = pipeline("fill-mask", made, text, top_k=3)
    for candidates, theirs in zip(jf.MaskFiller(made.folder).fill(text, top_k=3), expected, strict=True):
        assert [one.token for one in candidates] == [one["token_str"] for one in theirs]
        tiny.assert_close([one.score for one in candidates], [one["score"] for one in theirs])


def test_rows_that_no_token_has_are_never_candidates(checkpoint):
    folder = checkpoint("bert").folder
    (candidates,) = jf.MaskFiller(folder).fill("[MASK]", top_k=84)
    assert sorted(one.token for one in candidates) == sorted((folder / "vocab.txt").read_text().split())


@pytest.fixture(scope="module")
def runners(checkpoint):
    return {
        "classify": jf.Classifier(checkpoint("bert", SEQUENCE, num_labels=3).folder).classify,
        "rerank": jf.Reranker(checkpoint("bert", SEQUENCE, num_labels=1).folder).rerank,
        "tag": jf.Tagger(checkpoint("bert", TOKEN, id2label=BIO).folder).tag,
        "answer": jf.Answerer(checkpoint("bert", SPAN).folder).answer,
        "fill": jf.MaskFiller(checkpoint("bert").folder).fill,
    }


def test_nothing_in_gives_nothing_out(runners):
    assert runners["classify"]([]) == runners["classify"]([], []) == runners["rerank"]("a", []) == []
    assert runners["tag"]([]) == runners["tag"]("") == []
    assert runners["tag"](["", " \n"]) == [[], []]
    assert runners["answer"]("who?", " ") == jf.Answer("", 0, 0, 0.0)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("classify", (["a", "b"], ["c"]), "2 texts but 1 pairs"),
        ("classify", ([("a", "b")],), r"classify\(texts, pairs\)"),
        ("classify", (["a"], [None]), "must be text, not NoneType"),
        ("classify", (["a", None],), "not None"),
        ("rerank", (["a"], ["b"]), "query must be text, not list"),
        ("rerank", ("a", [{"text": "b"}]), "document must be text, not dict"),
        ("tag", ([["a", "b"]],), "must be text, not list"),
        ("answer", ("a " * 40, "b"), "takes 43 tokens, but the limit is 36"),
        ("answer", ("a", None), "a text or a list of texts, not NoneType"),
        ("fill", ("the <mask>",), r"no mask. Write \[MASK\]"),
        ("fill", ("",), "no mask"),
        ("fill", ("[MASK]", 0), "top_k=0.*1 to 84"),
        ("fill", ("a " * 60 + "[MASK]",), "63 tokens.*limit is 48"),
    ],
)
def test_bad_input(runners, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        runners[method](*arguments)


@pytest.mark.parametrize(
    ("runner", "head", "config", "message"),
    [
        ("Classifier", TOKEN, {"id2label": BIO}, "has the 'token-classification' head.*fits jf.Tagger"),
        ("Tagger", SPAN, {}, "has the 'question-answering' head.*fits jf.Answerer"),
        ("Answerer", "lm", {}, "has the 'masked-lm' head.*fits jf.MaskFiller"),
        ("Embedder", SEQUENCE, {"num_labels": 1}, "fits jf.Reranker, jf.Classifier"),
        ("Reranker", SEQUENCE, {"num_labels": 3}, "has 3 labels.*fits jf.Classifier"),
        ("MaskFiller", None, {}, "has no head.*fits jf.Encoder"),
    ],
)
def test_the_wrong_runner_names_the_right_one(checkpoint, runner, head, config, message):
    with pytest.raises(ValueError, match=message):
        getattr(jf, runner)(checkpoint("bert", head, **config).folder)


def test_results_print_briefly_and_their_html_is_escaped(runners):
    result = jf.Classification("a", 0.123456, {"a": 0.123456, "b": 1.234567e-9})
    assert repr(result) == "Classification(label='a', score=0.1235, scores={'a': 0.1235, 'b': 1.235e-09})"
    text = "<script>the cat & a dog</script>"
    tagged = runners["tag"]([text, *TEXTS])
    assert "<b>" in {entity.label for entities in tagged for entity in entities}
    for shown in (tagged, tagged[0], runners["answer"]("who?", text)):
        page = shown._repr_html_()
        assert "<mark" in page and "&lt;" in page and "&amp;" in page
        assert "<script" not in page and "<b>" not in page
