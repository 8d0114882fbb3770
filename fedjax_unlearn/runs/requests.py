"""Checks a request to forget, and works out which clients and rows it takes away."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fedjax_unlearn._internal.errors import (
    InputError,
    as_list,
    in_order,
    name_some,
    require_among,
    require_positions,
)
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.evaluation.groups import CURVE_GROUPS
from fedjax_unlearn.evaluation.scoreboard import Scoreboard
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Members
from fedjax_unlearn.runs.config import as_named
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage.manifest import Erasure, Manifest, Membership
from fedjax_unlearn.tables import spelling
from fedjax_unlearn.tables.table import SECOND_READING
from fedjax_unlearn.unlearning.forget_set import ForgetSet

log = logging.getLogger(__name__)


class Target(NamedTuple):
    """What a request takes away.

    Attributes:
        rows: The rows that it names, by their place in the data.
        classes: The classes that it names.
        forgotten: The examples that go. Its `leavers` are named, or are left without rows.
        forget_set: The request as a removal takes it, with the retained federation.
    """

    rows: list[int]
    classes: list[str]
    forgotten: Forgotten
    forget_set: ForgetSet

    @property
    def retained(self) -> Members:
        """The clients that train afterwards."""
        return cast(Members, self.forget_set.retained.backend)

    def scoreboard(self, curve_groups: Sequence[str] = CURVE_GROUPS) -> Scoreboard:
        """Scores models on the retained clients and, if the data still has it, on what goes.

        Args:
            curve_groups: The groups that are scored along a curve over rounds.
        """
        forgotten = self.forgotten if self.forget_set.trained else None
        return self.retained.scoreboard_with(forgotten, curve_groups)


def resolve(
    run: Session,
    clients: Any = (),
    rows: Any = (),
    classes: Any = (),
) -> Target:
    """Checks a request, which names clients, rows or classes, and works out what goes.

    Args:
        run: The opened run.
        clients: Ids.
        rows: Positions in the data, from 0, or ranges of them such as `10-19`.
        classes: Labels.
    """
    given = {"clients": clients, "rows": rows, "classes": classes}
    lists = {key: as_list(one, key) for key, one in given.items()}
    clients, rows, classes = lists.values()
    kinds = [key for key in lists if lists[key]]
    if len(kinds) > 1:
        raise InputError(
            f"--{kinds[0]} with --{kinds[1]} could mean all of both, or only what they share. Make "
            "one request for each; for a part of a client's data, give --rows alone."
        )
    before, membership = run.population, run.manifest.membership
    rows = _with_ranges(rows, len(before.dataset.train.labels))
    named = _checked_clients(run.manifest, clients)
    enrolment.require_unaltered(run.manifest, before, but=set(named))
    erasure = _erasure(run, rows, classes) if rows or classes else None
    erasures = [*membership.erasures, *filter(None, [erasure])]
    after = before.after(erasures)
    changed = after.altered(membership.fingerprints, but=set(named)) if erasure else []

    leavers = in_order({*named, *(name for name in changed if name not in after.owners)})
    fingerprints = membership.fingerprints | after.fingerprints(changed)
    growth = membership.growth | {
        name: after.growth(name) for name in (membership.growth.keys() & changed) - set(leavers)
    }
    remaining = dataclasses.replace(
        membership, fingerprints=fingerprints, erasures=erasures, growth=growth
    ).without(leavers)
    if not remaining.members:
        raise InputError(
            "That would forget every client and leave no model. Keep at least one, or delete "
            "the run's folder."
        )
    for name, leaver in enrolment.look_alikes(remaining.members, leavers).items():
        log.warning(
            f"Client '{name}' stays, and looks like '{leaver}', which leaves. If they are the "
            "same, forget both."
        )
    forgotten = Forgotten(before, after, sorted({*named, *changed}), leavers)
    has_rows = not before.altered({name: membership.fingerprints[name] for name in named})
    target = _target(run, remaining, forgotten, has_rows, run.guards)
    positions = sorted({int(str(row)) for row in rows})
    return target._replace(rows=positions, classes=erasure.classes if erasure else [])


def _with_ranges(rows: Sequence[object], size: int) -> list[object]:
    """Spells out each range of rows, with both its ends."""
    found: list[object] = []
    for row in rows:
        ends = re.fullmatch(r"\s*(\d+)\s*[-–]\s*(\d+)\s*", str(row))
        if ends and not int(ends[1]) <= int(ends[2]) < size:
            raise InputError(f"--rows has '{row}'; a range goes upwards, within 0 to {size - 1}.")
        found += range(int(ends[1]), int(ends[2]) + 1) if ends else [row]
    return found


def of_losses(run: Session, membership: Membership, clients: Sequence[str]) -> Target:
    """Makes the request for rows that have vanished from the data.

    Args:
        run: The opened run.
        membership: Who is in the run afterwards.
        clients: The clients that have lost or changed rows.
    """
    leavers = [name for name in clients if name not in membership.members]
    forgotten = Forgotten(run.population, run.population, sorted(clients), leavers)
    return _target(run, membership, forgotten, has_rows=False, guards=None)


def _target(
    run: Session, remaining: Membership, forgotten: Forgotten, has_rows: bool, guards: Any
) -> Target:
    joined = run.manifest.membership.joined
    first_round = min((joined[name] for name in forgotten.clients), default=0)
    retained = run.members.under(remaining)
    return Target([], [], forgotten, retained.forget_set(forgotten, first_round, has_rows, guards))


def _checked_clients(manifest: Manifest, clients: Sequence[object]) -> list[str]:
    known = {*manifest.membership.members, *manifest.membership.unknown, *manifest.forgotten}
    written = map(str, as_named(clients, known))
    spell_fn = spelling.plain_id if manifest.reading > SECOND_READING else str
    ids = in_order({name if name in known else spell_fn(name) for name in written})
    again = [name for name in ids if name in manifest.forgotten]
    if again:
        raise InputError(
            f'Client {name_some(again)} is already forgotten; see "receipt". To make earlier '
            "removals exact, use --method=retrain without --clients."
        )
    controls = [name for name in ids if name in manifest.membership.unknown]
    if controls:
        raise InputError(f"Client {name_some(controls)} never trained: it is an unknown client.")
    require_among(ids, manifest.membership.members, "this run", ' Run "status" to list them.')
    return ids


def _erasure(
    run: Session, named_rows: Sequence[object], named_classes: Sequence[object]
) -> Erasure:
    """Records rows by their hashes, so that the user may delete them from the data or not."""
    population, members = run.population, run.manifest.membership.members
    labels, hashes = population.dataset.train.labels, population.dataset.row_hashes
    owned = {name: population.owners[name] for name in members if name in population.owners}

    if named_classes and run.members.encoder.classes is None:
        raise InputError("--classes needs classes, and this is regression or text. Use --rows.")
    present: list[str] = []
    if named_classes:
        names = population.dataset.class_names(population.dataset.train)
        present = np.unique(names[np.concatenate(list(owned.values()))]).tolist()
    classes = in_order({str(label) for label in as_named(named_classes, present)})
    absent = [label for label in classes if label not in present]
    if absent:
        raise InputError(
            f"No client in training has class {name_some(absent)}; theirs are {name_some(present)}."
        )

    wrong = [row for row in named_rows if not str(row).isdecimal() or int(str(row)) >= len(labels)]
    if wrong:
        raise InputError(f"--rows has {name_some(wrong)}; rows count from 0 to {len(labels) - 1}.")
    require_positions(named_rows, len(labels), "--rows")
    wanted = np.unique([int(str(row)) for row in named_rows]).astype(np.int64)
    # Synthetic clients find their rows by content, so a row stands for its copies there.
    keys = hashes if run.manifest.partition else np.arange(len(labels))
    is_wanted = np.isin(keys, keys[wanted])
    hits = {name: rows[is_wanted[rows]] for name, rows in owned.items() if is_wanted[rows].any()}
    found = np.concatenate([wanted[:0], *hits.values()])
    strays = wanted[~np.isin(keys[wanted], keys[found])]
    if len(strays):
        raise InputError(
            f"Row {name_some(strays)} belongs to no client in training, or is already forgotten."
        )
    copies = sum(np.isin(hashes[owned[name]], hashes[rows]).sum() for name, rows in hits.items())
    if copies > len(wanted):
        log.info(f"The same clients have {copies - len(wanted):,} exact copies, which go too.")
    erased = {
        name: [f"{word:016x}" for word in np.unique(hashes[rows])] for name, rows in hits.items()
    }
    return Erasure(len(run.manifest.ledger) + 1, classes, erased)
