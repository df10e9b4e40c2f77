"""The task commands give their runners' results, a row for each record."""

import csv
import dataclasses
import json
from pathlib import Path

import pytest

import jaxformers as jf
from jaxformers.cli import main

TEXTS = ["the cat sat.", "", "a dog, 12 cats!"]
QUESTIONS = ["who?", "why?", "a cat?"]
HEADS = {
    "classify": ("sequence-classification", {"num_labels": 3}),
    "rerank": ("sequence-classification", {"num_labels": 1}),
    "tag": ("token-classification", {"num_labels": 3}),
    "answer": ("question-answering", {}),
    "fill": ("lm", {}),
}


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(TEXTS) + "\n")
    with Path("pairs.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("question", "context"), *zip(QUESTIONS, TEXTS, strict=True)])


@pytest.fixture
def folder(checkpoint):
    return lambda command: str(checkpoint("bert", HEADS[command][0], **HEADS[command][1]).folder)


@pytest.fixture
def run(folder):
    def run(command, *arguments):
        assert main([command, *arguments, "--model", folder(command), "-o", "out.jsonl"]) == 0
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    return run


def dicts(results):
    return [dataclasses.asdict(result) for result in results]


def test_classify(run, folder):
    classify = jf.Classifier(folder("classify")).classify
    assert run("classify", "texts.txt") == [{"text": t} | r for t, r in zip(TEXTS, dicts(classify(TEXTS)), strict=True)]
    rows = zip(QUESTIONS, TEXTS, dicts(classify(QUESTIONS, TEXTS)), strict=True)
    expected = [{"text": first, "text_pair": second} | result for first, second, result in rows]
    assert run("classify", "pairs.csv", "--pairs") == expected
    assert run("classify", "pairs.csv", "--column", "question", "--column", "context") == expected


def test_rerank(run, folder):
    best = dicts(jf.Reranker(folder("rerank")).rerank("a cat?", TEXTS))[:2]
    assert run("rerank", "a cat?", "texts.txt", "--top-k", "2") == [one | {"text": TEXTS[one["index"]]} for one in best]


def test_tag(run, folder):
    tagged = zip(TEXTS, jf.Tagger(folder("tag")).tag(TEXTS), strict=True)
    assert run("tag", "texts.txt") == [{"text": text, "entities": dicts(entities)} for text, entities in tagged]


@pytest.mark.parametrize(
    ("arguments", "questions", "contexts"),
    [
        ("pairs.csv", QUESTIONS, TEXTS),
        ("texts.txt --question who?", ["who?"] * 3, TEXTS),
        ("texts.txt --question who? --whole", ["who?"], ["\n".join(TEXTS)]),
    ],
)
def test_answer(run, folder, arguments, questions, contexts):
    answers = map(jf.Answerer(folder("answer")).answer, questions, contexts)
    assert run("answer", *arguments.split()) == [
        {
            "question": question,
            "answer": a.text,
            "start": a.start,
            "end": a.end,
            "score": pytest.approx(a.score, abs=1e-5),
        }
        for question, a in zip(questions, answers, strict=True)
    ]


def test_fill(run, folder):
    texts, fill = ["a [MASK] [MASK]", "", "[MASK] cat"], jf.MaskFiller(folder("fill")).fill
    assert run("fill", texts[0], "--top-k", "2") == [{"text": texts[0], "masks": list(map(dicts, fill(texts[0], 2)))}]
    Path("masked.txt").write_text("\n".join(texts))
    tokens = [[mask[0]["token"] for mask in row["masks"]] for row in run("fill", "--file", "masked.txt")]
    assert tokens == [[mask[0].token for mask in fill(text)] if text else [] for text in texts]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classify absent.txt", "no file absent.txt"),
        ("classify pairs.csv --pairs --column question", "once for each"),
        ("answer texts.txt", "Give --question"),
        ("fill", "either a TEXT"),
        ("fill cat", "Write [MASK]"),
        ("tag texts.txt -o out.npy", ".jsonl or .csv"),
    ],
)
def test_a_refusal_is_one_line(folder, capsys, line, message):
    model = folder(line.split()[0])
    capsys.readouterr()
    assert main([*line.split(), "--model", model]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_a_quoted_tilde_is_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("classify", "~/texts.txt") == run("classify", "texts.txt")
