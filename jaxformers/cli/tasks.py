"""The commands for fine-tuned checkpoints: `classify`, `rerank`, `tag`, `answer` and `fill`."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import file_options, read_texts, records
from jaxformers.cli.image_files import for_images, image_files
from jaxformers.cli.model_options import ModelChoice, check_files, each_result, model_options
from jaxformers.cli.printing import write_records
from jaxformers.errors import InputError


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@model_options("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
@click.option("--pairs", is_flag=True, help="Read pairs, such as text and text_pair. Two --column flags imply it.")
@click.option(
    "--candidate-label",
    "candidate_labels",
    metavar="TEXT",
    multiple=True,
    help="A label of your own, for an entailment model such as facebook/bart-large-mnli, or CLIP. Repeatable.",
)
@click.option("--hypothesis-template", metavar="TEXT", help='Its {} takes each label (default: "This example is {}.").')
@click.option("--multi-label", is_flag=True, help="Score each of those labels by itself.")
@file_options
def classify(files: tuple[str, ...], model: ModelChoice, output: str | None, pairs: bool, **reading: Any) -> None:
    """Give each line or record of FILE a label. "-" is standard input.

    Or give images, or folders of them. The default model is then google/vit-base-patch16-224, or with labels of your
    own openai/clip-vit-base-patch32.
    """
    flags = {name: reading.pop(name) for name in ("candidate_labels", "hypothesis_template", "multi_label")}
    zero_shot = {name: value for name, value in flags.items() if value not in (None, (), False)}
    if images := image_files(files, output, reading | {"pairs": pairs}):
        usual = "openai/clip-vit-base-patch32" if zero_shot else "google/vit-base-patch16-224"
        label_some: Any = functools.partial(for_images(model, usual).open(jf.Classifier).classify, **zero_shot)
        found = each_result(label_some, images, "", unit="image")
        return write_records(output, ({"image": str(image)} | dataclasses.asdict(one) for image, one in found))
    (file,), pairs = files, pairs or len(reading["column"]) > 1
    rows = _pairs(file, reading) if pairs else records(file, **reading)
    classifier = model.open(jf.Classifier)

    def classify_some(rows: list[tuple[str, ...]]) -> Any:
        return classifier.classify([row[0] for row in rows], [row[1] for row in rows] if pairs else None, **zero_shot)

    classify_some([])  # Bad options are refused before any row is read.
    results = each_result(classify_some, rows, file)
    write_records(
        output, (dict(zip(("text", "text_pair"), row, strict=False)) | dataclasses.asdict(one) for row, one in results)
    )


@click.command()
@click.argument("query")
@click.argument("file")
@model_options("cross-encoder/ms-marco-MiniLM-L6-v2")
@click.option("--top-k", type=click.IntRange(1), help="Keep only the best so many.")
@file_options
def rerank(query: str, file: str, model: ModelChoice, output: str | None, top_k: int | None, **reading: Any) -> None:
    """Sort the lines or records of FILE by their relevance to QUERY, best first."""
    check_files(file, output)
    documents = list(read_texts(file, reading))
    reranker = model.open(jf.Reranker)

    def score_some(part: list[str]) -> list[float]:
        return [one.score for one in sorted(reranker.rerank(query, part), key=lambda one: one.index)]

    def ranked() -> Iterator[dict[str, Any]]:
        scores = [score for _, score in each_result(score_some, documents, file)]
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_k]:
            yield {"index": index, "score": scores[index], "text": documents[index]}

    write_records(output, ranked())


@click.command()
@click.argument("file")
@model_options("dslim/bert-base-NER")
@file_options
def tag(file: str, model: ModelChoice, output: str | None, **reading: Any) -> None:
    """Find the entities in each line or record of FILE, however long. "-" is standard input."""
    check_files(file, output)
    results = each_result(model.open(jf.Tagger).tag, read_texts(file, reading), file)
    write_records(output, ({"text": text, "entities": _dicts(entities)} for text, entities in results))


@click.command()
@click.argument("file")
@model_options("distilbert/distilbert-base-cased-distilled-squad")
@click.option("--question", help="Ask this of each line or record, which is then only a context.")
@click.option("--whole", is_flag=True, help="With --question, take all the lines or records as one context.")
@file_options
def answer(
    file: str, model: ModelChoice, output: str | None, question: str | None, whole: bool, **reading: Any
) -> None:
    """Answer the question in each record of FILE from its context, or ask --question of a text."""
    from jaxformers.records.records import format_of

    check_files(file, output)
    if question is not None:
        contexts = ["\n".join(read_texts(file, reading))] if whole else read_texts(file, reading)
        pairs: Iterable[tuple[str, ...]] = ((question, context) for context in contexts)
    elif whole or format_of(file, reading["format"]) == "text":
        raise InputError("Give --question, or a CSV, TSV or JSON Lines file with a question and a context a record.")
    else:
        pairs = _pairs(file, reading)
    answerer = model.open(jf.Answerer)

    def answer_some(pairs: list[tuple[str, ...]]) -> Any:
        return answerer.answer([pair[0] for pair in pairs], [pair[1] for pair in pairs])

    answers = (
        {"question": pair[0], "answer": one.text, "start": one.start, "end": one.end, "score": one.score}
        for pair, one in each_result(answer_some, pairs, "-" if whole else file)
    )
    write_records(output, answers)


@click.command()
@click.argument("text", required=False)
@model_options("google-bert/bert-base-uncased")
@click.option("--file", help='Fill each line or record of this file instead. "-" is standard input.')
@click.option("--top-k", type=int, default=5, show_default=True, help="Candidates for each mask.")
@file_options
def fill(
    text: str | None, model: ModelChoice, output: str | None, file: str | None, top_k: int, **reading: Any
) -> None:
    """Give the likeliest tokens for each mask in TEXT: [MASK] for BERT, <mask> for RoBERTa."""
    if (text is None) == (file is None):
        raise InputError("Give either a TEXT with a mask in it, or --file.")
    check_files(file or "-", output)
    texts = [text or ""] if file is None else read_texts(file, reading)
    fill_some = functools.partial(model.open(jf.MaskFiller).fill, top_k=top_k)
    results = each_result(fill_some, texts, file or "-")
    write_records(output, ({"text": text, "masks": list(map(_dicts, masks))} for text, masks in results))


def _pairs(file: str, reading: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    if len(reading["column"]) == 1:
        raise InputError("--column is given once, but a pair has 2 texts. Give it once for each.")
    options: dict[str, Any] = reading | {"column": reading["column"] or (None, None)}
    return records(file, most_columns=2, **options)


def _dicts(results: Iterable[Any]) -> list[dict[str, Any]]:
    return list(map(dataclasses.asdict, results))
