"""Who and what a request takes away, once that is known to be possible."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn import federated, trees
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated.feed import Feed
from fedjax_unlearn.runs import enrolment
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.manifest import Strike, in_order
from fedjax_unlearn.runs.population import Gone, Sample
from fedjax_unlearn.runs.rounds import Federation
from fedjax_unlearn.unlearning.group import Group
from fedjax_unlearn.unlearning.history import Remainder, Replayer

log = logging.getLogger(__name__)


class Target(NamedTuple):
    """What a request names: clients by id, rows by their place in the data, and classes."""

    clients: Sequence[object] = ()
    rows: Sequence[object] = ()
    classes: Sequence[object] = ()


class Departure:
    """A request's target in a run.

    Attributes:
        number: The request's number.
        ids: The clients that leave, named or left without rows.
        strike: The rows and classes that go, if any.
        roster: The run's roster afterwards.
        gone: The examples that go.
        has_rows: Whether the data still has those as they were in training.
    """

    def __init__(self, run: LoadedRun, target: Target) -> None:
        self.run, self.number = run, len(run.manifest.ledger) + 1
        before, roster = run.population, run.manifest.roster
        named = _checked_clients(run, target.clients)
        before.require_unaltered(roster, roster.members.keys() - set(named))
        self.strike = _strike(run, self.number, target) if target.rows or target.classes else None
        strikes = [*roster.strikes, *filter(None, [self.strike])]
        after = before.after(strikes)
        changed = after.altered(roster, roster.members.keys() - set(named)) if self.strike else []

        self.ids = in_order({*named, *(name for name in changed if name not in after.owners)})
        self.gone = Gone(before, after, sorted({*named, *changed}), self.ids)
        fingerprints = roster.fingerprints | {
            name: str(after.fingerprint(name)) for name in changed
        }
        roster = dataclasses.replace(roster, fingerprints=fingerprints, strikes=strikes)
        self.roster = roster.without(self.ids)
        if not self.roster.members:
            raise InputError(
                "That would forget every client and leave no model. Keep at least one, or delete "
                "the run's folder."
            )
        self.has_rows = not before.altered(run.manifest.roster, named)

    @functools.cached_property
    def retained(self) -> Federation:
        """The clients that stay, under today's encoder."""
        return Federation(self.run.engine, self.gone.after, self.roster)

    def leavers(self) -> Group | None:
        """The training examples that go, if there are any and the data has them."""
        if not self.has_rows:
            return None
        sample = self.gone.sample("train", self.run.engine.encoder)
        return self.run.engine.group(_resident(sample)) if len(sample.rows) else None

    def replayer(self) -> Replayer:
        """What takes this request out of a stored round."""
        engine, ids, group, remainder = self.run.engine, tuple(self.gone.clients), None, None
        if self.has_rows:
            before = self.gone.before.sample(ids, "train", engine.encoder)
            group = engine.group(_resident(before))
            if staying := set(ids) - set(self.ids):
                after = self.gone.after.sample(staying, "train", engine.encoder)
                place = np.full(len(self.gone.before.dataset.train.labels), -1)
                place[before.rows] = np.arange(len(before.rows))
                packed = _resident(after)
                sources = trees.grow(place[after.rows] + 1, packed.clients.labels.shape) - 1
                remainder = Remainder(engine.group(packed), sources)
        return Replayer(engine.model.tables, self.run.state, ids, group, remainder)


def _resident(sample: Sample) -> Feed:
    return Feed(sample.pack().in_memory(), federated.client_mesh(), stream=False)


def _checked_clients(run: LoadedRun, clients: Sequence[object]) -> list[str]:
    manifest, ids = run.manifest, in_order({str(name) for name in clients})
    if again := [name for name in ids if name in manifest.forgotten]:
        raise InputError(
            f'Client {name_some(again)} is already forgotten; see "receipt". To make earlier '
            "removals exact, use --method=retrain without --clients."
        )
    if controls := [name for name in ids if name in manifest.roster.unknown]:
        raise InputError(f"Client {name_some(controls)} never trained: it is an unknown client.")
    enrolment.require_among(ids, manifest.roster.members, "this run")
    return ids


def _strike(run: LoadedRun, number: int, target: Target) -> Strike:
    """Rows are struck by what they hold, so that the user may erase them or leave them."""
    population, members = run.population, run.manifest.roster.members
    labels, hashes = population.dataset.train.labels, population.dataset.row_hashes
    owned = {name: population.owners[name] for name in members if name in population.owners}

    classes = in_order({str(label) for label in target.classes})
    if classes and labels.dtype.kind == "f":
        raise InputError("--classes needs classes, and this is regression. Use --rows.")
    present: Any = (
        np.unique(labels[np.concatenate(list(owned.values()))]).astype(str) if classes else []
    )
    if absent := [label for label in classes if label not in present]:
        raise InputError(
            f"No client in training has class {name_some(absent)}; theirs are {name_some(present)}."
        )

    if wrong := [
        row for row in target.rows if not str(row).isdecimal() or int(str(row)) >= len(labels)
    ]:
        raise InputError(f"--rows has {name_some(wrong)}; rows count from 0 to {len(labels) - 1}.")
    wanted = np.unique([int(str(row)) for row in target.rows]).astype(np.int64)
    # Made-up clients find their rows by content, so a row stands for its copies there.
    keys = hashes if run.manifest.partition else np.arange(len(labels))
    is_wanted = np.isin(keys, keys[wanted])
    hits = {name: rows[is_wanted[rows]] for name, rows in owned.items() if is_wanted[rows].any()}
    if len(
        strays := wanted[~np.isin(keys[wanted], keys[np.concatenate([wanted[:0], *hits.values()])])]
    ):
        raise InputError(
            f"Row {name_some(strays)} belongs to no client in training, or is already forgotten."
        )
    copies = sum(np.isin(hashes[owned[name]], hashes[rows]).sum() for name, rows in hits.items())
    if copies > len(wanted):
        log.info(f"The same clients have {copies - len(wanted):,} exact copies, which go too.")
    struck = {
        name: [f"{word:016x}" for word in np.unique(hashes[rows])] for name, rows in hits.items()
    }
    return Strike(number, classes, struck)
