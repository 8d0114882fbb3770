"""The models that an audit compares a run with, each trained once and kept in the run."""

import dataclasses
import hashlib
import itertools
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hashing, hosts
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.evaluation.scoreboard import Trained, perturbed
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.federated.federation import Step, first_state, train_until
from fedjax_unlearn.federated.history import Draft
from fedjax_unlearn.models import registry
from fedjax_unlearn.runs.clients.members import Members
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, ledger
from fedjax_unlearn.runs.storage.history import StoredHistory
from fedjax_unlearn.runs.storage.manifest import Chunk, Erasure, File, Membership
from fedjax_unlearn.runs.storage.metrics import Journal
from fedjax_unlearn.unlearning import Method, Request, retrain
from fedjax_unlearn.unlearning.forget_set import Participants, cost_of

BEFORE_TRAINING = -1
_RETRAINED = "retrained"
_PERTURBED = "shaken"
_CHUNKED = ("history", "shares")


class References:
    """The models that an audit compares a run with. They hold until a round or a client changes.

    Args:
        run: The run.
        gone: The forgotten rows that the data still has.

    Attributes:
        trainings: How many models were not in the run yet.
    """

    def __init__(self, run: Session, gone: Forgotten | None = None) -> None:
        self._run = run
        self.trainings = 0
        self._present, self._read = (gone.leavers, gone.clients) if gone else ((), ())
        self._prefix = (
            _digest(
                run.manifest.round,
                run.manifest.membership.to_json(),
                hosts.arithmetic(hosts.describe_machine()),
                *_code(run),
            )
            + "/"
        )
        self._files = {
            name.removeprefix(self._prefix): file
            for name, file in run.manifest.references.items()
            if name.startswith(self._prefix)
        }

    def retrained(self) -> Trained:
        """Trains or loads the paired retraining, and keeps what `adoption` needs too."""
        run, manifest = self._run, self._run.manifest
        if self._has(_RETRAINED):
            return run.load(self._files[_RETRAINED])
        journal = Journal(run.store, manifest.replace(metrics=None), manifest.round, afresh=True)
        draft = run.history.cleared().draft()

        def beside() -> dict[str, File]:
            written = journal.written(draft.done(manifest.round).named_in(manifest))
            files = {
                f"{kind}/{one.start}/{one.stop}": one.file
                for kind in _CHUNKED
                for one in getattr(written, kind)
            }
            return files | ({"metrics": written.metrics} if written.metrics else {})

        self._files = {n: f for n, f in self._files.items() if not n.startswith(_CHUNKED)}
        return self._train(_RETRAINED, "Retraining", self._fit(), kept=(journal, draft, beside))

    @property
    def has_floor(self) -> bool:
        """Whether `perturbed` needs no training."""
        return self._has(_PERTURBED)

    def perturbed(self) -> Trained:
        """Trains or loads the paired retraining from an initialisation perturbed by 1e-5."""
        members = self._fit()
        start = perturbed(first_state(members.federation, self._run.config.training_seed))
        return self._train(_PERTURBED, "Retraining for the floor", members, start)

    def other_seed(self, number: int) -> Trained:
        """Trains or loads a retraining with another seed.

        Args:
            number: Which of the other seeds, from 0.
        """
        seed = hashing.hash_of("reference", self._run.config.training_seed, number) >> 32
        task = f"Retraining with another seed ({number + 1})"
        members = self._fit()
        return self._train(f"seed/{number}", task, members, first_state(members.federation, seed))

    def nothing(self, request: int = 1) -> Trained:
        """Gives the unchanged model: the run, had requests only kept leavers out of later rounds.

        The snapshot from before the request serves as it is if no round has come since, and else
        trains on from there. If a purge has deleted the snapshot, the run is trained again with the
        leavers' rows; the request must then be the first, or follow a retraining.

        Args:
            request: The first request that is treated so.
        """
        run = self._run
        memberships = self.timeline(request)
        entry = self._first_move(request)
        if entry is None:
            return run.trained
        name = f"nothing/{self._digest_of(memberships)}"
        snapshot = run.manifest.snapshots.get(str(entry["request"]))
        if snapshot is None or not run.store.is_sound(snapshot):
            return self._train(
                name, "Training without the removal", self._fit(memberships), None, memberships
            )
        before, state = run.load(snapshot)
        if entry["round"] == run.manifest.round:
            return before, state
        everyone = memberships[BEFORE_TRAINING]
        encoder = before.backend.encoder
        for enrolment, start in enumerate(everyone.enrolments):
            if start >= entry["round"]:
                rows = run.population.added_by(enrolment, everyone.members, "train")
                encoder = encoder.extended(run.population.dataset, rows)
        members = Members(run.setup, encoder, everyone)
        return self._train(name, "Training on without the removal", members, state, memberships)

    def first_with_snapshot(self) -> int | None:
        """Finds the first request from which the unchanged model needs no leaver's rows."""
        manifest = self._run.manifest
        first = None
        is_at_hand = True
        for entry in reversed(manifest.ledger):
            if ledger.moved_the_model(entry):
                snapshot = manifest.snapshots.get(str(entry["request"]))
                is_at_hand = snapshot is not None and self._run.store.is_sound(snapshot)
            if not is_at_hand:
                break
            first = entry["request"]
        return first

    def nothing_without_rows(self) -> Trained | None:
        """Gives the unchanged model, for as many of the last requests as no purge has covered."""
        first = self.first_with_snapshot()
        return None if first is None else self.nothing(first)

    @property
    def nothing_is_at_hand(self) -> bool:
        """Whether the unchanged model is a stored model, and so takes no training."""
        entry = self._first_move(1)
        manifest = self._run.manifest
        return entry is None or (
            entry["round"] == manifest.round and str(entry["request"]) in manifest.snapshots
        )

    def with_only(self, client: str) -> Trained:
        """Trains or loads the run in which one leaver trained until its request, and no other did.

        Args:
            client: That leaver's id.
        """
        manifest, membership = self._run.manifest, self._run.manifest.membership
        own = [e for e in ledger.approximate_requests(manifest) if client in ledger.clients_of(e)]
        requests = {entry["request"] for entry in own}
        members = dict(membership.members)
        for entry in own:
            # A forgotten class comes back for all its clients, who then share one training.
            back = entry["clients"] if entry["classes"] else {client} & set(entry["clients"])
            members |= {name: entry["intakes"][name] for name in back if name in self._present}
        erasures = [
            Erasure(one.request, [], {c: rows for c, rows in one.rows.items() if c != client})
            if one.request in requests
            else one
            for one in membership.erasures
        ]
        memberships = {
            BEFORE_TRAINING: dataclasses.replace(membership, members=members, erasures=erasures),
            own[-1]["round"]: membership,
        }
        name = f"only/{self._digest_of(memberships)}"
        task = f"Training with {client!r} alone"
        return self._train(name, task, self._fit(memberships), None, memberships)

    def timeline(self, request: int = 1) -> dict[int, Membership]:
        """Gives the membership from each round on, had earlier requests come before training.

        Args:
            request: The first request that keeps its real round.
        """
        manifest = self._run.manifest
        memberships = {}
        earlier = manifest.ledger[: request - 1]
        rest = manifest.ledger[request - 1 :]
        joined = {name: at for entry in manifest.ledger for name, at in entry["intakes"].items()}
        members = manifest.membership.members | {name: joined[name] for name in self._present}
        for start in {BEFORE_TRAINING, *(entry["round"] for entry in rest)}:
            made = [*earlier, *(entry for entry in rest if entry["round"] <= start)]
            erasures = [one for one in manifest.membership.erasures if one.request <= len(made)]
            membership = dataclasses.replace(
                manifest.membership, members=members, erasures=erasures
            )
            memberships[start] = membership.without(
                [name for entry in made for name in entry["clients"]]
            )
        return memberships

    def cost_of_retraining(self) -> dict[str, float]:
        """Gives the time, gradients and bytes that the paired retraining took."""
        return checkpoints.read_note(self._run.store, self._files[_RETRAINED])["cost"]

    def named(self) -> dict[str, File]:
        """The references that still hold, as a manifest names them."""
        return {self._prefix + name: file for name, file in self._files.items()}

    def adoption(self, journal: Journal) -> Method | None:
        """Gives `retrain` as a copy of the stored paired retraining, if the run has all of it.

        The retraining's history and metrics then belong to the run, and are no longer references.

        Args:
            journal: Takes over the retraining's metrics.
        """
        run = self._run
        parts = {n: f for n, f in self._files.items() if n.startswith((*_CHUNKED, "metrics"))}
        if "metrics" not in parts or not all(map(self._has, [_RETRAINED, *parts])):
            return None

        def chunks(kind: str) -> tuple[Chunk, ...]:
            own = {name: file for name, file in parts.items() if name.startswith(kind)}
            found = (Chunk(file, *map(int, name.split("/")[1:])) for name, file in own.items())
            return tuple(sorted(found, key=lambda one: one.start))

        state = run.load(self._files[_RETRAINED])[1]
        stored = run.manifest.replace(
            history=chunks("history"), shares=chunks("shares"), lacking_shares=[]
        )
        self._files = {name: file for name, file in self._files.items() if name not in parts}

        def remove(_: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
            initial = request.retained.federation.init(run.config.training_seed)
            history = StoredHistory.of(run.store, stored, lambda: initial)
            for record in history:
                request.log_fn(record)
            request.draft.shares = history.shares
            journal.take_over(parts["metrics"])
            return state, {"first_round": run.manifest.round, "adopted": True}

        return retrain()._replace(remove_fn=remove)

    def _first_move(self, request: int) -> dict[str, Any] | None:
        """The first entry, from `request` on, that did more than keep its leavers out."""
        return next(filter(ledger.moved_the_model, self._run.manifest.ledger[request - 1 :]), None)

    def _fit(self, memberships: Mapping[int, Membership] | None = None) -> Members:
        """The members of the first of these memberships, or of the run's."""
        return self._run.setup.fit(
            memberships[BEFORE_TRAINING] if memberships else self._run.manifest.membership
        )

    def _has(self, name: str) -> bool:
        return name in self._files and self._run.store.is_sound(self._files[name])

    def _digest_of(self, memberships: Mapping[int, Membership]) -> str:
        """Hashes all that a training with these memberships reads."""
        everyone = memberships[BEFORE_TRAINING]
        now = self._run.manifest.round
        population = self._run.population.after(everyone.erasures)
        fingerprints = {name: population.fingerprint(name) for name in everyone.members}
        return _digest(
            fingerprints, {at: one.to_json() for at, one in memberships.items() if at < now}
        )

    def _train(
        self,
        name: str,
        task: str,
        members: Members,
        start: ServerState | None = None,
        memberships: Mapping[int, Membership] | None = None,
        kept: tuple[Journal, Draft, Callable[[], dict[str, File]]] | None = None,
    ) -> Trained:
        """Trains up to the run's round, unless that was done before, and stores the result.

        Args:
            name: What the result is stored under.
            task: What the progress bar shows.
            members: Everyone who trains.
            start: The first state; by default the run's own.
            memberships: The membership from each round on, if some of the members leave on the way.
            kept: Where the metrics and the history go, and what then names their files.
        """
        run, now = self._run, self._run.manifest.round
        if self._has(name):
            return run.load(self._files[name])
        started = time.perf_counter()
        work = Participants(members.federation)
        journal, draft, more_fn = kept or (None, None, dict)

        def report(step: Step) -> None:
            work.count(step.sizes)
            run.progress(task, int(step.after.round), now)
            if journal:
                journal.add(step)

        state = (
            first_state(members.federation, run.config.training_seed) if start is None else start
        )
        for first, stop in itertools.pairwise(sorted(memberships or ())):
            assert memberships is not None
            for step in members.under(memberships[first]).federation.rounds(state, stop):
                report(step)
                state = step.after
            state = state._replace(round=np.int32(max(stop, state.round)))
        members = members.under(memberships[max(memberships)]) if memberships else members
        state = train_until(members.federation, state, now, report, draft)
        cost = cost_of(started, work.rounds, work.example_gradients, work.messages, state.params)
        file = checkpoints.save_state(run.store, members.encoder, state, "references", cost=cost)
        self._files |= {name: file} | more_fn()
        self.trainings += 1
        # From the stored manifest, since --dataset may name an older copy for this audit alone.
        run.store.commit(ledger.reopened(run.stored, self._read).replace(references=self.named()))
        return members.federation, state


def _code(run: Session) -> list[str]:
    """The program of a user's own model, which may be edited between two commands."""
    if isinstance(run.setup.model, str):
        return []
    dataset = run.population.dataset
    rows = run.population.rows_of(run.members.ids, "all")[[0, 0]]
    examples = run.members.encoder.encode(dataset.train.take(rows), dataset)
    return [registry.program_of(run.federation.model, *examples)]


def _digest(*basis: Any) -> str:
    return hashlib.sha256(json.dumps(basis, sort_keys=True).encode()).hexdigest()[:16]
