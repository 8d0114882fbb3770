"""One opened run. Each part is read from disk when it is first needed."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_unlearn import kinds
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.progress import Progress
from fedjax_unlearn.data import sources
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.evaluation.scoreboard import Trained
from fedjax_unlearn.federated import Federation, ServerState
from fedjax_unlearn.kinds.encoder import Encoder, Served
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Members, Setup, own_model
from fedjax_unlearn.runs.config import IN_MEMORY
from fedjax_unlearn.runs.storage import checkpoints
from fedjax_unlearn.runs.storage.history import StoredHistory
from fedjax_unlearn.runs.storage.manifest import File
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.unlearning.guards import Guards


class Session:
    """The run as one manifest describes it.

    Args:
        store: The run's folder.
        progress: Told how long tasks are getting on.
        options: Options that differ from the stored ones, such as the path of a moved data set.
        objects: What the run cannot store: its `dataset`, its `model` or its last `method`.
        opening: Stands for the `Run`, for which a user's model is built once.
    """

    def __init__(
        self,
        store: Store,
        progress: Progress,
        options: Mapping[str, Any],
        objects: Mapping[str, Any],
        opening: object = None,
    ) -> None:
        self._opening = opening
        self.store = store
        self.progress = progress
        self.stored = store.manifest()
        self._objects = objects
        self.config = self.stored.config.changed(enrolment.with_absolute_paths(options))
        self.manifest = self.stored.replace(config=self.config)
        names = {self.stored.config.data.dataset, self.config.data.dataset}
        if len(names) > 1 and names & set(sources.NAMES):
            raise InputError(
                f"--dataset is {self.config.data.dataset}, and this run was started with "
                f"{self.stored.config.data.dataset}. Leave the flag out, or start a new run."
            )

    def given(self, key: str, stored: str = IN_MEMORY) -> Any:
        """Gives an option's stored value, or the object that the value stands for.

        Args:
            key: The option's name.
            stored: Its stored value.
        """
        if stored == IN_MEMORY and key not in self._objects:
            raise InputError(
                f"This run's {key} was given as an object, which cannot be stored. Give it again, "
                f"in Python: Run.open(workdir, {key}=...)."
            )
        return self._objects[key] if stored == IN_MEMORY else stored

    @functools.cached_property
    def population(self) -> Population:
        """The data, not yet checked against the fingerprints."""
        dataset = self.given("dataset", self.config.data.dataset)
        return enrolment.load_population(self.store, self.manifest, dataset)

    @functools.cached_property
    def setup(self) -> Setup:
        """What makes federations of the run's data."""
        model = own_model(self.given("model", self.config.train.model), self._opening)
        task = None if self.manifest.fits_task else self.config.data.task
        start = Start(self.config.train.freeze, self.config.training_seed)
        file = self.manifest.start
        if file:
            arrays, _ = checkpoints.load(self.store, file)
            start = dataclasses.replace(start, arrays=arrays)
        setup = Setup(self.config.train, model, lambda: self.population, task, start)
        if self.manifest.encoder_is_public or self.config.train.pretrained:
            self.store.checked(self.manifest.checkpoint)
            note = checkpoints.read_note(self.store, self.manifest.checkpoint)
            stored = kinds.from_json(note["encoder"])
            setup = setup._replace(
                public_encoder=stored if self.manifest.encoder_is_public else None,
                stored_encoder=stored,
            )
        return setup._replace(excluded=self.config.data.exclude_clients)

    @functools.cached_property
    def trained(self) -> Trained:
        """The federation, without its guards, and the training state now."""
        return self.load(self.manifest.checkpoint)

    @property
    def federation(self) -> Federation:
        """The federation, without the guards."""
        return self.trained[0]

    @property
    def members(self) -> Members:
        """The federation's backend, which has the encoder and the data."""
        return self.federation.backend

    @property
    def state(self) -> ServerState:
        """The training state now."""
        return self.trained[1]

    @functools.cached_property
    def initial(self) -> ServerState:
        """The state before round 0, with today's tables."""
        return self.federation.init(self.config.training_seed)

    @functools.cached_property
    def history(self) -> StoredHistory:
        """The stored rounds and requests."""
        return StoredHistory.of(self.store, self.manifest, lambda: self.initial)

    @functools.cached_property
    def guards(self) -> Guards | None:
        """The guards that earlier requests have left, if any."""
        constraints = {
            int(number): (
                checkpoints.load_guard(self.store, file, self.initial),
                self.manifest.guard_expiry(number),
            )
            for number, file in self.manifest.guards.items()
        }
        return (
            Guards(self.federation.model, self.state.params, constraints) if constraints else None
        )

    def load(self, file: File) -> Trained:
        """Reads a checkpoint, with the clients under the encoder that it was trained with.

        Args:
            file: The manifest's entry for the file.
        """
        leaves, note = checkpoints.load(self.store, file)
        encoder = kinds.from_json(note["encoder"])
        federation = Members(self.setup, encoder, self.manifest.membership).federation
        init_fn = functools.partial(federation.init, int(leaves["seed"]))
        # Only a table that has grown takes initial values, and shapes are far quicker to get.
        if federation.model.tables:
            return federation, checkpoints.restore_state(init_fn(), leaves)
        like = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init_fn))
        return federation, checkpoints.restore_state(like, leaves)

    def model_at(self, at: int | str | None) -> tuple[Encoder, Served]:
        """Gives a run's model at some moment, with the encoder that knows how to use it.

        Args:
            at: A round, or `before:N` for the moment before request N. The default is now.
        """
        members, state = self._members_at(at)
        served = Served(
            members.model,
            state,
            self.setup.options,
            enrolment.columns_of(self.config),
            self.manifest.reading,
            members.ids,
            self.manifest.forgotten,
            lambda: self.population,
        )
        return members.encoder, served

    def scores(self) -> dict[str, np.ndarray]:
        """Gives each training example's `row`, `client` and `score`, in file order."""
        if self.config.train.selection == "none":
            raise InputError("This run has no selector to score with. Train with --selection=flrd.")
        enrolment.require_unaltered(self.manifest, self.population)
        ids = self.federation.ids
        rows = [self.population.rows(client, "train") for client in ids]
        columns = {
            "row": np.concatenate(rows),
            "client": np.repeat(ids, [len(own) for own in rows]),
            "score": self.members.scores(self.members.model, self.federation.recipe, self.state),
        }
        return {name: column[np.argsort(columns["row"])] for name, column in columns.items()}

    def _members_at(self, at: int | str | None) -> tuple[Members, ServerState]:
        """The model now, after `at` rounds, or for `before:N` just before request N."""
        manifest = self.manifest
        text = str(at)
        if at is None or text == str(manifest.round):
            return self.members, self.state
        if text.startswith("before:"):
            number = text.removeprefix("before:")
            if number in manifest.snapshots:
                federation, state = self.load(manifest.snapshots[number])
                return federation.backend, state
            was_made = number in {str(entry["request"]) for entry in manifest.ledger}
            cause = (
                "that model was purged"
                if was_made
                else f"the run has {len(manifest.ledger)} requests"
            )
            raise InputError(f'--at={at}: {cause}. "receipt" lists them.')
        if not text.isdecimal() or int(text) > manifest.round:
            raise InputError(
                f"--at={at} is neither a round from 0 to {manifest.round} nor before:N, for "
                "request N."
            )
        for record in self.history.read([int(text)]):
            return self.members, self.state._replace(params=record.params, stats=record.stats)
        cause = (
            "--history=none" if self.config.train.history == "none" else "a purge or a retraining"
        )
        raise InputError(f"--at={at}: the history does not hold that round, because of {cause}.")
