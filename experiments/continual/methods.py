"""Continual learners: SGD, multi-task training, EWC, A-GEM and OGD."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from experiments.continual.tasks import Examples, Params, apply_mlp
from fedjax_unlearn import ogd

BATCH_SIZE = 10
FISHER_EXAMPLES = 1000
# A-GEM's reference gradient is taken on this many remembered examples at each step.
REFERENCE_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Point:
    """One run. The defaults are the paper's.

    Attributes:
        benchmark: "permuted", "rotated" or "split".
        method: "sgd", "multitask", "ewc", "agem", "ogd-all", "ogd-ave" or "ogd-gtl".
        memory: What each task leaves behind: directions for OGD, examples for A-GEM.
        degrees: The rotation from one task to the next.
        project_every: OGD projects the sum of this many steps. At 1 it is the paper's method.
        ewc_strength: The weight of EWC's penalty.
        tuning: Whether to score on the last sixth of the training set, and train on the rest.
    """

    benchmark: str
    method: str
    seed: int = 0
    num_tasks: int = 5
    epochs: int = 5
    learning_rate: float = 1e-3
    memory: int = 200
    degrees: float = 10
    project_every: int = 1
    ewc_strength: float = 0
    tuning: bool = False


def _loss(params: Params, batch: Examples) -> jax.Array:
    logits = apply_mlp(params, batch)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


@jax.jit
def accuracy(params: Params, examples: Examples) -> jax.Array:
    """The percentage of examples that are classified correctly."""
    return 100 * (apply_mlp(params, examples).argmax(1) == examples.labels).mean()


@jax.jit
def _fisher(params: Params, examples: Examples, key: jax.Array) -> Params:
    """The diagonal of the Fisher information, with labels drawn from the model."""
    drawn = examples._replace(labels=jax.random.categorical(key, apply_mlp(params, examples)))

    def add(total: Params, example: Examples) -> tuple[Params, None]:
        grads = jax.grad(_loss)(params, example.take(None))
        return jax.tree.map(lambda t, g: t + g**2 / len(drawn.labels), total, grads), None

    return jax.lax.scan(add, optax.tree.zeros_like(params), drawn)[0]


def remember(point: Point, memory: Any, params: Params, task: Examples, key: jax.Array) -> Any:
    """Adds a finished task to what the method carries, which starts as None."""
    order_key, label_key = jax.random.split(key)
    order = jax.random.permutation(order_key, len(task.labels))
    if point.method == "agem":
        kept = task.take(order[: point.memory])
        return kept if memory is None else jax.tree.map(lambda *x: jnp.concat(x), memory, kept)
    if point.method == "ewc":
        # The tasks' penalties add up to one quadratic, with gradient `curvature * w - pull`.
        fisher = _fisher(params, task.take(order[:FISHER_EXAMPLES]), label_key)
        curvature = optax.tree.scale(point.ewc_strength, fisher)
        terms = curvature, optax.tree.mul(curvature, params)
        return terms if memory is None else optax.tree.add(memory, terms)
    if point.method.startswith("ogd-"):
        variant = point.method.removeprefix("ogd-")
        if memory is None:
            memory = ogd.project_examples(apply_mlp, point.memory * point.num_tasks).init(params)
        per_example = apply_mlp(params, task.take(order[:1])).size if variant == "all" else 1
        kept = task.take(order[: point.memory // per_example])
        return ogd.protect_examples(memory, params, kept, kept.labels, variant)
    return None


def _gradient(method: str, params: Params, batch: Examples, memory: Any, key: jax.Array) -> Params:
    grads = jax.grad(_loss)(params, batch)
    if method == "ewc":
        return jax.tree.map(lambda g, w, c, pull: g + c * w - pull, grads, params, *memory)
    if method == "agem":
        index = jax.random.randint(key, (REFERENCE_BATCH_SIZE,), 0, len(memory.labels))
        reference = jax.grad(_loss)(params, memory.take(index))
        conflict = jnp.minimum(optax.tree.vdot(grads, reference), 0)
        scale = conflict / jnp.maximum(optax.tree.vdot(reference, reference), 1e-30)
        return optax.tree.add_scale(grads, -scale, reference)
    return grads


@functools.partial(jax.jit, static_argnames="method")
def _train(
    method: str, params: Params, memory: Any, data: Examples, plan: Any, learning_rate: float
) -> Params:
    """Runs a plan: batch indices `[groups, steps, batch]` and keys `[groups, steps]`."""

    def step(params: Params, planned: Any) -> tuple[Params, None]:
        grads = _gradient(method, params, data.take(planned[0]), memory, planned[1])
        return optax.tree.add_scale(params, -learning_rate, grads), None

    def group(params: Params, planned: Any) -> tuple[Params, None]:
        moved, _ = jax.lax.scan(step, params, planned)
        if method != "ogd":
            return moved, None
        tx = ogd.project_examples(apply_mlp, ogd.info(memory).capacity)
        updates, _ = tx.update(optax.tree.sub(moved, params), memory)
        return optax.apply_updates(params, updates), None

    return jax.lax.scan(group, params, plan)[0]


def train_task(
    point: Point, params: Params, memory: Any, data: Examples, task_size: int, key: jax.Array
) -> Params:
    """Trains for `point.epochs` epochs of `task_size` examples each, drawn from `data`."""
    order_key, step_key = jax.random.split(key)
    epochs = [
        jax.random.permutation(epoch_key, len(data.labels))[:task_size]
        for epoch_key in jax.random.split(order_key, point.epochs)
    ]
    method = "sgd" if memory is None else point.method.split("-")[0]
    steps = point.project_every if method == "ogd" else 1
    groups = point.epochs * task_size // (steps * BATCH_SIZE)
    index = jnp.concat(epochs)[: groups * steps * BATCH_SIZE].reshape(groups, steps, BATCH_SIZE)
    plan = index, jax.random.split(step_key, (groups, steps))
    return _train(method, params, memory, data, plan, point.learning_rate)
