import copy
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxformers as jf
from jaxformers.checkpoints.reading.assembly import empty_model, read_config
from jaxformers.training.batches import Batcher
from jaxformers.training.examples import read_examples
from jaxformers.training.step import compile_update, make_update, split
from tests import tiny
from tests.answers import recorded
from tests.resources import reference

ROWS = tiny.random_rows([9, 4, 40, 7, 2, 33, 21, 5, 30, 11])
CLASSES = [index % 3 for index in range(len(ROWS))]
DATA = {"text": ROWS, "label": CLASSES}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_hidden_layers": 1}


@pytest.fixture
def classifier(checkpoint):
    return checkpoint("bert", "sequence-classification", num_labels=3, **NO_DROPOUT)


def fit(model, data=DATA, **options):
    return jf.training.fit(model, data, **{"batch_size": 4, "progress": False} | options)


def torch_loss(model, rows, labels):
    torch, (ids, mask) = reference("torch"), tiny.pad(rows)
    if isinstance(labels[0], list) and model.config.problem_type is None and "Sequence" not in type(model).__name__:
        labels = np.where(mask, tiny.pad(labels)[0], -100)
    return model(torch.tensor(ids), attention_mask=torch.tensor(mask), labels=torch.tensor(labels)).loss


@recorded
def loss_in_pytorch(model, rows, labels):
    return torch_loss(copy.deepcopy(model), rows, labels).item()


@recorded
def trained_in_pytorch(model, rows, classes):
    """(each step's loss, the logits afterwards, the loss afterwards)"""
    torch, model = reference("torch"), copy.deepcopy(model)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": (n - 1) / 100} for n in (1, 2)]
    optimizer, losses = torch.optim.AdamW(groups, 3e-3), []
    schedule = reference("transformers").get_linear_schedule_with_warmup(optimizer, 1, 12)
    for epoch in range(4):
        for members in np.split(np.random.default_rng([0, epoch]).permutation(10), [4, 8]):
            optimizer.zero_grad()
            losses.append(torch_loss(model, [rows[i] for i in members], [classes[i] for i in members]))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    logits = tiny.torch_outputs(model, *tiny.pad(rows))["logits"]
    return [loss.item() for loss in losses], logits, torch_loss(model, rows, classes).item()


@recorded
def contrastive_loss_in_pytorch(model, rows):
    """Summed over five pairs, in batches of three and two."""
    torch = reference("torch")
    means = torch.cat([model(torch.tensor([row]))[0].mean(1) for row in rows]).detach()
    anchors, positives = torch.nn.functional.normalize(means).split(5)
    return sum(
        torch.nn.functional.cross_entropy(20 * a @ p.T, torch.arange(len(a)), reduction="sum").item()
        for a, p in zip(anchors.split(3), positives.split(3), strict=True)
    )


@pytest.mark.slow
@pytest.mark.sweep(but="^{}$|remat")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 3, "remat": True},
        {"mesh": (2, 1)},
        {"mesh": (1, 2)},
    ],
    ids=str,
)
def test_fit_follows_the_same_recipe_in_pytorch(classifier, options):
    theirs, model = classifier.torch, jf.load(classifier.folder)
    if "mesh" in options:
        options = {"mesh": jax.make_mesh(options["mesh"], ("data", "model"))}
    ids, mask = tiny.pad(ROWS)
    result = fit(model, epochs=4, learning_rate=3e-3, validation=DATA, **options)
    tiny.assert_close(model(ids, mask).logits, tiny.torch_outputs(theirs, ids, mask)["logits"])

    losses, logits, last_loss = trained_in_pytorch(theirs, ROWS, CLASSES)
    tiny.assert_close(result.losses, losses)
    tiny.assert_close(result.model(ids, mask).logits, logits)
    expected = {"loss": last_loss, "accuracy": np.mean(logits.argmax(-1) == CLASSES)}
    assert len(result.evaluations) == 4
    assert result.evaluations[-1] == pytest.approx(expected, abs=1e-3)
    assert result.model.mesh == options.get("mesh")


