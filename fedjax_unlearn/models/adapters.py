"""Wraps Flax Linen and NNX modules as a `Model`, and a `Model` in another scale or precision."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike

from fedjax_unlearn._internal import tasks
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.imports import is_a
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model
from fedjax_unlearn.models import convolutions, modes
from fedjax_unlearn.models.modes import mode_arguments


class ModelSpec(NamedTuple):
    """The argument of a model factory.

    Attributes:
        input_shape: The shape of one example; inputs are `[n, *input_shape]` float32, or
            int32 if the data's are integers and the model takes those.
        num_outputs: The number of classes, or 1 for regression.
        task: `classification`, with logits as outputs, or `regression`.

    Examples:
        >>> def factory(spec):
        ...     return nn.Dense(spec.num_outputs)
        >>> spec = ModelSpec((5,), 3, "classification")
        >>> as_model(factory(spec), spec).init_fn(jax.random.key(0))["kernel"].shape
        (5, 3)
    """

    input_shape: tuple[int, ...]
    num_outputs: int
    task: Literal["classification", "regression"]


def as_model(module: Any, spec: ModelSpec, input_dtype: DTypeLike = jnp.float32) -> Model:
    """Makes a `Model` of a Linen or NNX module, with the task's usual loss.

    The module is called on `[n, *input_shape]` inputs of `input_dtype`. If it has an argument named
    `train`, `training`, `is_training`, `deterministic` or `use_running_average`, that is set to the
    mode. For two classes it may give one logit, the second class's. An NNX module starts from the
    parameters that it holds, whatever the seed.

    Args:
        module: A Linen module or an NNX module. A `Model` is returned as it is.
        spec: The shape of the inputs, the number of outputs, and the task.
        input_dtype: The type of the inputs.

    Examples:
        >>> model = as_model(nn.Dense(3), ModelSpec((5,), 3, "classification"))
        >>> model.apply_fn(model.init_fn(jax.random.key(0)), jnp.ones((2, 5))).shape
        (2, 3)
    """
    loss_fn = tasks.TASKS[spec.task].loss_fn
    sample = np.zeros((2, *spec.input_shape), input_dtype)
    if isinstance(module, Model):
        model = module
    elif isinstance(module, nn.Module):
        model = _from_linen(module, sample, loss_fn)
    elif is_a(module, "flax.nnx", "Module"):
        from fedjax_unlearn.models import nnx_modules

        model = nnx_modules.as_model(module, sample, loss_fn)
    else:
        raise InputError(
            f"The model is a {type(module).__name__}; it must be a Linen module, an NNX module or "
            "a federated.Model."
        )
    return model if model is module else with_two_logits(model, spec, sample)


def with_two_logits(model: Model, spec: ModelSpec, sample: np.ndarray) -> Model:
    """Gives the first of two classes a logit of 0, if the model has only one output.

    Args:
        model: The model.
        spec: Its inputs and outputs. Only a classifier of two classes is changed.
        sample: `[n, *input_shape]`, to trace the model with.
    """

    def trace(key: jax.Array) -> jax.Array:
        stats = model.init_stats_fn(key) if model.init_stats_fn else None
        return model.bind(stats)(model.init_fn(key), jnp.asarray(sample))

    if (spec.task, spec.num_outputs) != ("classification", 2):
        return model
    shape = getattr(jax.eval_shape(trace, jax.random.key(0)), "shape", None)
    if shape not in (sample.shape[:1], (len(sample), 1)):
        return model

    def both(logit: jax.Array) -> jax.Array:
        return jnp.pad(logit.reshape(-1, 1), ((0, 0), (1, 0)))

    def train_fn(*args: Any) -> tuple[jax.Array, PyTree]:
        outputs, stats = model.training_outputs(*args)
        return both(outputs), stats

    def own_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return model.loss_fn((logits[:, 1] - logits[:, 0]).reshape(-1, *shape[1:]), labels)

    return model._replace(
        apply_fn=lambda *args: both(model.apply_fn(*args)),
        loss_fn=model.loss_fn if model.loss_fn is tasks.cross_entropy else own_loss,
        train_fn=train_fn,
    )


def taking_floats(model: Model) -> Model:
    """Wraps a model so that its inputs are cast to float32.

    Args:
        model: The model.
    """
    return model._replace(
        apply_fn=lambda params, x, *rest: model.apply_fn(params, x.astype(jnp.float32), *rest),
        train_fn=lambda params, stats, x, *rest: model.training_outputs(
            params, stats, x.astype(jnp.float32), *rest
        ),
    )


def scaled(model: Model, mean: float, scale: float) -> Model:
    """Makes a regression model's outputs `mean + scale * outputs`. Its loss stays unscaled.

    The mean and the scale are fitted to clients' labels, so they are arguments of compiled
    programs and not constants in them.

    Args:
        model: The model.
        mean: Added to the outputs.
        scale: Multiplies the outputs first.
    """
    if (mean, scale) == (0, 1):
        return model
    bound = _inner(model), float(mean), float(scale)
    return model._replace(
        apply_fn=Partial(_scaled_apply, *bound),
        loss_fn=Partial(_scaled_loss, *bound),
        train_fn=Partial(_scaled_train, *bound),
    )


def computing_in(dtype: str, model: Model) -> Model:
    """Casts parameters and inputs for each training step. Stored values keep their precision.

    Args:
        dtype: `float32` or `bfloat16`.
        model: The model.
    """
    if dtype == "float32":
        return model
    return model._replace(train_fn=Partial(_narrow_train_fn(dtype), _inner(model)))


def _inner(model: Model) -> Model:
    """What a wrapper needs of a model. The wrapper's caller fills in the frozen parameters."""
    return model.without_start()._replace(frozen=None)


