"""The groups of examples that models are scored on.

`retained` and `forgotten` are training examples. `unknown` is clients that never trained.
`held_out` is the test set or, without one, the retained clients' held-out rows, and `backdoor` is
those with the trigger, if one was planted.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.audit.metrics import RATE_LOSS_ITEMS
from fedjax_unlearn.data.dataset import Encoding
from fedjax_unlearn.data.population import Forgotten, Population
from fedjax_unlearn.federated import Federation
from fedjax_unlearn.unlearning.forget_set import ForgetSet

GROUPS = ("retained", "forgotten", "forgotten_held_out", "unknown", "held_out", "backdoor")
CURVE_GROUPS = ("forgotten", "unknown", "held_out", "backdoor")


class Group(NamedTuple):
    """Encoded examples. For ratings, also the rows that RateLoss sums, and their users."""

    inputs: PyTree = None
    labels: np.ndarray = np.empty(0)
    rated_rows: np.ndarray | None = None
    rated_users: np.ndarray | None = None


GroupFn = Callable[[Any, str], Group]
"""Gives a group by its name, as a federation's model takes it. It may be empty."""


def thinned(group_fn: GroupFn, name: str, most: int) -> GroupFn:
    """The same groups, with evenly spaced examples of one large group. Ratings stay whole.

    Args:
        group_fn: The groups.
        name: The group to thin.
        most: The most examples that the group keeps.
    """

    def thin(federation: Any, wanted: str) -> Group:
        group = group_fn(federation, wanted)
        if wanted != name or len(group.labels) <= most or group.rated_rows is not None:
            return group
        return Group(*trees.nth(group[:2], np.linspace(0, len(group.labels) - 1, most).astype(int)))

    return thin


def of_forget_set(forget_set: ForgetSet, **others: tuple[PyTree, Any] | None) -> GroupFn:
    """The groups of a federation in memory.

    Args:
        forget_set: What goes and what stays.
        **others: Further groups by name, each as `(inputs, labels)` or `None`.
    """

    def examples(federation: Federation) -> Group:
        clients = federation.clients
        return Group(*clients.read(np.arange(clients.sizes.sum())))

    parts = {"retained": forget_set.retained, "forgotten": forget_set.examples}
    groups = {name: examples(one) for name, one in parts.items() if one}
    groups |= {name: Group(one[0], np.asarray(one[1])) for name, one in others.items() if one}
    return lambda federation, name: groups.get(name, Group())


def of_population(
    population: Population,
    members: Collection[str],
    unknown: Collection[str],
    forgotten: Forgotten | None,
) -> GroupFn:
    """The groups of a data set. Each group is encoded once for each federation's encoder.

    Args:
        population: The data set, split into clients.
        members: The ids of the retained clients.
        unknown: The ids of the clients that never trained.
        forgotten: The rows that requests have removed, if any.
    """

    @functools.cache
    def load(encoder: Encoding, name: str) -> Group:
        if name == "held_out":
            return Group(*population.held_out("test", members, encoder))
        if name == "backdoor" and population.splits.backdoor_clients:
            return Group(*population.backdoor.probes(population.held_out("test", members, encoder)))
        if name == "retained":
            sample = population.sample(members, "train", encoder)
        elif name == "unknown":
            sample = population.sample(unknown, "all", encoder)
        elif name.startswith("forgotten") and forgotten is not None:
            sample = forgotten.sample("train" if name == "forgotten" else "test", encoder)
        else:
            return Group()
        if not encoder.has_rate_loss or not len(sample.rows):
            return Group(*sample.examples)
        key = "rate", population.splits.seed
        rows = []
        for client, own in sample.slices().items():
            order = hashing.permutation(own.stop - own.start, *key, client)
            rows.append(own.start + order[:RATE_LOSS_ITEMS])
        rated = np.concatenate(rows)
        return Group(*sample.examples, rated, sample.owners[rated])

    return lambda federation, name: load(federation.backend.encoder, name)