@pytest.mark.parametrize(
    ("model_type", "head", "config", "labels"),
    [
        ("bert", "token-classification", {}, [[-100] + [id_ % 2 for id_ in row[1:]] for row in ROWS]),
        ("bert", "masked-lm", {}, [[id_ - 1 if id_ % 2 else -100 for id_ in row] for row in ROWS]),
        ("gpt2", "causal-lm", {}, None),
        ("gpt2", "causal-lm", {}, [[-100] * 3 + row[3:] if len(row) > 3 else row for row in ROWS]),
        ("bert", "sequence-classification", {"num_labels": 1}, [len(row) / 10 for row in ROWS]),
        ("bert", "sequence-classification", {}, [[float(row[0] % 2), float(row[1] % 2)] for row in ROWS]),
    ],
    ids=["tags", "masked", "causal", "completions", "regression", "several labels"],
)
def test_each_head_has_pytorchs_loss(checkpoint, model_type, head, config, labels):
    theirs, folder = checkpoint(model_type, head, **config)
    data = {"text": ROWS} | ({"label": labels} if labels else {})
    loss = jf.training.evaluate(jf.load(folder), data, batch_size=4)["loss"]
    assert loss == pytest.approx(loss_in_pytorch(theirs, ROWS, labels or ROWS), rel=1e-4)


def test_contrastive_loss_ignores_the_empty_places_of_a_batch(classifier):
    model = jf.load(classifier.folder, head="embedding", key=jax.random.key(0))
    expected = contrastive_loss_in_pytorch(classifier.torch.base_model, ROWS)
    loss = jf.training.evaluate(model, {"text": ROWS[:5], "pair": ROWS[5:]}, batch_size=3)["loss"]
    assert loss == pytest.approx(expected / 5, rel=1e-3)


def test_masking_follows_berts_recipe(checkpoint):
    folder = checkpoint("bert").folder
    tokenizer, members = jf.load_tokenizer(folder), np.arange(500)
    examples = read_examples(jf.load(folder), {"text": ["cat " * 40] * 500}, tokenizer, None)
    batch, count = Batcher(examples, [members])(members, np.random.default_rng(0))
    (cat,), chosen = tokenizer.encode("cat", add_special_tokens=False), batch.labels != -100
    assert set(batch.labels[chosen]) == {cat}
    assert count / 20_000 == pytest.approx(0.15, abs=0.01)
    shown = batch.packed.ids[chosen]
    assert [np.mean(shown == tokenizer.mask_token_id), np.mean(shown == cat)] == pytest.approx([0.8, 0.1], abs=0.03)


def test_batches_hold_every_row_in_few_shapes(checkpoint):
    model = jf.load(checkpoint("gpt2", n_positions=512).folder)
    lengths = np.random.default_rng(0).lognormal(3, 0.6, 4000).astype(int).clip(2, 512)
    rows, members = tiny.random_rows(lengths), np.split(np.arange(4000), 250)
    batcher = Batcher(read_examples(model, {"text": rows}, None, None), members)
    packed = [batcher(one, None)[0].packed for one in members]
    assert len({one.ids.shape for one in packed}) == 2
    assert [one.ids[one.rows == slot].tolist() for one in packed for slot in range(16)] == rows


@pytest.mark.slow
def test_bfloat16_compute_on_a_16_bit_model_keeps_small_updates(classifier):
    model = jf.load(classifier.folder, dtype="bfloat16")
    rounded, exact = (fit(model, learning_rate=1e-5, compute_dtype=dtype) for dtype in ("bfloat16", "float32"))
    assert rounded.losses != exact.losses
    assert rounded.losses == pytest.approx(exact.losses, rel=0.02)
    before, after = (
        jf.training.trainable(one)["backbone.blocks.0.attention.out.weight"] for one in (model, rounded.model)
    )
    assert rounded.model.dtype == "float32"
    assert np.mean(before != after) > 0.9  # Steps this small would be rounded away in bfloat16.


