"""Data sets go in under their own names, and what cannot be used is named."""

import warnings

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.training.examples import read_examples
from tests.resources import reference
from tests.tiny import END

TEXTS, PAIRS, CLASSES = ["the cat", "a", "b c d"], ["e", "the end", "cat"], [1, 0, 1]


@pytest.fixture
def read(checkpoint):
    def examples(head, data, max_length=None):
        folder = checkpoint("bert", None if head == "embedding" else head).folder
        model = jf.load(folder, head=head, key=jax.random.key(0))
        with warnings.catch_warnings(action="error"):
            return jax.tree.map(np.ndarray.tolist, arrays(model, data, jf.load_tokenizer(folder), max_length))

    def arrays(*arguments):
        return jax.tree.map(np.asarray, read_examples(*arguments))

    return examples


@pytest.mark.parametrize(
    "form",
    [
        lambda data: data,
        lambda data: data.with_format("torch"),
        lambda data: data.with_format("pandas"),
        lambda data: data.select([2, 0, 1]).select([1, 2, 0]),
        lambda data: data.rename_column("label", "y").with_transform(lambda b: {"label": b.pop("y"), **b}),
        lambda data: data[:],
        lambda data: data.to_pandas().set_axis([7, 8, 9]),
        lambda data: data.to_list(),
        lambda data: data.data.table,
    ],
    ids=["plain", "torch", "pandas", "selected", "transformed", "sliced", "DataFrame", "dicts", "Arrow"],
)
def test_a_dataset_reads_as_its_columns_do(read, form):
    columns = {"idx": [0, 1, 2], "hypothesis": PAIRS, "premise": TEXTS, "label": CLASSES}
    expected = read("sequence-classification", {"text": TEXTS, "pair": PAIRS, "label": CLASSES})
    assert read("sequence-classification", form(reference("datasets").Dataset.from_dict(columns))) == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_tokenized_columns_lose_their_padding(read, checkpoint, side):
    tokenizer = jf.load_tokenizer(checkpoint("bert").folder)
    expected = read("sequence-classification", {"text": TEXTS, "pair": PAIRS, "label": CLASSES})
    assert (
        read("sequence-classification", {**tokenizer(TEXTS, PAIRS, padding_side=side), "labels": CLASSES}) == expected
    )

    batch = tokenizer(TEXTS, padding_side=side)
    examples = read("masked-lm", {**batch, "labels": batch["input_ids"]})
    assert examples.token_labels == examples.rows.ids == [id_ for text in TEXTS for id_ in tokenizer.encode(text)]


def test_what_a_dataset_holds_besides_is_named(read):
    datasets = reference("datasets")
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": CLASSES, "second": PAIRS})
    with pytest.raises(UserWarning, match=r"\['text', 'label'\] are read, and \['second'\] are not"):
        read("sequence-classification", data)
    for given, message in (
        (data.remove_columns("label"), r"no column 'label', only \['text', 'second'\]"),
        (data.remove_columns("second").select([]), "an item for each example"),
        (datasets.DatasetDict(train=data, test=data), r"splits.*data\['train'\]"),
        (data.to_iterable_dataset(), "stream"),
    ):
        with pytest.raises(jf.InputError, match=message):
            read("sequence-classification", given)


def squad(answers, question="who?"):
    return {"question": [question], "context": ["the cat"], "answers": [answers]}


def test_spaces_around_an_answer_are_no_part_of_it(read):
    examples = read("question-answering", squad({"text": [" cat"], "answer_start": [3]}, "a"))
    assert examples.row_labels == [[4, 4]]  # [CLS] a [SEP] the cat [SEP]


@pytest.mark.parametrize(
    ("head", "data", "message"),
    [
        ("embedding", {"anchor": TEXTS, "positive": PAIRS, "negatives": PAIRS}, "Did you mean 'negative'"),
        ("embedding", {"anchor": TEXTS, "negative": PAIRS}, "no column 'positive'"),
        ("embedding", {"anchor": TEXTS, "positive": PAIRS, "negative": [PAIRS] * 3}, "Row 0 of 'negative'"),
        ("embedding", {"anchor": TEXTS, "positive": ["a", None, "b"]}, "Row 1 of 'positive'"),
        ("embedding", {"text": TEXTS, "pair": PAIRS, "score": [1, 4.2, 0]}, "Row 1 has the score 4.2.*Scale"),
        ("embedding", {"text": TEXTS, "pair": PAIRS, "score": [1, 0, None]}, "Row 2 has the score None"),
        ("embedding", {"text": TEXTS, "pair": PAIRS, "label": ["same"] * 3}, "one number"),
        ("question-answering", squad({"text": ["cat"], "answer_start": [3]}), "Row 0.*has ' ca' at answer_start=3"),
        ("question-answering", squad({"text": ["ca"], "answer_start": [-3]}), "answer_start=-3"),
        ("question-answering", squad({"text": "cat", "answer_start": 4}), 'Give {"text"'),
        ("question-answering", squad("cat"), 'Give {"text"'),
        ("question-answering", squad({"text": [], "answer_start": []}, None), "must be texts"),
        ("question-answering", squad({"text": [], "answer_start": []}, "a " * 45), "The question takes 48"),
        ("sequence-classification", [{"text": "a", "label": 0}, {"label": 1}], "Row 1 of 'text' is None"),
        ("sequence-classification", {"text": ["a " * 99], "label": [0]}, "past the model's limit of 48.*max_length=48"),
        ("masked-lm", {"input_ids": [[5, 6]], "attention_mask": [[1]]}, "a value for each"),
    ],
)
def test_bad_columns_are_named(read, head, data, message):
    with pytest.raises(jf.InputError, match=message):
        read(head, data)


def test_only_plain_pairs_need_others_in_their_batch(checkpoint):
    model = jf.load(checkpoint("bert", None).folder, head="embedding", key=jax.random.key(0))
    pair = {"anchor": [[5]], "positive": [[6]]}
    with pytest.raises(jf.InputError, match="at least 2 pairs"):
        jf.training.fit(model, pair)
    for more in ({"negative": [[7]]}, {"score": [0.5]}):
        with pytest.raises(jf.InputError, match="learning_rate"):  # The next check.
            jf.training.fit(model, pair | more, learning_rate=-1)


def test_a_language_model_learns_where_a_text_ends(checkpoint):
    folder = checkpoint("gpt2").folder
    model, tokenizer = jf.load(folder), jf.load_tokenizer(folder)
    examples = read_examples(model, {"text": ["the cat", "a<|endoftext|>"]}, tokenizer, None)
    assert examples.rows.ids.tolist() == [*tokenizer.encode("the cat"), END, *tokenizer.encode("a"), END]
