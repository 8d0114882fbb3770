"""Clients that a removal method can have train, from any model and in any cohort."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedjax_unlearn.federated import Algorithm, Clients, Model, RoundInfo, ServerState, placement
from fedjax_unlearn.federated.clients import padded_size
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.unlearning import records
from fedjax_unlearn.unlearning.records import RoundRecord

# Clients whose updates are on the devices at once.
_SEATS = 16


class Group:
    """Packed clients, with the local training of the run that they belong to.

    Args:
        feed: The clients, and their way to the devices.
        model: The run's model.
        algorithm_fn: `(model, keep_updates) -> Algorithm`, the same object for the same arguments.
        local_epochs: For counting the cost.
        chunk_size: That of the algorithm.

    Attributes:
        clients: On the host. Get at their examples with `read`: they may still be on disk.
        indices: The clients that have examples.
        example_gradients: What `train` has cost so far.
        messages: The models and updates that it has sent so far.
    """

    def __init__(
        self,
        feed: Feed,
        model: Model,
        algorithm_fn: Callable[[Model, bool], Algorithm],
        local_epochs: int,
        chunk_size: int | None,
    ) -> None:
        self._feed, self._model, self._algorithm_fn = feed, model, algorithm_fn
        self._local_epochs, self._chunk_size = local_epochs, chunk_size
        self.clients: Clients = feed.clients
        self.indices = np.flatnonzero(self.clients.sizes)
        self.example_gradients = self.messages = 0

    def train(
        self,
        state: ServerState,
        cohort: np.ndarray,
        *,
        keep: np.ndarray | None = None,
        work: float | None = None,
        loss_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        updates: bool = True,
    ) -> RoundRecord:
        """The clients' half of a round. One whose update is not finite is missing from the record.

        Args:
            state: The model to start from. Its `seed` and `round` key the batches.
            cohort: The indices of the clients that train, in the order of the record.
            keep: `[rows]`, the examples that they may train on.
            work: The share of their usual steps.
            loss_fn: In place of the model's. Pass the same object each time, or it recompiles.
            updates: Whether the record holds each client's update beside the totals.
        """
        model = self._model if loss_fn is None else self._model._replace(loss_fn=loss_fn)
        algorithm = self._algorithm_fn(model, updates)
        start = ServerState(state.params, state.stats, (), [], state.seed, np.int32(state.round))
        start, share = jax.device_get(start), None if work is None else np.float32(work)
        width = _SEATS if updates else max(2 * _SEATS, padded_size(len(cohort)))
        width = min(width, len(self.clients.sizes))
        parts = []
        for first in range(0, max(len(cohort), 1), width):
            seats = np.full(width, NOBODY, np.int32)
            seats[: len(cohort) - first] = cohort[first : first + width]
            totals, _, done = _train_cohort(
                algorithm, start, *self._placed(start, seats, keep), share
            )
            info = RoundInfo(seats, done, totals, keep)  # type: ignore[arg-type]
            parts.append(records.record_round(start, info, self.clients))
        size = int(np.asarray(self.clients.sizes)[cohort].sum())
        self.example_gradients += round(self._local_epochs * size * (work or 1))
        self.messages += 2 * len(cohort)
        return records.join(parts)

    def _placed(
        self, state: ServerState, seats: np.ndarray, keep: np.ndarray | None
    ) -> tuple[Clients, np.ndarray]:
        feed = self._feed
        if feed.resident is not None:
            return feed.resident._replace(keep=keep), seats
        width = placement.chunk_width(self._chunk_size, state.params, len(seats), feed.mesh)
        _, clients, rows = feed.seat(seats, feed.deal(seats, width))
        own = np.where(seats == NOBODY, NOBODY, np.arange(len(seats), dtype=np.int32))
        return clients._replace(keep=None if keep is None else keep[rows]), own


@functools.partial(jax.jit, static_argnames="algorithm")
def _train_cohort(algorithm: Algorithm, *args: Any) -> Any:
    return algorithm.train_cohort(*args)
