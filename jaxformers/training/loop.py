"""`fit`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array
from tqdm import tqdm

from jaxformers.batching.running import prefetch
from jaxformers.errors import InputError, check_integer, check_number
from jaxformers.hub.sources import Source
from jaxformers.layers.lora import has_lora
from jaxformers.layers.sharding import axis_size
from jaxformers.models.model import Model, with_vision
from jaxformers.models.placement import on_mesh, with_mesh
from jaxformers.models.weights import check_model, with_weights
from jaxformers.programs.program import OpenProgram, Program
from jaxformers.text.tokenizer import Tokenizer
from jaxformers.training.batches import Batcher, in_batches
from jaxformers.training.columns import Data
from jaxformers.training.evaluation import evaluate_examples
from jaxformers.training.examples import read_examples
from jaxformers.training.objective import batch_loss
from jaxformers.training.step import Weights, compile_update, make_update, split, state_on_mesh, with_trained
from jaxformers.training.step_groups import over_group, stack, step_groups
from jaxformers.training.storage import SavedRun, digest


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The trained model, the loss at each step, and what `evaluate` gave after each epoch."""

    model: Model
    losses: tuple[float, ...] = dataclasses.field(repr=False)
    evaluations: tuple[dict[str, float], ...]


def fit(
    model: Model,
    data: Data,
    *,
    tokenizer: Tokenizer | None = None,
    validation: Data | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_length: int | None = None,
    accumulate: int = 1,
    remat: bool = False,
    compute_dtype: str = "float32",
    folder: Source | None = None,
    save_every: int = 500,
    seed: int = 0,
    mesh: Mesh | None = None,
    progress: bool = True,
    on_step: Callable[[int, float], Any] | None = None,
) -> FitResult:
    """Train a copy of `model`, with the loss that its head calls for. docs/training.md has the details.

    Args:
        data: A dict of columns, a list of dicts, a DataFrame or a `datasets.Dataset`, with the columns that the head
            needs: "text" and "label"; "anchor", "positive" and "negative"; "messages"; and others.
        validation: Columns to evaluate on after each epoch.
        learning_rate: The peak for the default optimizer: 5e-5, or 1e-3 with LoRA.
        max_length: Cuts longer texts. Without it, a text past the model's limit is an error.
        accumulate: Runs each batch in this many parts, for the same step in less memory.
        folder: Where the run is saved, every `save_every` steps and each epoch. The same call resumes it.
        on_step: Called with the number of steps done and the last one's loss.
    """
    check_model(model)
    for name, value in (("epochs", epochs), ("batch_size", batch_size), ("save_every", save_every)):
        check_integer(name, value, 1)
    check_integer("accumulate", accumulate, 1, batch_size)
    check_integer("seed", seed, 0, 2**31 - 1)
    saved = None if folder is None else SavedRun(folder)
    verbatim = saved is not None and saved.is_verbatim
    examples = read_examples(model, data, tokenizer, max_length, verbatim=verbatim)
    held_out = (
        None if validation is None else read_examples(model, validation, tokenizer, max_length, verbatim=verbatim)
    )
    lacks_negatives = examples.rows_each == 2 and examples.row_labels is None
    if lacks_negatives and min(batch_size, examples.size) < 2 * accumulate:
        raise InputError("The other pairs of a batch are the negatives. Give each of its parts at least 2 pairs.")
    per_epoch = math.ceil(examples.size / batch_size)
    steps = epochs * per_epoch
    if optimizer is None:
        rate = (1e-3 if has_lora(model) else 5e-5) if learning_rate is None else learning_rate
        optimizer = _default_optimizer(learning_rate := check_number("learning_rate", rate, above=0), steps)
    elif learning_rate is not None:
        raise InputError("An optimizer has its own rate. Pass learning_rate or optimizer, not both.")
    update = make_update(batch_loss, optimizer, accumulate, remat, compute_dtype)
    run_group = compile_update(over_group(update), remat, OpenProgram)

    # Texts never reach an image tower, which weight decay would only wear down.
    tower, model, given_mesh = model.vision, with_mesh(with_vision(model, None), mesh), mesh or model.mesh
    weights, frozen = split(model)
    weights = jax.tree.map(jnp.copy, weights)  # Steps overwrite them, and the caller's model must last.
    state = state_on_mesh(jax.tree.map(jnp.asarray, optimizer.init(weights)), model.mesh)
    history: dict[str, list] = {"losses": [], "evaluations": []}
    if saved is not None:
        numbers = {"epochs": epochs, "batch_size": batch_size, "accumulate": accumulate, "seed": seed}
        settings: dict[str, Any] = {name: int(value) for name, value in numbers.items()}
        settings |= {"learning_rate": learning_rate, "compute_dtype": compute_dtype}
        settings |= {"model": saved.model_digest(model), "data": digest(examples)}
        (weights, state), history = saved.resume(settings, (weights, state), history)
    losses, start = history["losses"], len(history["losses"])

    # Batches, masks and dropout depend only on the seed and the step, so a resumed run repeats nothing.
    def members() -> Iterator[np.ndarray]:
        for epoch in range(epochs):
            yield from in_batches(np.random.default_rng([seed, epoch]).permutation(examples.size), batch_size)

    batcher = Batcher(examples, members(), accumulate, axis_size(model.mesh, "data"))
    key = jax.random.key(seed)

    def pauses(step: int) -> bool:
        return step % per_epoch == 0 or (saved is not None and step % save_every == 0)

    remaining = itertools.islice(enumerate(members(), 1), start, None)
    batches = ((step, batcher(one, np.random.default_rng([seed, step, 1]))[0]) for step, one in remaining)
    with tqdm(total=steps, initial=start, unit="step", disable=not progress) as bar:
        for group in prefetch(stack, step_groups(batches, pauses)):
            weights, state, values = run_group(weights, state, frozen, group, key)
            for loss in np.asarray(values)[: group.size].tolist():
                losses.append(loss)
                _require_finite(math.isfinite(loss), f"The loss is {loss} at step {len(losses)}")
                if on_step is not None:
                    on_step(len(losses), loss)
            bar.set_postfix({"loss": losses[-1], **(history["evaluations"] or [{}])[-1]}, refresh=False)
            bar.update(group.size)
            if not pauses(step := len(losses)):
                continue
            _require_finite(bool(_all_finite(weights)), f"The weights are not finite after step {step}")
            if held_out is not None and step % per_epoch == 0:
                current = with_weights(model, weights)
                history["evaluations"].append(evaluate_examples(current, held_out, batch_size // accumulate))
                bar.set_postfix(history["evaluations"][-1])
            if saved is not None:
                saved.write((weights, state), history)
    trained = on_mesh(with_vision(with_trained(model, weights), tower), given_mesh)
    return FitResult(trained, tuple(losses), tuple(history["evaluations"]))


def _default_optimizer(peak: float, steps: int) -> optax.GradientTransformation:
    """BERT's recipe: clipping, decay of matrices only, and a rate that rises for a tenth of the run and then falls."""
    rising = steps // 10
    ramps = [optax.linear_schedule(0.0, peak, max(rising, 1)), optax.linear_schedule(peak, 0.0, steps - rising)]
    adamw = optax.adamw(
        optax.join_schedules(ramps, [rising]),
        weight_decay=0.01,
        mask=lambda weights: jax.tree.map(lambda weight: weight.ndim == 2, weights),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


@Program
def _all_finite(weights: Weights) -> Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()


def _require_finite(finite: bool, problem: str) -> None:
    if not finite:
        raise FloatingPointError(
            f"{problem}, so training has stopped, and that step is not saved. "
            "Lower the learning rate, or check the model's weights and the labels."
        )