@pytest.mark.slow
@pytest.mark.optimized
def test_remat_needs_less_memory():
    # Random weights will do, so this also runs on the newest JAX, whose compiler may have changed.
    sizes = {"model_type": "gpt2", "vocab_size": 8, "n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 48}
    shapes = empty_model(read_config(sizes, None, "test"), None, None, False, None)
    weights, frozen = split(jax.tree.map(lambda x: jax.numpy.zeros(x.shape), shapes))
    optimizer, ids = optax.sgd(0.1), np.ones((16, 48), np.int32)

    def scratch(remat):
        update = make_update(lambda model, ids, key: model(ids).last_hidden_state.std(), optimizer, 1, remat, "float32")
        program = compile_update(update, remat).lower(weights, optimizer.init(weights), frozen, ids, None).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(True) < 0.6 * scratch(False)


RUN = """
import os, signal, sys
import jaxformers as jf
from tests.training.test_fit import fit

source, folder, kill_at = sys.argv[1:]
def on_step(step, loss):
    print(step, flush=True)
    if step == int(kill_at):
        os.kill(os.getpid(), signal.SIGKILL)
result = fit(jf.load(source), epochs=4, learning_rate=1e-2, folder=folder, save_every=2, on_step=on_step)
jf.save(result.model, folder + "/model")
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(checkpoint, tmp_path, request):
    source = checkpoint("bert", "sequence-classification", num_labels=3, num_hidden_layers=1).folder

    def run(name, kill_at=0):
        command = [sys.executable, "-c", RUN, source, tmp_path / name, str(kill_at)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
        assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stderr
        return list(map(int, done.stdout.split()))

    assert run("alone") == list(range(1, 13))
    run("killed", kill_at=5)
    assert run("killed") == list(range(5, 13))
    alone, killed = ((tmp_path / name / "model/weights.safetensors").read_bytes() for name in ("alone", "killed"))
    assert alone == killed

    model, options = jf.load(source), {"epochs": 4, "learning_rate": 1e-2, "folder": tmp_path / "killed"}
    assert len(fit(model, **options).losses) == 12
    with pytest.raises(ValueError, match="another data"):
        fit(model, DATA | {"label": [0] * 10}, **options)
    with pytest.raises(ValueError, match=r"another seed \(0, not 1\)"):
        fit(model, seed=1, **options)


def test_fit_stops_when_the_loss_is_not_finite(classifier, tmp_path):
    with pytest.raises(FloatingPointError, match=r"at step 2.*Lower the learning rate"):
        fit(jf.load(classifier.folder), optimizer=optax.sgd(1e38), folder=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ROWS, {}, "dict of columns"),
        ({"text": ROWS}, {}, "no column 'label'"),
        ({"text": ROWS, "lable": CLASSES}, {}, "Did you mean 'label'"),
        ({"text": ROWS, "label": [0]}, {}, "Make them equal"),
        ({"text": [], "label": []}, {}, "an item for each example"),
        ({"text": ["a"], "label": [0]}, {}, "tokenizer="),
        ({"text": [[5]], "label": [3]}, {}, "holds 3.*is 3"),
        ({"text": [[5]], "label": ["good"]}, {}, "no label 'good'"),
        ({"text": [[5]], "label": [0.5]}, {}, "whole numbers"),
        ({"text": [[5]], "label": [None]}, {}, "missing"),
        ({"text": [[]], "label": [0]}, {}, "0 tokens"),
        (DATA, {"accumulate": 5}, "accumulate=5"),
        (DATA, {"compute_dtype": "float16"}, "compute_dtype"),
        (DATA, {"optimizer": optax.sgd(0.1), "learning_rate": 0.1}, "not both"),
    ],
)
def test_bad_input_is_named(classifier, data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(jf.load(classifier.folder), data, **options)
