"""A cohort's round that the devices may still be computing, for removals that must not wait."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn.federated import records, schedule
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.cohort import Slots
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.round import RoundInfo, aggregated
from fedjax_unlearn.federated.state import ServerState

Part = tuple[Totals, Slots]
_added = jax.jit(optax.tree.add)  # Two at a time, so that one program serves any number of parts.


class Pending(NamedTuple):
    """What `Federation.start_cohort` gives.

    Attributes:
        parts: The totals and the slots of each part of the cohort. They may be on a device.
        record_fn: Makes the round's record from `parts`, once those have been fetched. The record's
            `params` are those that the round was started with, wherever they are.
    """

    parts: list[Part]
    record_fn: Callable[[Sequence[Part]], RoundRecord]

    @classmethod
    def of(
        cls,
        infos: Sequence[RoundInfo],
        state: ServerState,
        clients: Clients,
        keep: np.ndarray | None,
        rule: Any,
    ) -> "Pending":
        """Wraps what a backend gave.

        Args:
            infos: What each part of the cohort reported.
            state: The state that the round started from.
            clients: The clients, with their sizes in that round.
            keep: `[rows]`, the examples that they could train on.
            rule: An aggregator to apply to the whole cohort, or `None`.
        """
        cohorts = [np.asarray(info.cohort) for info in infos]
        parts = [(info.totals, info.slots) for info in infos]
        if rule is not None:
            cohorts = [np.concatenate(cohorts)]
            parts = [aggregated(rule, parts, np.sum(cohorts[0] != schedule.NOBODY))]
        params = state.params
        start = state._replace(params=None)

        def record_fn(parts: Sequence[Part]) -> RoundRecord:
            own = [
                records.record_round(start, RoundInfo(cohort, slots, totals, keep), clients)  # type: ignore[arg-type]
                for cohort, (totals, slots) in zip(cohorts, parts, strict=True)
            ]
            return (own[0] if len(own) == 1 else records.join(own))._replace(params=params)

        return cls(parts, record_fn)

    @property
    def totals(self) -> Totals:
        """The whole cohort's totals, on the device."""
        return functools.reduce(_added, (totals for totals, _ in self.parts))
