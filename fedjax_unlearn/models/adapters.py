"""Wraps Flax Linen and NNX modules as a `Model`, with padding kept out of BatchNorm."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from fedjax_unlearn import tasks
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import Model
from fedjax_unlearn.models.spec import ModelSpec
from fedjax_unlearn.trees import PyTree

# The usual names of the argument that sets a module's mode, and their values in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def as_model(module: nn.Module | nnx.Module | Model, spec: ModelSpec) -> Model:
    """Makes a `Model` of a Linen or NNX module, with the task's usual loss.

    The module is called on `[n, *input_shape]` inputs. If it has an argument named `train`,
    `training`, `is_training`, `deterministic` or `use_running_average`, that is set to the mode.
    An NNX module starts from the parameters that it holds, whatever the seed.

    Examples:
        >>> model = as_model(nn.Dense(3), ModelSpec((5,), 3, "classification"))
        >>> model.apply_fn(model.init_fn(jax.random.key(0)), jnp.ones((2, 5))).shape
        (2, 3)
    """
    if isinstance(module, Model):
        return module
    loss_fn = tasks.TASKS[spec.task].loss_fn
    if isinstance(module, nn.Module):
        return _from_linen(module, spec, loss_fn)
    if isinstance(module, nnx.Module):
        return _from_nnx(module, loss_fn)
    raise InputError(
        f"The model is a {type(module).__name__}; it must be a Linen module, an NNX module or a "
        "federated.Model."
    )


def scaled(model: Model, mean: float, scale: float) -> Model:
    """Makes a regression model's outputs `mean + scale * outputs`. Its loss stays unscaled."""
    if (mean, scale) == (0, 1):
        return model

    def train_fn(*args: Any) -> tuple[jax.Array, PyTree]:
        outputs, stats = model.training_outputs(*args)
        return mean + scale * outputs.astype(jnp.float32), stats

    return model._replace(
        apply_fn=lambda *args: mean + scale * model.apply_fn(*args),
        loss_fn=lambda outputs, labels: model.loss_fn(
            (outputs - mean) / scale, (labels - mean) / scale
        ),
        train_fn=train_fn,
    )


def computing_in(dtype: str, model: Model) -> Model:
    """Casts parameters and inputs for each training step. What is kept stays as wide as it is."""
    if dtype == "float32":
        return model

    def narrow(x: jax.Array) -> jax.Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def train_fn(
        params: PyTree, stats: PyTree, inputs: PyTree, *args: Any
    ) -> tuple[jax.Array, PyTree]:
        params, inputs = jax.tree.map(narrow, (params, inputs))
        outputs, new = model.training_outputs(params, stats, inputs, *args)
        return outputs.astype(jnp.float32), jax.tree.map(lambda a, b: a.astype(b.dtype), new, stats)

    return model._replace(train_fn=train_fn)


def _from_linen(module: nn.Module, spec: ModelSpec, loss_fn: Callable[..., jax.Array]) -> Model:
    def init_variables(key: jax.Array) -> dict[str, PyTree]:
        inputs = jnp.zeros((2, *spec.input_shape), jnp.float32)
        return dict(module.init(key, inputs, **_mode(module, train=False)))

    collections = sorted(set(jax.eval_shape(init_variables, jax.random.key(0))) - {"params"})

    def init_stats_fn(key: jax.Array) -> PyTree:
        variables = init_variables(key)
        return {name: variables[name] for name in collections}

    def apply_fn(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> Any:
        variables = {"params": params, **(stats or {})}
        return module.apply(variables, inputs, **_mode(module, train=False))

    def train_fn(
        params: PyTree, stats: PyTree, inputs: jax.Array, mask: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        def add_mask(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
                kwargs = _with_mask(mask, args[0] if args else kwargs["x"], kwargs)
            return call(*args, **kwargs)

        with nn.intercept_methods(add_mask):
            outputs, new_stats = module.apply(
                {"params": params, **(stats or {})},
                inputs,
                # Linen falls back on the "params" stream for any other that a module asks for.
                rngs={"params": key},
                mutable=collections,
                **_mode(module, train=True),
            )
        return outputs, dict(new_stats) if collections else None

    return Model(
        init_fn=lambda key: init_variables(key)["params"],
        apply_fn=apply_fn,
        loss_fn=loss_fn,
        train_fn=train_fn,
        init_stats_fn=init_stats_fn if collections else None,
    )


def _from_nnx(module: nnx.Module, loss_fn: Callable[..., jax.Array]) -> Model:
    parts: Any = nnx.split(module, nnx.Param, nnx.BatchStat, ...)
    graph, initial_params, initial_stats, rest = parts
    has_stats = bool(jax.tree.leaves(initial_stats))

    def rebuild(params: PyTree, stats: PyTree, others: PyTree) -> Any:
        def fill(state: Any, values: PyTree) -> Any:
            return jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(values))

        states = fill(initial_params, params), fill(initial_stats, stats), fill(rest, others)
        return nnx.merge(graph, *states)

    def apply_fn(params: PyTree, inputs: jax.Array, stats: PyTree = None) -> jax.Array:
        copy = rebuild(params, stats, rest)
        copy.eval()
        return copy(inputs, **_mode(module, train=False))

    def train_fn(
        params: PyTree, stats: PyTree, inputs: jax.Array, mask: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        others = [
            jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            if jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
            else leaf
            for index, leaf in enumerate(jax.tree.leaves(rest))
        ]
        copy = rebuild(params, stats, others)
        copy.train()
        for _, node in nnx.iter_graph(copy):
            if isinstance(node, nnx.BatchNorm):
                object.__setattr__(node, "__class__", _masked_subclass(type(node), mask))
        outputs = copy(inputs, **_mode(module, train=True))
        return outputs, nnx.to_pure_dict(nnx.state(copy, nnx.BatchStat)) if has_stats else None

    return Model(
        init_fn=lambda key: nnx.to_pure_dict(initial_params),
        apply_fn=apply_fn,
        loss_fn=loss_fn,
        train_fn=train_fn,
        init_stats_fn=(lambda key: nnx.to_pure_dict(initial_stats)) if has_stats else None,
    )


def _masked_subclass(base: Any, mask: jax.Array) -> type:
    """NNX has no interceptors, so a copy's BatchNorm layers are given a class that masks."""

    def call(self: Any, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return base.__call__(self, x, *args, **_with_mask(mask, x, kwargs))

    return type(base.__name__, (base,), {"__call__": call})


def _with_mask(mask: jax.Array, x: jax.Array, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Adds the batch's mask to the arguments of a BatchNorm, whose first axis is the batch."""
    if len(x) % len(mask):
        raise InputError(f"BatchNorm got shape {x.shape}; its first axis must be the batch.")
    mask = jnp.repeat(mask, len(x) // len(mask)).reshape((-1,) + (1,) * (x.ndim - 1))
    own = kwargs.get("mask")
    return kwargs | {"mask": jnp.broadcast_to(mask if own is None else mask & own, x.shape)}


def _mode(module: Any, train: bool) -> dict[str, Any]:
    """The keyword arguments that put a module in training or evaluation mode."""
    names = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in names}
