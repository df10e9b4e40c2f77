"""Losses, gradients and optimizer steps against PyTorch's."""

import copy

import jax
import numpy as np
import optax
import pytest

import jaxformers as jf
from jaxformers.checkpoints.names import plain_name, stored_weights
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights
from tests import tiny
from tests.resources import reference

IDS, MASK = tiny.pad(tiny.random_rows([9, 4, 12, 7]))
MASKED = np.where((np.arange(IDS.shape[1]) % 3 == 1) & (MASK == 1), IDS[::-1] + 1, -100).clip(max=tiny.VOCAB - 1)


def language_loss(model, batch, key=None):
    ids, mask, masked = batch
    logits = model(ids, mask, key=key).logits
    if model.head_name == "masked-lm":
        return jf.training.token_loss(logits, masked)
    return jf.training.next_token_loss(logits, ids, mask)


def torch_language_loss(model):
    torch = reference("torch")
    labels = np.where(MASK, IDS, -100) if model.config.model_type in tiny.DECODERS else MASKED
    return model(torch.tensor(IDS), attention_mask=torch.tensor(MASK), labels=torch.tensor(labels)).loss


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "ctrl"])
def test_loss_gradients_and_ten_adamw_steps_match_pytorch(checkpoint, model_type, tmp_path):
    torch, (theirs, folder) = reference("torch"), checkpoint(model_type)
    model, theirs, batch = jf.load(folder), copy.deepcopy(theirs), (IDS, MASK, MASKED)
    loss, gradients = jax.jit(jax.value_and_grad(language_loss))(model, batch)
    expected = torch_language_loss(theirs)
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-3)

    by_name = {plain_name(k, ARCHITECTURES[model_type]): v for k, v in theirs.named_parameters(remove_duplicate=False)}
    stored, compared, errors = stored_weights(model), set(), []
    for path, gradient in named_weights(gradients).items():
        parameters = [by_name[name] for name in stored[path].names]
        wanted = stored[path].join([parameter.grad.numpy() for parameter in parameters])
        errors.append(np.abs(gradient.get_value() - wanted).max() / np.abs(wanted).max())
        assert errors[-1] < 1e-3, path
        compared |= set(map(id, parameters))
    assert compared == set(map(id, theirs.parameters()))
    assert isinstance(optax.apply_updates(model, gradients), jf.Model)

    optimizer = optax.adamw(3e-3, weight_decay=0.1)
    step, state = jf.training.make_step(language_loss, optimizer), optimizer.init(jf.training.trainable(model))
    their_optimizer, first_table = torch.optim.AdamW(theirs.parameters(), 3e-3, weight_decay=0.1), model.backbone.words
    for _ in range(10):
        model, state, _ = step(model, state, batch)
        their_optimizer.zero_grad()
        torch_language_loss(theirs).backward()
        their_optimizer.step()
    after, expected = float(language_loss(model, batch)), torch_language_loss(theirs).item()
    assert after == pytest.approx(expected, rel=1e-3)
    assert after < 0.9 * float(loss)
    assert first_table.weight.get_value().is_deleted(), "the step should reuse its weights' memory"
    print(f"worst gradient {max(errors):.1e}, loss after ten steps {abs(after / expected - 1):.1e}")

    jf.export(model, tmp_path / "out")
    exported = type(theirs).from_pretrained(tmp_path / "out")
    assert exported.get_output_embeddings().weight is exported.get_input_embeddings().weight
    assert torch_language_loss(exported).item() == pytest.approx(expected, rel=1e-3)


def test_losses_match_pytorch():
    torch, rng = reference("torch"), np.random.default_rng(0)
    functional, tensor = torch.nn.functional, torch.tensor
    logits, others = rng.normal(size=(4, 3)).astype("f"), rng.normal(size=(6, 3)).astype("f")
    classes, several = np.array([2, 0, -100, 1]), (logits[::-1] > 0).astype("f")
    similarities = functional.normalize(tensor(logits)) @ functional.normalize(tensor(others)).T
    for ours, theirs in [
        (jf.training.classification_loss(logits, classes), functional.cross_entropy(tensor(logits), tensor(classes))),
        (
            jf.training.classification_loss(logits, several),
            functional.binary_cross_entropy_with_logits(tensor(logits), tensor(several)),
        ),
        (
            jf.training.classification_loss(logits[:, :1], logits[:, 1]),
            functional.mse_loss(tensor(logits[:, 0]), tensor(logits[:, 1])),
        ),
        (jf.training.contrastive_loss(logits, others), functional.cross_entropy(20 * similarities, torch.arange(4))),
    ]:
        assert float(ours) == pytest.approx(theirs.item(), rel=1e-5)


def test_labels_out_of_range_raise_or_give_nan():
    logits = np.zeros((2, 3), np.float32)
    with pytest.raises(ValueError, match="holds 3"):
        jf.training.token_loss(logits, [0, 3])
    assert np.isnan(jax.jit(jf.training.token_loss)(logits, np.array([0, -1])))
    assert jf.training.token_loss(logits, [-100, -100]) == 0


def test_distilbert_drops_what_pytorch_drops(checkpoint, monkeypatch):
    torch, (theirs, folder) = reference("torch"), checkpoint("distilbert", None)
    shapes, their_shapes, bernoulli = [], [], jax.random.bernoulli
    monkeypatch.setattr(jax.random, "bernoulli", lambda key, p, shape: shapes.append(shape) or bernoulli(key, p, shape))
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_, **__: their_shapes.append(tuple(x.shape)) or x)
    jax.eval_shape(lambda model: model(IDS[:3, :5], key=jax.random.key(0)), jf.load(folder))
    theirs(torch.tensor(IDS[:3, :5]))
    assert shapes == their_shapes != []
