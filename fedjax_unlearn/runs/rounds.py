"""The loop over rounds that training, retraining and comparisons share."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator

import jax
import numpy as np
import optax

from fedjax_unlearn import trees
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import ServerState, client_mesh, placement
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.runs import selecting, stepping
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.evaluation import Evaluator
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.manifest import Roster
from fedjax_unlearn.runs.population import Population
from fedjax_unlearn.runs.stepping import Step
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning.group import Group
from fedjax_unlearn.unlearning.guards import Guard

log = logging.getLogger(__name__)

_SEATS_SCORED = 1024


@dataclasses.dataclass
class Work:
    """What training has cost: example gradients, and models or updates sent."""

    example_gradients: int = 0
    messages: int = 0

    def cost(self, seconds: float, params: PyTree, stored: int = 0) -> dict[str, float]:
        """The cost as the ledger gives it. A message is the size of these parameters in float32."""
        return {
            "seconds": seconds,
            "example_gradients": int(self.example_gradients),
            "bytes_sent": int(self.messages) * 4 * optax.tree.size(params),
            "bytes_stored": stored,
        }


class Federation:
    """The members of a roster, packed and ready to train.

    Attributes:
        layout: The packed clients, on the host.
        feed: Their way to the devices.
        selector: What picks their examples, if anything.
        rows: Each packed example's row in the data set.
        owners: Its client's position among the sorted ids.
        work: Counts what `train` does.
    """

    def __init__(
        self, engine: Engine, population: Population, roster: Roster, work: Work | None = None
    ) -> None:
        self._engine, self._ids, self.work = engine, sorted(roster.members), work or Work()
        self._evaluator = Evaluator(engine, population, roster)
        sample = population.sample(self._ids, "train", engine.encoder)
        self.selector = selecting.build_selector(population, sample, engine.encoder)
        self.feed = Feed(sample.pack(), client_mesh(), engine.config.stream)
        self.layout, self.rows, self.owners = self.feed.clients, sample.rows, sample.owners

    def group(self) -> Group:
        """The same clients, for a removal method to train."""
        return self._engine.group(self.feed)

    def scores(self, state: ServerState) -> np.ndarray:
        """The probability that each example is trained on in its client's next round."""
        score_fn = jax.jit(self._engine.selecting(self.selector).scores)
        state, data, feed = (
            jax.device_get(self.seated(state)),
            self.selector and self.selector.data,
            self.feed,
        )
        scores, indices = np.zeros(len(self.layout.labels), np.float32), np.arange(len(self._ids))
        for part in np.split(indices, indices[_SEATS_SCORED::_SEATS_SCORED]):
            cohort = (trees.grow(part + 1, (min(_SEATS_SCORED, len(indices)),)) - 1).astype(
                np.int32
            )
            width = placement.chunk_width(
                self._engine.config.chunk_size, state.params, len(cohort), feed.mesh
            )
            seating = feed.seat(cohort, feed.deal(cohort, width))
            own = state._replace(selectors=trees.nth(state.selectors, cohort))
            scores += seating.spread(score_fn(own, seating.clients, data), len(scores))
        return scores[: len(self.rows)]

    def train(
        self, state: ServerState, guard: Guard, until: int, journal: Journal | None = None
    ) -> Iterator[ServerState]:
        """Yields the state after each round, and stops with an error if the run diverges."""
        interval = journal.evaluation_interval(self._evaluator, self.layout.sizes) if journal else 0
        named: set[str] = set()
        failing: set[str] = set()
        algorithm, config = self._engine.selecting(self.selector, guard), self._engine.config
        fixed = stepping.Fixed(guard.state, self.selector and self.selector.data)
        for step in stepping.rounds(algorithm, config, self.seated(state), self.feed, fixed, until):
            done = int(step.after.round)
            cohort, weights = step.info.cohort, step.info.seats.weights
            seated = cohort != NOBODY
            left_out = [self._ids[at] for at in cohort[step.info.left_out]]
            failing = set() if weights.any() else failing | set(left_out)
            self._check(step, failing)
            if new := [name for name in left_out if name not in named]:
                named.update(new)
                log.warning(
                    f"Client {name_some(new)} sent an update that is not finite in round {done}, "
                    "and is left out of each round in which it does so."
                )
            epochs = self._engine.config.local_epochs
            self.work.example_gradients += epochs * int(
                self.layout.sizes[cohort[seated]].sum(dtype=int)
            )
            self.work.messages += 2 * int(seated.sum())
            if journal:
                journal.add_round(step, self.layout, left_out)
                if interval and (done % interval == 0 or done == until):
                    journal.add_scores(step, self._evaluator)
            yield step.after._replace(selectors=selecting.keep(step.after.selectors, self.layout))

    def seated(self, state: ServerState) -> ServerState:
        """The state with its selectors stacked like these clients."""
        if self.selector is None:
            return state
        init = jax.jit(self._engine.selecting(self.selector).init)
        one_row, _ = self.layout.read(np.zeros(1, int))
        fresh = init(np.uint32(state.seed), self.layout._replace(inputs=one_row)).selectors
        return state._replace(selectors=selecting.seat(state.selectors, fresh, self.layout))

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
