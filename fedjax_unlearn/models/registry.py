"""From the value of `--model` to a `Model` that is known to fit the data."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import imports
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import Model
from fedjax_unlearn.models import adapters, networks
from fedjax_unlearn.models.adapters import ModelSpec


def _num_outputs_for_images(spec: ModelSpec) -> int:
    if len(spec.input_shape) not in (2, 3) or min(spec.input_shape[:2]) < 4:
        raise InputError(
            f"That --model needs images of 4 by 4 or more; rows have shape {spec.input_shape}. "
            "Use --model=mlp."
        )
    return spec.num_outputs


NETWORKS = {
    "linear": lambda spec, hidden: networks.MLP(spec.num_outputs),
    "mlp": lambda spec, hidden: networks.MLP(spec.num_outputs, hidden),
    "cnn": lambda spec, hidden: networks.LeNet(_num_outputs_for_images(spec)),
    "resnet18": lambda spec, hidden: networks.ResNet18(_num_outputs_for_images(spec)),
}


@functools.lru_cache(maxsize=16)
def build_model(
    name: str | Callable[[ModelSpec], Any],
    spec: ModelSpec,
    hidden: tuple[int, ...] = (),
    input_dtype: str = "float32",
) -> Model:
    """Builds a model, and checks that it fits the data.

    The same arguments give the same object, so that compiled functions are used again.

    Args:
        name: A built-in network's name, a factory, or `package.module:factory`.
        spec: The argument of a factory.
        hidden: The widths of the `mlp`.
        input_dtype: The type of the data's inputs.
    """
    if isinstance(name, str) and name in NETWORKS:
        return _checked(NETWORKS[name](spec, hidden), spec)
    if isinstance(name, str) and ":" not in name:
        raise InputError(
            f"--model={name} does not fit this data. Use {', '.join(NETWORKS)} or "
            "package.module:factory; recommender is for ratings."
        )
    factory = imports.load_factory(name) if isinstance(name, str) else name
    try:
        module = factory(spec)
        if input_dtype != "float32":
            # A model that cannot take the data's integers gets them as floats.
            with contextlib.suppress(TypeError, ValueError):
                return _checked(module, spec, input_dtype)
            return adapters.taking_floats(_checked(module, spec))
        return _checked(module, spec)
    except Exception as error:
        raise InputError(f"The model {name} fails on {spec}: {error!r}") from error


def as_factory(model: Any) -> Callable[[ModelSpec], Any]:
    """Gives a function from a `ModelSpec` to the model.

    Args:
        model: Such a function already, or a Flax module or a `Model`.
    """
    is_factory = callable(model) and not (
        isinstance(model, nn.Module) or imports.is_a(model, "flax.nnx", "Module")
    )
    return model if is_factory else lambda spec: model


def program_of(model: Model, inputs: np.ndarray, labels: np.ndarray) -> str:
    """Gives the text of a program from a model's start to its loss, which shows any edit.

    Args:
        model: The model.
        inputs: `[n, ...]`, of which only the shape and the type count.
        labels: `[n]`, likewise.
    """

    def losses(key: jax.Array, inputs: jax.Array, labels: jax.Array) -> Any:
        params = model.init_fn(key)
        stats = model.init_stats_fn and model.init_stats_fn(key)
        mask = jnp.ones(len(labels), bool)
        outputs, stats = model.training_outputs(params, stats, inputs, mask, key)
        return model.loss_fn(outputs, labels), stats

    return jax.jit(losses).lower(jax.random.key(0), inputs, labels).as_text()


def _checked(module: Any, spec: ModelSpec, dtype: str = "float32") -> Model:
    """Traces the model once, so that wrong shapes fail here and do not broadcast in silence."""
    size = 7
    classifies = spec.task == "classification"
    sample = np.zeros((size, *spec.input_shape), dtype)
    model = adapters.with_two_logits(adapters.as_model(module, spec, dtype), spec, sample)

    def trace(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = model.init_fn(key)
        inputs = jnp.asarray(sample)
        stats = model.init_stats_fn(key) if model.init_stats_fn else None
        outputs, _ = model.training_outputs(params, stats, inputs, jnp.ones(size, bool), key)
        labels = jnp.zeros(size, jnp.int32 if classifies else jnp.float32)
        allowed = [(size, spec.num_outputs)] + ([] if classifies else [(size,)])
        shape = model.bind(stats)(params, inputs).shape
        if shape not in allowed:
            raise InputError(f"{size} examples give outputs of shape {shape}, not {allowed[0]}.")
        return outputs, model.loss_fn(outputs, labels)

    _, losses = jax.eval_shape(trace, jax.random.key(0))
    if losses.shape != (size,):
        raise InputError(f"loss_fn must give one loss per example, and gives shape {losses.shape}.")
    return model
