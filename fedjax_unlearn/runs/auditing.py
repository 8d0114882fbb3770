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
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.runs import checkpoints, ledger, retraining, shadowing
from fedjax_unlearn.runs.config import AuditConfig
from fedjax_unlearn.runs.loaded import LoadedRun, save_state
from fedjax_unlearn.runs.manifest import File, Roster, in_order
from fedjax_unlearn.runs.population import Gone
from fedjax_unlearn.runs.scoreboard import Scoreboard, Trained, marks

log = logging.getLogger(__name__)

_BEFORE_TRAINING = -1


def audit(run: LoadedRun, config: AuditConfig) -> Audit:
    """Judges the forgetting so far, and writes the report into the run's folder."""
    manifest, seed = run.manifest, run.config.training_seed
    if not manifest.ledger:
        raise InputError(
            'Nobody has been forgotten yet. Use "forget", or try methods with "compare".'
        )
    run.population.require_unaltered(manifest.roster)
    gone, erased = _gone(run)
    board, references = Scoreboard(run.population, manifest.roster, gone), _References(run)
    if not board.evaluator(run.engine).num_examples(["forgotten"]):
        raise InputError(
            "An audit needs the training rows that were forgotten, and the data no longer has "
            "them (or a purge has taken a made-up partition). Point --dataset at an older copy."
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
    if manifest.ledger[0]["round"] == manifest.round and "1" in manifest.snapshots:
        nothing = run.load_state(manifest.snapshots["1"])
    else:
        nothing = references.train(timeline, seed, "Training without any removal")
    models = {"model": (run.engine, run.state), "nothing": nothing, "retrained": retrained[0]}
    found = [board.outputs(*one) for one in (models["model"], nothing, *retrained)]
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
            name: board.metrics(*one) | board.closeness(one, nothing, retrained[0])
            for name, one in models.items()
        },
        cost={"model": _total_cost(run), "retrained": references.cost_of(0)},
        curve=_curve(run, board),
        strong=shadowing.strong_audit(run, gone, timeline[_BEFORE_TRAINING], config)
        if config.strong
        else None,
    )
    for name, content in report.files(result).items() if hosts.is_writer() else ():
        with outputs.replacing(run.store.folder / name) as stream:
            stream.write(content.encode())
    references.drop_unused()
    return result


def _gone(run: LoadedRun) -> tuple[Gone, list[str]]:
    """What the requests took, as far as the data still has it, and the clients that it lacks."""
    before, manifest = run.population.after([]), run.manifest
    leavers = [name for name in manifest.forgotten if name in before.owners]
    trimmed = [
        name
        for name in manifest.roster.members
        if len(before.owners[name]) > len(run.population.owners[name])
    ]
    gone = Gone(before, run.population, [*leavers, *trimmed], leavers)
    return gone, in_order(set(manifest.forgotten) - set(leavers))


def _timeline(run: LoadedRun, gone: Gone) -> dict[int, Roster]:
    """The rosters of a run in which each request only took its examples out of later rounds."""
    manifest, rosters = run.manifest, {}
    joined = {name: at for entry in manifest.ledger for name, at in entry["intakes"].items()}
    members = manifest.roster.members | {name: joined[name] for name in gone.leavers}
    for start in {_BEFORE_TRAINING, *(entry["round"] for entry in manifest.ledger)}:
        made = [entry for entry in manifest.ledger if entry["round"] <= start]
        left = {name for entry in made for name in entry["clients"]}
        strikes = [strike for strike in manifest.roster.strikes if strike.request <= len(made)]
        roster = dataclasses.replace(manifest.roster, members=members, strikes=strikes)
        rosters[start] = roster.without(list(left))
    return rosters


def _total_cost(run: LoadedRun) -> dict[str, float]:
    costs = [entry["cost"] for entry in run.manifest.ledger]
    return {
        key: (max if key == "bytes_stored" else sum)(one[key] for one in costs) for key in costs[0]
    }


def _curve(run: LoadedRun, board: Scoreboard) -> list[dict[str, Any]]:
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
    before = [board.point(*run.load_state(file)) for file in snapshots if file]
    return sorted([*before, *board.curve(run, rounds)], key=lambda point: point["round"])


class _References:
    """Models trained from round 0, each stored as soon as it is done."""

    def __init__(self, run: LoadedRun) -> None:
        self._run, self._files = run, dict(run.manifest.references)
        self._used: list[str] = []

    def train(self, rosters: dict[int, Roster], seed: int, task: str) -> Trained:
        run = self._run
        everyone = rosters[min(rosters)]
        population = run.population.after(everyone.strikes)
        fingerprints = {name: population.fingerprint(name) for name in everyone.members}
        basis = [
            run.manifest.round,
            seed,
            fingerprints,
            {at: vars(one) for at, one in rosters.items()},
        ]
        key = hashlib.sha256(json.dumps(basis, sort_keys=True).encode()).hexdigest()[:16]
        self._used.append(key)
        if key in self._files and run.store.is_sound(self._files[key]):
            return run.load_state(self._files[key])
        started = time.perf_counter()
        engine, state, work = retraining.retrain(run, rosters, seed=seed, task=task)
        cost = work.cost(time.perf_counter() - started, state.params)
        self._commit(
            self._files | {key: save_state(run.store, engine, state, "references", cost=cost)}
        )
        return engine, state

    def cost_of(self, index: int) -> dict[str, float]:
        return checkpoints.read_note(self._run.store, self._files[self._used[index]])["cost"]

    def drop_unused(self) -> None:
        self._commit({key: self._files[key] for key in self._used})

    def _commit(self, files: dict[str, File]) -> None:
        # From the stored manifest, since --dataset may name an older copy for this audit alone.
        self._run.store.commit(self._run.stored.replace(references=files))
        self._files = files