def _scaled_apply(model: Model, mean: float, scale: float, *args: Any) -> jax.Array:
    return mean + scale * model.apply_fn(*args)


def _scaled_loss(
    model: Model, mean: float, scale: float, outputs: jax.Array, labels: jax.Array
) -> jax.Array:
    return model.loss_fn((outputs - mean) / scale, (labels - mean) / scale)


def _scaled_train(model: Model, mean: float, scale: float, *args: Any) -> tuple[jax.Array, PyTree]:
    outputs, stats = model.training_outputs(*args)
    return mean + scale * outputs.astype(jnp.float32), stats


@functools.cache  # The same function for the same type, so that nothing is compiled again.
def _narrow_train_fn(dtype: str) -> Callable[..., tuple[jax.Array, PyTree]]:
    def narrow(x: jax.Array) -> jax.Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def train_fn(
        model: Model, params: PyTree, stats: PyTree, inputs: PyTree, *args: Any
    ) -> tuple[jax.Array, PyTree]:
        params, inputs = jax.tree.map(narrow, (params, inputs))
        outputs, new = model.training_outputs(params, stats, inputs, *args)
        return outputs.astype(jnp.float32), jax.tree.map(lambda a, b: a.astype(b.dtype), new, stats)

    return train_fn


def _from_linen(module: nn.Module, sample: np.ndarray, loss_fn: Callable[..., jax.Array]) -> Model:
    def init_variables(key: jax.Array) -> dict[str, PyTree]:
        return dict(module.init(key, jnp.zeros_like(sample), **mode_arguments(module, train=False)))

    collections = sorted(set(jax.eval_shape(init_variables, jax.random.key(0))) - {"params"})

    def init_stats_fn(key: jax.Array) -> PyTree:
        variables = init_variables(key)
        return {name: variables[name] for name in collections}

    def apply_fn(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> Any:
        variables = {"params": params, **(stats or {})}
        return module.apply(variables, inputs, **mode_arguments(module, train=False))

    def train_fn(
        params: PyTree, stats: PyTree, inputs: jax.Array, mask: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        with (
            nn.intercept_methods(modes.linen_interceptor(mask)),
            nn.intercept_methods(convolutions.linen_interceptor),
        ):
            outputs, new_stats = module.apply(
                {"params": params, **(stats or {})},
                inputs,
                # Linen falls back on the "params" stream for any other that a module asks for.
                rngs={"params": key},
                mutable=collections,
                **mode_arguments(module, train=True),
            )
        return outputs, dict(new_stats) if collections else None

    return Model(
        init_fn=lambda key: init_variables(key)["params"],
        apply_fn=apply_fn,
        loss_fn=loss_fn,
        train_fn=train_fn,
        init_stats_fn=init_stats_fn if collections else None,
    )
