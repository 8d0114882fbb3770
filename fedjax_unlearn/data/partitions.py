"""Synthetic clients, for data that has no ids, and each client's held-out rows."""

import math
from typing import NamedTuple

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data.dataset import group_rows


class Split(NamedTuple):
    """One client's rows of the data set, by what they are used for."""

    train: np.ndarray
    test: np.ndarray
    validation: np.ndarray


def split_rows(
    rows: np.ndarray,
    words: np.ndarray,
    test_fraction: float,
    validation_fraction: float,
    draw: float | None = None,
) -> Split:
    """Splits a client's rows, and holds out those with the lowest and the highest words.

    Args:
        rows: `[n]`, the client's rows.
        words: `[n]` random `uint64`.
        test_fraction: The share to test on.
        validation_fraction: The share for the server.
        draw: A uniform number by which counts are rounded up or down, so that small clients give
            the right share between them. Without a draw, counts are rounded to the nearest, and at
            least one row is left to train on.
    """
    if draw is None:
        num_test = max(0, min(round(test_fraction * len(rows)), len(rows) - 1))
        most = len(rows) - 1 - num_test
        num_validation = max(0, min(round(validation_fraction * len(rows)), most))
    else:
        num_test = math.floor(test_fraction * len(rows) + draw)
        both = math.floor((test_fraction + validation_fraction) * len(rows) + draw)
        num_validation = both - num_test
    parts = np.split(np.argsort(words, kind="stable"), [num_test, len(rows) - num_validation])
    test, train, validation = (rows[np.sort(part)] for part in parts)
    return Split(train, test, validation)


def partition(
    scheme: str, labels: np.ndarray, num_clients: int, seed: int
) -> dict[str, np.ndarray]:
    """Gives every row to one of the clients `0`, `1`, …, and every client at least one row.

    Args:
        scheme: `iid`; `dirichlet:ALPHA`, which shares each class out in proportions drawn from a
            Dirichlet distribution; or `classes:K`, which gives each client K classes.
        labels: `[n]`.
        num_clients: How many clients to make.
        seed: Keys the draws.

    Examples:
        >>> [len(rows) for rows in partition("iid", np.zeros(7, int), 3, seed=0).values()]
        [3, 2, 2]
    """
    if num_clients > len(labels):
        raise InputError(
            f"{len(labels):,} rows cannot fill {num_clients:,} clients; ask for fewer."
        )
    rng = np.random.default_rng(hashing.hash_of("partition", seed))
    order = rng.permutation(len(labels))
    owner = np.empty(len(labels), np.int64)
    if scheme == "iid":
        owner[order] = np.arange(len(labels)) % num_clients
    else:
        classes = np.unique(labels)
        shares = _class_shares(scheme, len(classes), num_clients, rng)
        if not task_of(labels).has_classes:
            raise InputError(f"--partition={scheme} needs classes; for regression use iid.")
        for label, share in zip(classes, shares, strict=True):
            rows = order[labels[order] == label]
            ends = np.cumsum(share) / share.sum() * len(rows)
            owner[rows] = np.searchsorted(ends, np.arange(len(rows)) + 0.5)
        for empty in np.setdiff1d(np.arange(num_clients), owner):
            owner[rng.choice(np.flatnonzero(owner == np.bincount(owner).argmax()))] = empty
    return group_rows(owner, [str(client) for client in range(num_clients)])


def _class_shares(
    scheme: str, num_classes: int, num_clients: int, rng: np.random.Generator
) -> np.ndarray:
    """`[classes, clients]`, how much of each class goes to each client."""
    kind, _, text = scheme.partition(":")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if kind == "dirichlet" and 0 < value < math.inf:
        return rng.dirichlet(np.full(num_clients, value), size=num_classes)
    if kind != "classes" or not value.is_integer():
        raise InputError(
            f"--partition={scheme} is none of iid, natural, dirichlet:ALPHA (above 0), classes:K."
        )
    fewest = -(-num_classes // num_clients)
    if not fewest <= value <= num_classes:
        raise InputError(
            f"--partition={scheme}: with {num_classes} classes and {num_clients} clients, "
            f"K must be from {fewest} to {num_classes}."
        )
    shares = np.zeros((num_classes, num_clients))
    for client in range(num_clients):
        # The least used classes, with ties broken at random, so that all are used about equally.
        shares[np.argsort(shares.sum(1) + rng.random(num_classes))[: int(value)], client] = 1
    return shares
