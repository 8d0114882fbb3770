"""Takes a newer copy of the data: new clients, more rows and, if accepted, lost or changed rows."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from fedjax_unlearn._internal.errors import InputError, in_order, name_some
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.federated.federation import with_all_rows
from fedjax_unlearn.kinds import Encoder
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.members import Members
from fedjax_unlearn.runs.commands import forget
from fedjax_unlearn.runs.requests import of_losses
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints
from fedjax_unlearn.runs.storage.manifest import Erasure, Manifest, Membership

log = logging.getLogger(__name__)

_WHY = "The lost rows are no longer in the data, and only a retraining does without them."


def update(run: Session, accept_changes: bool) -> dict[str, Any]:
    """Takes the data as it is now. New clients and rows count from the next round on.

    Args:
        run: The opened run.
        accept_changes: Whether lost or changed rows are taken too, as a request to retrain.
    """
    manifest = run.manifest
    population = run.population
    before = run.manifest.membership
    grown = enrolment.grown(before, population)
    changed = population.altered(before.fingerprints, but=grown)
    _require_nobody_back(manifest, population, grown, changed, accept_changes)
    if not accept_changes:
        enrolment.require_unaltered(manifest, population, but=grown)
    membership = _accepting(before, population, changed)
    membership, newcomers = _admitting(membership, population, grown, manifest.round)
    twins = enrolment.look_alikes(newcomers, membership.left)
    if twins and not accept_changes:
        raise InputError(
            f"The new client {name_some(twins)} looks like {name_some(twins.values())}, which was "
            'forgotten. If they are the same, erase its rows. If not, "update --accept_changes" '
            "lets it join."
        )
    population = run.population = population.grown(membership.growth)
    encoder = _extended(run, membership, changed)
    if manifest.partition is not None:
        manifest = _with_rows_at_hand(run, manifest, has_work=membership != before)

    request = None
    if changed:
        run.manifest = manifest
        target = of_losses(run, membership, changed)
        request = forget.forget(run, target, "retrain", {}, dry_run=False, why=_WHY)["request"]
    else:
        if encoder != run.members.encoder:
            state = with_all_rows(Members(run.setup, encoder, membership).federation, run.state)
            manifest = manifest.replace(
                checkpoint=checkpoints.save_state(run.store, encoder, state)
            )
        run.store.commit(manifest.replace(membership=membership))
    return {
        "round": manifest.round,
        "joined": in_order(newcomers),
        "grown": in_order(grown),
        "changed": [name for name in changed if name in membership.members],
        "left": [name for name in changed if name not in membership.members],
        "request": request,
        "clients": in_order(membership.members),
    }


def _require_nobody_back(
    manifest: Manifest,
    population: Population,
    grown: Collection[str],
    changed: Collection[str],
    accept_changes: bool,
) -> None:
    """Refuses an old copy of the data, as far as one can be told without the forgotten rows."""
    membership, dataset = manifest.membership, manifest.config.data.dataset
    if manifest.partition is not None:
        return  # A synthetic client never gains a row.
    back = [name for name in manifest.forgotten if name in population.owners]
    if back and not accept_changes:
        raise InputError(
            f"Client {name_some(back)} was forgotten, and {dataset} has rows with that id. Erase "
            "those rows; a forgotten id cannot join again."
        )
    if back:
        log.warning(f"Client {name_some(back)} was forgotten, so its rows stay out. Erase them.")
    hashed = {(one.request, name) for one in membership.erasures for name in one.rows}
    for name in in_order({*grown, *changed} & population.owners.keys()):
        # While the run has the hashes of forgotten rows, those rows stay out of any copy.
        requests = [
            entry
            for entry in manifest.ledger
            if name in entry["trimmed"]
            and not entry["classes"]
            and (entry["request"], name) not in hashed
        ]
        places = [entry["places"].get(name, []) for entry in requests]
        for at, entry in enumerate(requests if name in changed else ()):
            if population.starts_with(name, membership.fingerprints[name], without=places[at:]):
                raise InputError(
                    f"Client '{name}' has rows again in the places of those that request "
                    f"{entry['request']} forgot, so {dataset} looks like an old copy. Erase those "
                    "rows; if they are new ones, move them after the client's other rows."
                )
        # A copy with rows that came after the request cannot be from before it.
        last_enrolment = max((at for at, _ in membership.growth.get(name, ())), default=0)
        is_newer = (
            requests
            and name in grown
            and membership.enrolments[last_enrolment] > requests[-1]["round"]
        )
        if requests and not is_newer:
            doubt = (
                f"Client '{name}' has had rows forgotten (request {requests[-1]['request']}), and "
                f"the run has kept nothing by which to know them among its rows in {dataset}."
            )
            if accept_changes:
                log.warning(f"{doubt} They are taken to be gone.")
            elif name in grown:
                raise InputError(
                    f'{doubt} If the rows that it gains are new ones, "update --accept_changes" '
                    "adds them."
                )


def _accepting(
    membership: Membership, population: Population, changed: Collection[str]
) -> Membership:
    """The membership as though the changed clients had always had their present rows."""
    missing = [name for name in changed if name not in population.owners]
    twins = enrolment.look_alikes(missing, population.owners.keys() - membership.members.keys())
    if twins:
        raise InputError(
            f"Client {name_some(twins)} is missing from the data, which has "
            f"{name_some(twins.values())} instead. That may be one client spelt in two ways. "
            'Restore the id, or remove the client with "forget".'
        )
    if len(missing) == len(membership.members):
        raise InputError("The data has none of this run's clients. Point --dataset at their data.")
    return dataclasses.replace(
        membership,
        erasures=[_pruned(one, population) for one in membership.erasures],
        fingerprints=membership.fingerprints | population.fingerprints(changed),
        growth={name: own for name, own in membership.growth.items() if name not in changed},
    ).without(missing)


def _admitting(
    membership: Membership, population: Population, grown: dict[str, int], round: int
) -> tuple[Membership, list[str]]:
    """The membership with the new clients and the gained rows; and the new clients."""
    steps = {
        c: [*membership.growth.get(c, ()), [len(membership.enrolments), n]]
        for c, n in grown.items()
    }
    membership = dataclasses.replace(
        membership,
        fingerprints=membership.fingerprints | population.fingerprints(grown),
        growth=membership.growth | steps,
    )
    new = sorted(population.owners.keys() - membership.known)
    if new or grown:
        membership = membership.admitting(population.fingerprints(new), round)
    return membership, new


def _extended(run: Session, membership: Membership, changed: Collection[str]) -> Encoder:
    """Checks that the new and the changed rows fit the encoder, and extends it to the new."""
    population = run.population
    encoder = run.members.encoder
    if population.dataset.kind != encoder.kind:
        raise InputError(
            f"The data is now read as {population.dataset.kind}, and this run was trained on "
            f"{encoder.kind}. Point --dataset at data that is laid out as before."
        )
    latest = len(run.stored.membership.enrolments)
    remedy = "Leave those rows out, or start a new run."
    rows = population.rows_of(changed, "all")
    if len(membership.enrolments) > latest:
        training = population.added_by(latest, membership.members, "train")
        encoder.require_fit(population.dataset, training, remedy)
        encoder = encoder.extended(population.dataset, training)
        rows = np.concatenate([rows, population.added_by(latest, membership.members, "all")])
    if run.manifest.encoder_is_public:
        encoder.require_fit(population.dataset, rows, remedy)
    for warning in encoder.review(population.dataset, rows) if len(rows) else ():
        log.warning(warning)
    return encoder


def _with_rows_at_hand(run: Session, manifest: Manifest, has_work: bool) -> Manifest:
    """The manifest whose synthetic clients have lost the hashes of rows that the data lacks."""
    assert manifest.partition is not None
    stored = enrolment.read_partition(run.store, manifest.partition)
    present = run.population.dataset.row_hashes
    num_strays = np.sum(~np.isin(present, np.concatenate(list(stored.values()))))
    # After a purge, a leaver's rows belong to nobody either.
    if num_strays and not has_work and not any(entry["purged"] for entry in manifest.ledger):
        raise InputError(
            f"This run's clients are synthetic (--partition={manifest.config.data.partition}), so "
            "new rows belong to nobody. Only a run on data with client ids can gain rows."
        )
    if num_strays:
        log.warning(f"{num_strays:,} rows belong to no synthetic client, and are not trained on.")
    at_hand = {name: own[np.isin(own, present)] for name, own in stored.items()}
    if all(len(at_hand[name]) == len(own) for name, own in stored.items()):
        return manifest
    return manifest.replace(partition=enrolment.save_partition(run.store, at_hand))


def _pruned(erasure: Erasure, population: Population) -> Erasure:
    """The erasure without the hashes of rows that the user has erased since."""
    everything = population.after([])
    rows = {}
    for name, hashes in erasure.rows.items():
        words = population.dataset.row_hashes[everything.rows(name, "all")]
        left = sorted({f"{word:016x}" for word in words}.intersection(hashes))
        if left:
            rows[name] = left
    return erasure._replace(rows=rows)
