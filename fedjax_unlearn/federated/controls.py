"""SCAFFOLD's control variates, which correct the drift of clients whose data differ.

Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning". A local step
adds `c − c_k` to its gradient, where `c` is the mean of all clients' `c_k`. Afterwards `c_k` is the
mean of the client's own gradients in that round. Under plain SGD that equals the paper's
`c_k − c − Δ_k / (steps · lr)`, and it needs no learning rate, so any client optimizer works.

`c` is computed in each round and never stored. So it loses a leaver as soon as `c_k` is deleted.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.cohort import CohortResult, CohortTrainer
from fedjax_unlearn.federated.local import Broadcast
from fedjax_unlearn.federated.model import Model


def require_possible(model: Model, selector: Any, noise_multiplier: float) -> None:
    """Refuses what SCAFFOLD does not go with.

    Args:
        model: The model.
        selector: What picks the clients' examples, or `None`.
        noise_multiplier: Above 0 in private training.
    """
    if noise_multiplier:
        raise InputError(
            "`scaffold` does not go with private training: its control variates would carry the "
            "clients' gradients without noise, so ε would be false.",
            ["scaffold"],
        )
    if selector is not None or model.tables:
        raise InputError(
            "`scaffold` does not go with a `selection`, or with embedding tables.",
            ["scaffold", "selection"],
        )


def init(params: PyTree, clients: Clients) -> PyTree:
    """Every client's `c_k` before its first round: zeros, with `[clients, ...]` leaves.

    Args:
        params: The model's parameters.
        clients: The packed clients.
    """
    count = len(clients.sizes)
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), trees.widen(params))


def mean(controls: PyTree, sizes: Any) -> PyTree:
    """`c`, on the host or on a device.

    Args:
        controls: `[clients, ...]`, each `c_k`. That of a client without examples is zero.
        sizes: `[clients]`, each client's number of examples.
    """
    return jax.tree.map(lambda x: x.sum(0) / (sizes > 0).sum().clip(1).astype(x.dtype), controls)


def train(
    trainer: CohortTrainer,
    sent: Broadcast,
    clients: Clients,
    cohort: jax.Array,
    controls: PyTree,
    shared: PyTree = None,
) -> tuple[CohortResult, PyTree]:
    """Trains a cohort with corrected gradients, and gives the new control variates.

    Args:
        trainer: Trains a cohort.
        sent: What the server sent to the round's clients.
        clients: The packed clients.
        cohort: `[slots]` indices of clients. `NOBODY` marks an empty slot.
        controls: `[clients, ...]`, each `c_k`.
        shared: `c`, if `clients` are only some of the federation's.
    """
    if controls is None:
        raise ValueError("SCAFFOLD keeps a state for each client, so `init` needs the clients.")
    shared = mean(controls, clients.sizes) if shared is None else shared
    corrections = jax.tree.map(lambda c, own: c[None] - own[cohort], shared, controls)
    result = trainer.train(sent._replace(corrections=corrections), clients, cohort)
    at = jnp.where(result.slots.weights > 0, cohort, len(clients.sizes))
    controls = jax.tree.map(
        lambda old, new: old.at[at].set(new, mode="drop"), controls, result.slots.gradients
    )
    return result._replace(slots=result.slots._replace(gradients=None)), controls
