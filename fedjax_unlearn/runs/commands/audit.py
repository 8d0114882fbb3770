"""Audits a run: trains and caches the references, and hands their outputs to `audit`."""

import dataclasses
import hashlib
import itertools
import json
import logging
import time
from typing import Any

from fedjax_unlearn import hashing, hosts, outputs
from fedjax_unlearn.audit import report, verdict
from fedjax_unlearn.audit.result import Audit
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.errors import InputError, in_order, name_some
from fedjax_unlearn.evaluation import shadowing
from fedjax_unlearn.evaluation.scoreboard import Scoreboard, Trained, marks
from fedjax_unlearn.federated.federation import Step
from fedjax_unlearn.options import RemovalConfig
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.config import AuditConfig
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, ledger
from fedjax_unlearn.runs.storage.manifest import File, Roster
from fedjax_unlearn.unlearning import methods
from fedjax_unlearn.unlearning.forget_set import Participants, cost_of

log = logging.getLogger(__name__)

_BEFORE_TRAINING = -1


def audit(run: Session, config: AuditConfig) -> Audit:
    """Judges the forgetting so far, and writes the report into the run's folder."""
    manifest, seed = run.manifest, run.config.training_seed
    if not manifest.ledger:
        raise InputError(
            'Nobody has been forgotten yet. Use "forget", or try methods with "compare".'
        )
    enrolment.require_unaltered(manifest, run.population)
    gone, erased = _gone(run)
    board, references = run.federation.scoreboard_with(gone), _References(run)
    if not board.num_examples(run.federation, ["forgotten"]):
        raise InputError(
            "An audit needs the training rows that were forgotten, and the data no longer has "
            "them (or a purge has taken a synthetic partition). Point --dataset at an older copy."
        )
    if erased:
        log.warning(
            f"The rows of client {name_some(erased)} are gone, so the audit leaves them out."
        )

    seeds = [
        seed,
        *(hashing.hash_of("reference", seed, n) >> 32 for n in range(config.num_references)),
    ]
    retrained = [
        references.train({0: manifest.roster}, one, f"Retraining {n} of {len(seeds)}")
        for n, one in enumerate(seeds, 1)
    ]
    timeline = _timeline(run, gone)
    nothing: Trained
    if manifest.ledger[0]["round"] == manifest.round and "1" in manifest.snapshots:
        nothing = run.load(manifest.snapshots["1"])
    else:
        nothing = references.train(timeline, seed, "Training without any removal")
    models = {"model": run.trained, "nothing": nothing, "retrained": retrained[0]}
    found = [board.outputs(one) for one in (models["model"], nothing, *retrained)]
    judgement = verdict.judge(found[0], found[1], found[2:])

    judged: dict[str, Any] = {"findings": [one._asdict() for one in judgement.findings]}
    result = Audit(
        **judgement._asdict() | judged,
        exact=not ledger.approximate_requests(manifest),
        round=manifest.round,
        clients=in_order(gone.clients),
        not_audited=erased,
        requests=[
            {k: entry[k] for k in ("request", "round", "method", "exact")}
            for entry in manifest.ledger
        ],
        metrics={
            name: board.metrics(one) | board.closeness(one, nothing, retrained[0])
            for name, one in models.items()
        },
        cost={"model": _total_cost(run), "retrained": references.cost_of(0)},
        curve=_curve(run, board),
        strong=_strong(run, gone, timeline[_BEFORE_TRAINING], board, config.num_shadows)
        if config.strong
        else None,
    )
    for name, content in report.files(result).items() if hosts.is_writer() else ():
        with outputs.replacing(run.store.folder / name) as stream:
            stream.write(content.encode())
    references.drop_unused()
    return result


def _gone(run: Session) -> tuple[Forgotten, list[str]]:
    """What the requests took, as far as the data still has it, and the clients that it lacks."""
    before, manifest = run.population.after([]), run.manifest
    leavers = [name for name in manifest.forgotten if name in before.owners]
    trimmed = [
        name
        for name in manifest.roster.members
        if len(before.owners[name]) > len(run.population.owners[name])
    ]
    gone = Forgotten(before, run.population, [*leavers, *trimmed], leavers)
    return gone, in_order(set(manifest.forgotten) - set(leavers))


