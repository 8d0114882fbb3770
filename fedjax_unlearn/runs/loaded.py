"""A run in memory: each part is read from disk when it is first needed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from fedjax_unlearn import trees
from fedjax_unlearn.data import encoders, sources
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.progress import Progress
from fedjax_unlearn.runs import checkpoints, enrolment, guard_files, history_files
from fedjax_unlearn.runs.config import TrainConfig
from fedjax_unlearn.runs.engine import Engine
from fedjax_unlearn.runs.manifest import File, Manifest
from fedjax_unlearn.runs.population import Population
from fedjax_unlearn.runs.store import Store
from fedjax_unlearn.unlearning import guards
from fedjax_unlearn.unlearning.records import RoundRecord


class LoadedRun:
    """The run as one manifest describes it.

    Args:
        store: The run's folder.
        progress: Told how long tasks are getting on.
        options: Options that differ from the stored ones, such as the path of a moved data set.
    """

    def __init__(self, store: Store, progress: Progress, options: dict[str, Any]) -> None:
        self.store, self.progress, self.stored = store, progress, store.manifest()
        self.config = self.stored.config.changed(enrolment.with_absolute_paths(options))
        self.manifest: Manifest = self.stored.replace(config=self.config)
        names = {self.stored.config.data.dataset, self.config.data.dataset}
        if len(names) > 1 and names & set(sources.NAMES):
            raise InputError(
                f"--dataset is {self.config.data.dataset}, and this run was started with "
                f"{self.stored.config.data.dataset}. Leave the flag out, or start a new run."
            )

    @functools.cached_property
    def population(self) -> Population:
        """The data, not yet checked against the fingerprints."""
        return enrolment.load_population(self.store, self.manifest)

    @functools.cached_property
    def _current(self) -> tuple[Engine, ServerState]:
        return self.load_state(self.manifest.checkpoint)

    @property
    def engine(self) -> Engine:
        """The model and its algorithm."""
        return self._current[0]

    @property
    def state(self) -> ServerState:
        """The training state now."""
        return self._current[1]

    @functools.cached_property
    def initial(self) -> ServerState:
        """The state before round 0, with today's tables."""
        return self.engine.initial_state(self.config.training_seed)

    @functools.cached_property
    def pieces(self) -> list[guards.Piece]:
        """What each earlier request added to the guard."""
        files = self.manifest.guards.values()
        return [guard_files.load_piece(self.store, file, self.initial) for file in files]

    @functools.cached_property
    def guard(self) -> guards.Guard:
        """The joint guard of the earlier requests."""
        return guards.build_guard(self.engine.model, self.state.params, self.pieces)

    def load_state(self, file: File) -> tuple[Engine, ServerState]:
        """Reads a checkpoint, with the engine that it was trained under."""
        leaves, note = checkpoints.load(self.store, file)
        engine = Engine(self.config.train, encoders.encoder_from_json(note["encoder"]))
        return engine, _restored(engine, leaves)

    def records(self, rounds: Callable[[range], bool]) -> Iterator[RoundRecord]:
        """The stored rounds of every chunk whose range of rounds is wanted."""
        wanted = (one for one in self.manifest.history if rounds(range(one.start, one.stop)))
        for records in history_files.read_chunks(self.store, wanted, self.initial):
            yield from records


def save_state(
    store: Store, engine: Engine, state: ServerState, folder: str = "checkpoints", **note: Any
) -> File:
    """Writes a checkpoint."""
    note["encoder"] = encoders.encoder_to_json(engine.encoder)
    return checkpoints.save(store, folder, f"{int(state.round):06}", state, note)


def grow_state(
    config: TrainConfig, encoder: encoders.Encoder, state: ServerState
) -> tuple[Engine, ServerState]:
    """The state under an extended encoder, whose new rows have their initial values."""
    engine = Engine(config, encoder)
    return engine, _restored(engine, trees.flatten(jax.device_get(state)))


def _restored(engine: Engine, leaves: dict[str, Any]) -> ServerState:
    state = jax.device_put(checkpoints.fill(engine.initial_state(int(leaves["seed"])), leaves))
    return state._replace(selectors=trees.under(leaves, "selectors") or None)
