"""Finds the ways in which a model, its optimizer and its data can misfit without any error."""

import warnings

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import tasks, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model


def check_labels(model: Model, params: PyTree, stats: PyTree, clients: Clients) -> None:
    """Refuses classes that have no output. Under a loss of the user's own, it only warns."""
    labels = clients.labels
    if isinstance(labels, jax.core.Tracer) or labels.dtype.kind not in "iu" or labels.ndim > 1:
        return
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), clients.inputs)
    outputs = jax.eval_shape(lambda s, *args: model.bind(s)(*args), stats, params, one)
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    is_ours = model.loss_fn is tasks.cross_entropy
    if len(shape) != 2 or (largest := int(labels.max())) < shape[1]:
        return
    text = (
        f"A label is {largest}, and the model has outputs for the classes 0 to {shape[1] - 1}. "
        "Number the classes from 0, and give the model an output for each."
    )
    if is_ours:
        raise InputError(text)
    if shape[1] > 1:
        warnings.warn(text, stacklevel=3)


def check_batches(stats: PyTree, sizes: np.ndarray, batch_size: int) -> None:
    """Warns where BatchNorm has nothing to normalise by."""
    alone = sizes.sum() if batch_size == 1 else np.sum(sizes == 1)
    if 2 * alone > sizes.sum() and any(path.endswith("/var") for path in trees.flatten(stats)):
        warnings.warn(
            f"{alone / sizes.sum():.0%} of the examples are alone in their batches, where "
            "BatchNorm finds no variance between examples. Use LayerNorm or GroupNorm.",
            stacklevel=3,
        )


def check_client_optimizer(opt_state: optax.OptState) -> None:
    """Warns of a schedule that would never get past a client's first steps."""

    def has_schedule(node: PyTree) -> bool:
        injected = getattr(node, "hyperparams_states", None)
        return isinstance(node, optax.ScaleByScheduleState) or bool(injected)

    if any(map(has_schedule, jax.tree.leaves(opt_state, is_leaf=has_schedule))):
        warnings.warn(
            "client_optimizer has a schedule, which counts a client's local steps and starts again "
            "in each round. For a schedule over rounds, pass client_lr_schedule.",
            stacklevel=3,
        )
