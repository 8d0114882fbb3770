"""The loop over rounds that training, retraining and comparisons share."""

import logging
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.runs.engine import Engine, Step
from fedjax_unlearn.runs.evaluation import Evaluator
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.population import Population
from fedjax_unlearn.unlearning.guards import Guard

log = logging.getLogger(__name__)


class Federation:
    """The members of a roster, packed and on the devices.

    Attributes:
        example_gradients: The examples trained on so far, once for each epoch.
    """

    def __init__(self, engine: Engine, population: Population, roster: Roster) -> None:
        self._engine, self._ids = engine, sorted(roster.members)
        self._evaluator = Evaluator(engine, population, roster)
        packed = population.pack(self._ids, engine.encoder)
        self._sizes, self._hashes = packed.sizes, packed.hashes
        self.clients = engine.place(packed)
        self.example_gradients = 0

    def train(
        self, state: ServerState, guard: Guard, until: int, journal: Journal | None = None
    ) -> Iterator[ServerState]:
        """Yields the state after each round, and stops with an error if the run diverges."""
        interval = journal.evaluation_interval(self._evaluator, self._sizes) if journal else 0
        named: set[str] = set()
        failing: set[str] = set()
        for step in self._engine.rounds(state, self.clients, guard, until):
            done = int(step.after.round)
            cohort, weights = jax.device_get((step.info.cohort, step.info.seats.weights))
            seated = cohort != NOBODY
            left_out = [self._ids[at] for at in cohort[seated & (weights == 0)]]
            failing = set() if weights.any() else failing | set(left_out)
            self._check(step, failing)
            if new := [name for name in left_out if name not in named]:
                named.update(new)
                log.warning(
                    f"Client {name_some(new)} sent an update that is not finite in round {done}, "
                    "and is left out of each round in which it does so."
                )
            epochs = self._engine.config.local_epochs
            self.example_gradients += epochs * int(self._sizes[cohort[seated]].sum(dtype=np.int64))
            if journal:
                journal.add_round(step, self._hashes, left_out)
                if interval and (done % interval == 0 or done == until):
                    journal.add_scores(step, self._evaluator)
            yield step.after

    def _check(self, step: Step, failing: Iterable[str]) -> None:
        """One bad client alone in its cohort is no divergence; several in a row are."""
        failing = sorted(failing)
        if step.finite and len(failing) < min(2, len(self._ids)):
            return
        cause = f"no update was finite, from {name_some(failing)}"
        raise InputError(
            f"Training diverged in round {int(step.after.round)}: "
            f"{cause if step.finite else 'the model is no longer finite'}. That model was not "
            "saved. Start a new run with a lower --client_lr or --server_lr, or scale the data."
        )
