"""A step of `fit` on each shape of data has the loss and gradients of sentence-transformers or transformers."""

import copy

import jax
import numpy as np
import optax
import pytest

import jaxformers as jf
from jaxformers.checkpoints.names import plain_name, stored_weights
from jaxformers.models.registry import ARCHITECTURES
from tests.resources import needs_pytorch, reference
from tests.text.test_chat import with_template
from tests.training.test_fit import NO_DROPOUT
from tests.training.test_replies import CHATS, PLAIN, TAGGED

pytestmark = [pytest.mark.slow, needs_pytorch]

ANCHORS = ["the cat", "a b c d e f", "why?", "the 3 cats", "no"]
POSITIVES = ["cat: the end", "b c", "so, the cat", "three", "the the the cat"]
NEGATIVES = ["dog", "the end of it", "z", "4 5 6", "yes!"]
CONTEXT = "the cat sat on a mat, then ran to the big red barn by 9."
SQUAD = {
    "id": ["a", "b", "c", "d"],
    "title": ["Cats"] * 4,
    "context": [CONTEXT, CONTEXT, "the cat ate", "the cat"],
    "question": ["who?", "to?", "did?", "why?"],
    "answers": [
        {"text": ["cat", "the cat"], "answer_start": [4, 0]},
        {"text": ["red barn"], "answer_start": [CONTEXT.index("red")]},
        {"text": ["ate"], "answer_start": [8]},
        {"text": [], "answer_start": []},
    ],
}
RATE = 1024.0  # So large that a step is its gradient, with little lost to rounding.