def _timeline(run: Session, gone: Forgotten) -> dict[int, Roster]:
    """The rosters of a run in which each request only took its examples out of later rounds."""
    manifest, rosters = run.manifest, {}
    joined = {name: at for entry in manifest.ledger for name, at in entry["intakes"].items()}
    members = manifest.roster.members | {name: joined[name] for name in gone.leavers}
    for start in {_BEFORE_TRAINING, *(entry["round"] for entry in manifest.ledger)}:
        made = [entry for entry in manifest.ledger if entry["round"] <= start]
        left = {name for entry in made for name in entry["clients"]}
        erasures = [erasure for erasure in manifest.roster.erasures if erasure.request <= len(made)]
        roster = dataclasses.replace(manifest.roster, members=members, erasures=erasures)
        rosters[start] = roster.without(list(left))
    return rosters


def _strong(
    run: Session, gone: Forgotten, everyone: Roster, board: Scoreboard, count: int
) -> dict[str, Any]:
    """Shadows forget all that the run has forgotten, with the settings of its last request."""
    entry = run.manifest.ledger[-1]
    is_named = entry["method"] in methods.METHODS or ":" in entry["method"]
    method = methods.build(entry["method"] if is_named else run.given("method"), entry["settings"])
    at_once = [
        dataclasses.replace(roster, intakes=[0], members=dict.fromkeys(roster.members, 0))
        for roster in (everyone, run.manifest.roster)
    ]
    before = run.setup.fit({0: at_once[0]})
    return shadowing.strong_audit(
        before,
        run.members(before.encoder, at_once[1]).forget_set(gone, joined=0),
        method,
        RemovalConfig(guard="none", noise_scale=(entry["noise"] or {}).get("scale")),
        board,
        seed=run.config.training_seed,
        rounds=entry["round"],
        num_shadows=count,
        progress=run.progress,
    )


def _total_cost(run: Session) -> dict[str, float]:
    costs = [entry["cost"] for entry in run.manifest.ledger]
    return {
        key: (max if key == "bytes_stored" else sum)(one[key] for one in costs) for key in costs[0]
    }


def _curve(run: Session, board: Scoreboard) -> list[dict[str, Any]]:
    """The run's own measures over its rounds, with a point on each side of a request."""
    manifest = run.manifest
    cuts = sorted({0, manifest.round, *(entry["round"] for entry in manifest.ledger[-3:])})
    rounds = [
        start + mark for start, stop in itertools.pairwise(cuts) for mark in marks(stop - start)
    ]
    snapshots = [
        manifest.snapshots.get(str(one["request"]))
        for one in ledger.approximate_requests(manifest)[-3:]
    ]
    before = [board.point(run.load(file)) for file in snapshots if file]
    return sorted(
        [*before, *board.curve(run.trained, run.history, rounds)], key=lambda point: point["round"]
    )


class _References:
    """Models trained from round 0, each stored as soon as it is done."""

    def __init__(self, run: Session) -> None:
        self._run, self._files = run, dict(run.manifest.references)
        self._used: list[str] = []

    def train(self, rosters: dict[int, Roster], seed: int, task: str) -> Trained:
        run = self._run
        everyone = rosters[min(rosters)]
        population = run.population.after(everyone.erasures)
        fingerprints = {name: population.fingerprint(name) for name in everyone.members}
        basis = [
            run.manifest.round,
            seed,
            fingerprints,
            {at: one.to_json() for at, one in rosters.items()},
        ]
        key = hashlib.sha256(json.dumps(basis, sort_keys=True).encode()).hexdigest()[:16]
        self._used.append(key)
        if key in self._files and run.store.is_sound(self._files[key]):
            return run.load(self._files[key])
        started, members = time.perf_counter(), run.setup.fit(rosters)
        work = Participants(members)

        def on_step(step: Step) -> None:
            work.count(step.sizes)
            run.progress(task, int(step.after.round), run.manifest.round)

        state = members.from_scratch(seed, run.manifest.round, on_step)
        cost = cost_of(started, work.example_gradients, work.messages, state.params)
        file = checkpoints.save_state(run.store, members.encoder, state, "references", cost=cost)
        self._commit(self._files | {key: file})
        return members, state

    def cost_of(self, index: int) -> dict[str, float]:
        return checkpoints.read_note(self._run.store, self._files[self._used[index]])["cost"]

    def drop_unused(self) -> None:
        self._commit({key: self._files[key] for key in self._used})

    def _commit(self, files: dict[str, File]) -> None:
        # From the stored manifest, since --dataset may name an older copy for this audit alone.
        self._run.store.commit(self._run.stored.replace(references=files))
        self._files = files
