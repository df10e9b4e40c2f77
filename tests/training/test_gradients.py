"""Losses, gradients and optimizer steps against PyTorch's."""

import copy
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import jaxformers as jf
from jaxformers.checkpoints.names import plain_name, stored_weights
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights
from tests import tiny
from tests.answers import recorded
from tests.compiles import equations
from tests.resources import has_pytorch, reference

IDS, MASK = tiny.pad(tiny.random_rows([9, 4, 12, 7]))
MASKED = np.where((np.arange(IDS.shape[1]) % 3 == 1) & (MASK == 1), IDS[::-1] + 1, -100).clip(max=tiny.VOCAB - 1)


def language_loss(model, batch, key=None):
    ids, mask, masked = batch
    logits = model(ids, mask, key=key).logits
    if model.head_name == "masked-lm":
        return jf.training.token_loss(logits, masked)
    return jf.training.next_token_loss(logits, ids, mask)


def torch_language_loss(model, batch):
    torch, (ids, mask, masked) = reference("torch"), batch
    labels = np.where(mask, ids, -100) if model.config.model_type in tiny.DECODERS else masked
    return model(torch.tensor(ids), attention_mask=torch.tensor(mask), labels=torch.tensor(labels)).loss


@recorded
def ten_steps_in_pytorch(model, batch):
    """(the first loss, each weight's names and first gradient, the last loss). A tied weight has several names."""
    model = copy.deepcopy(model)
    optimizer = reference("torch").optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
    named = list(model.named_parameters(remove_duplicate=False))
    for step in range(10):
        optimizer.zero_grad()
        loss = torch_language_loss(model, batch)
        loss.backward()
        if step == 0:
            first_loss = loss.item()
            gradients = [([n for n, other in named if other is p], p.grad.numpy().copy()) for p in model.parameters()]
        optimizer.step()
    return first_loss, gradients, torch_language_loss(model, batch).item()


@pytest.mark.slow(but="bert")
@pytest.mark.sweep(but="bert|gpt2")
@pytest.mark.parametrize("model_type", ["bert", "gpt2", "ctrl"])
def test_loss_gradients_and_ten_adamw_steps_match_pytorch(checkpoint, model_type, tmp_path):
    theirs, folder = checkpoint(model_type)
    model, batch = jf.load(folder), (IDS, MASK, MASKED)
    loss, gradients = jax.jit(jax.value_and_grad(language_loss))(model, batch)
    first_loss, their_gradients, expected = ten_steps_in_pytorch(theirs, batch)
    assert float(loss) == pytest.approx(first_loss, rel=1e-3)

    by_name = {plain_name(name, ARCHITECTURES[model_type]): x for names, x in their_gradients for name in names}
    stored, compared, errors = stored_weights(model), set(), []
    for path, gradient in named_weights(gradients).items():
        parts = [by_name[name] for name in stored[path].names]
        wanted = stored[path].join(parts)
        errors.append(np.abs(gradient.get_value() - wanted).max() / np.abs(wanted).max())
        assert errors[-1] < 1e-3, path
        compared |= set(map(id, parts))
    assert len(compared) == len(their_gradients)
    assert isinstance(optax.apply_updates(model, gradients), jf.Model)

    optimizer = optax.adamw(3e-3, weight_decay=0.1)
    step, state = jf.training.make_step(language_loss, optimizer), optimizer.init(jf.training.trainable(model))
    first_table = model.backbone.words
    for _ in range(10):
        model, state, _ = step(model, state, batch)
    after = float(language_loss(model, batch))
    assert after == pytest.approx(expected, rel=1e-3)
    assert after < 0.9 * float(loss)
    assert first_table.weight.get_value().is_deleted(), "the step should reuse its weights' memory"
    print(f"worst gradient {max(errors):.1e}, loss after ten steps {abs(after / expected - 1):.1e}")

    if has_pytorch():
        jf.export(model, tmp_path / "out")
        exported = type(theirs).from_pretrained(tmp_path / "out")
        assert exported.get_output_embeddings().weight is exported.get_input_embeddings().weight
        assert torch_language_loss(exported, batch).item() == pytest.approx(expected, rel=1e-3)


@recorded
def losses_in_pytorch(logits, others, classes, several):
    torch = reference("torch")
    functional = torch.nn.functional
    logits, others, classes, several = map(torch.tensor, (logits, others, classes, several))
    similarities = functional.normalize(logits) @ functional.normalize(others).T
    return [
        functional.cross_entropy(logits, classes).item(),
        functional.binary_cross_entropy_with_logits(logits, several).item(),
        functional.mse_loss(logits[:, 0], logits[:, 1]).item(),
        functional.cross_entropy(20 * similarities, torch.arange(4)).item(),
    ]


def test_losses_match_pytorch():
    rng = np.random.default_rng(0)
    logits, others = rng.normal(size=(4, 3)).astype("f"), rng.normal(size=(6, 3)).astype("f")
    classes, several = np.array([2, 0, -100, 1]), (logits[::-1] > 0).astype("f")
    ours = [
        jf.training.classification_loss(logits, classes),
        jf.training.classification_loss(logits, several),
        jf.training.classification_loss(logits[:, :1], logits[:, 1]),
        jf.training.contrastive_loss(logits, others),
    ]
    assert list(map(float, ours)) == pytest.approx(losses_in_pytorch(logits, others, classes, several), rel=1e-5)


def test_labels_out_of_range_raise_or_give_nan():
    logits = np.zeros((2, 3), np.float32)
    with pytest.raises(ValueError, match="holds 3"):
        jf.training.token_loss(logits, [0, 3])
    assert np.isnan(jax.jit(jf.training.token_loss)(logits, np.array([0, -1])))
    assert jf.training.token_loss(logits, [-100, -100]) == 0


@recorded
def shapes_that_pytorch_drops(model, ids):
    shapes, torch = [], reference("torch")
    with mock.patch.object(torch.nn.functional, "dropout", lambda x, *_, **__: shapes.append(tuple(x.shape)) or x):
        model(torch.tensor(ids))
    return shapes


def test_distilbert_drops_what_pytorch_drops(checkpoint):
    theirs, folder = checkpoint("distilbert", None)
    traced = jax.make_jaxpr(lambda model: model(IDS[:3, :5], key=jax.random.key(0)))(jf.load(folder))
    shapes = [step.params["shape"] for step in equations(traced) if step.primitive.name == "random_bits"]
    assert list(map(list, shapes)) == shapes_that_pytorch_drops(theirs, IDS[:3, :5]) != []