def assert_same_step(model, data, theirs, their_loss, **options):
    """`data` goes in as a `datasets.Dataset`, in one batch with empty places."""
    dataset = reference("datasets").Dataset.from_dict(data)
    result = jf.training.fit(model, dataset, optimizer=optax.sgd(RATE), batch_size=12, progress=False, **options)
    their_loss.backward()
    architecture = ARCHITECTURES[model.config.model_type]
    gradients = {
        plain_name(name, architecture): np.zeros(weight.shape) if weight.grad is None else weight.grad.numpy()
        for name, weight in theirs.named_parameters(remove_duplicate=False)
    }
    before, after, stored = jf.training.trainable(model), jf.training.trainable(result.model), stored_weights(model)
    errors = {}
    for path in before:
        wanted = stored[path].join([gradients[name] for name in stored[path].names])
        gradient = (np.asarray(before[path]) - np.asarray(after[path])) / RATE
        # A bias before a softmax over tokens has no gradient, so there is a floor.
        errors[path] = np.abs(gradient - wanted).max() / max(np.abs(wanted).max(), 0.01)
    print(f"loss {abs(result.losses[0] / their_loss.item() - 1):.1e}, worst gradient {max(errors.values()):.1e}")
    assert result.losses == pytest.approx([their_loss.item()], rel=1e-4)
    assert {path: error for path, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize(
    ("loss", "data", "options"),
    [
        ("MultipleNegativesRankingLoss", {"anchor": ANCHORS, "positive": POSITIVES, "negative": NEGATIVES}, {}),
        (
            "MultipleNegativesRankingLoss",
            {"query": ANCHORS, "answer": POSITIVES, "negative_1": NEGATIVES, "negative_2": ["q", "r s", "t", "u", "v"]},
            {},
        ),
        (
            "CosineSimilarityLoss",
            {"sentence1": ANCHORS, "sentence2": POSITIVES, "score": [0.9, 0.0, 0.25, 1.0, -0.5]},
            {"accumulate": 2},
        ),
    ],
    ids=["triplets", "two negatives", "scored pairs"],
)
def test_embedding(checkpoint, loss, data, options):
    folder, torch = checkpoint("bert", None, **NO_DROPOUT).folder, reference("torch")
    theirs = reference("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    features = [theirs.preprocess(column) for name, column in data.items() if name != "score"]
    criterion = getattr(reference("sentence_transformers.sentence_transformer.losses"), loss)(theirs)
    expected = criterion(features, torch.tensor(data.get("score", [])))
    model = jf.load(folder, head="embedding", key=jax.random.key(0))
    assert_same_step(model, data, theirs[0].auto_model, expected, tokenizer=jf.load_tokenizer(folder), **options)


@pytest.mark.parametrize("mesh", [None, (2, 2)], ids=str)
def test_question_answering(checkpoint, mesh):
    original, folder = checkpoint("bert", "question-answering", **NO_DROPOUT)
    theirs, torch = copy.deepcopy(original), reference("torch")
    tokenizer, losses, spans = reference("transformers").AutoTokenizer.from_pretrained(folder), [], []
    for question, context, answers in zip(SQUAD["question"], SQUAD["context"], SQUAD["answers"], strict=True):
        overlap = (32 - len(tokenizer.tokenize(question)) - 3) // 2
        windows = tokenizer(
            question, context, truncation="only_second", max_length=32, stride=overlap, return_overflowing_tokens=True
        )
        for index in range(len(windows["input_ids"])):
            span = [None]
            if answers["text"]:
                first = answers["answer_start"][0]
                span = [windows.char_to_token(index, at, 1) for at in (first, first + len(answers["text"][0]) - 1)]
            spans.append([0, 0] if None in span else span)
            # One at a time, since transformers lets padding compete for the answer.
            inputs = {name: torch.tensor([windows[name][index]]) for name in ("input_ids", "token_type_ids")}
            start, end = torch.tensor(spans[-1])[:, None]
            losses.append(theirs(**inputs, start_positions=start, end_positions=end).loss)
    assert 1 < spans.count([0, 0]) <= len(spans) - 3, "some windows of a long context should miss its answer"
    options = {"tokenizer": jf.load_tokenizer(folder), "max_length": 32, "accumulate": 2}
    model = jf.load(folder, mesh=mesh and jax.make_mesh(mesh, ("data", "model")))
    assert_same_step(model, SQUAD, theirs, torch.stack(losses).mean(), **options)


def test_chats(checkpoint, tmp_path_factory):
    """transformers needs the assistant's part tagged in the template. Ours is given the same one without the tags."""
    original, folder = checkpoint("llama", num_hidden_layers=1, max_position_embeddings=128)
    theirs, torch = copy.deepcopy(original), reference("torch")
    plain, tagged = (with_template(tmp_path_factory.mktemp("chat"), template) for template in (PLAIN, TAGGED))
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(tagged, pad_token="<unk>", padding_side="right")
    batch = tokenizer.apply_chat_template(CHATS, padding=True, return_tensors="pt", return_assistant_tokens_mask=True)
    labels = torch.where(batch.pop("assistant_masks") == 1, batch["input_ids"], -100)
    expected = theirs(**batch, labels=labels).loss
    assert_same_step(jf.load(folder), {"messages": CHATS}, theirs, expected, tokenizer=jf.load_tokenizer(plain))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_recipes_prompts_go_before_queries_and_documents(checkpoint, tmp_path, include_prompt):
    library, torch = reference("sentence_transformers"), reference("torch")
    theirs = library.SentenceTransformer(
        str(checkpoint("bert", None).folder), prompts={"query": "q: ", "document": "the d: "}
    )
    theirs.set_pooling_include_prompt(include_prompt)
    theirs.save(str(tmp_path), create_model_card=False)
    queries = theirs.encode_query(ANCHORS, normalize_embeddings=True)
    documents = theirs.encode_document(POSITIVES, normalize_embeddings=True)
    expected = torch.nn.functional.cross_entropy(torch.tensor(20 * queries @ documents.T), torch.arange(len(ANCHORS)))
    data = {"anchor": ANCHORS, "positive": POSITIVES}
    found = jf.training.evaluate(jf.load(tmp_path), data, tokenizer=jf.load_tokenizer(tmp_path))
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-4)
