"""Audits a run: hands the outputs of its references to `audit`, and records the verdicts."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedjax_unlearn import __version__, hosts, outputs
from fedjax_unlearn.audit import paired, report, verdict
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.audit.result import Audit, Judgement
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.errors import InputError, in_order, name_some
from fedjax_unlearn.evaluation import shadowing
from fedjax_unlearn.evaluation.scoreboard import Scoreboard, Trained, marks
from fedjax_unlearn.options import RemovalConfig
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.commands import texts
from fedjax_unlearn.runs.commands.references import BEFORE_TRAINING, References
from fedjax_unlearn.runs.config import AuditConfig
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, ledger
from fedjax_unlearn.runs.storage.manifest import Roster
from fedjax_unlearn.unlearning import methods

log = logging.getLogger(__name__)


def audit(run: Session, config: AuditConfig) -> Audit:
    """Judges the forgetting so far, enters the verdicts in the ledger, and writes the report."""
    manifest = run.manifest
    if not manifest.ledger:
        raise InputError(
            'Nobody has been forgotten yet. Use "forget", or try methods with "compare".'
        )
    enrolment.require_unaltered(manifest, run.population)
    gone, erased = _gone(run)
    board, references = run.federation.scoreboard_with(gone), References(run, gone.leavers)
    if not board.num_examples(run.federation, ["forgotten"]):
        raise InputError(
            "An audit needs the training rows that were forgotten, and the data no longer has "
            "them (or a purge has taken a synthetic partition). Point --dataset at an older copy."
        )
    if erased:
        log.warning(
            f"The rows of client {name_some(erased)} are gone, so the audit leaves them out."
        )
    # The shadows come first, since they may need a method that has to be given again.
    everyone = references.timeline()[BEFORE_TRAINING]
    strong = _strong(run, gone, everyone, board, config.num_shadows) if config.strong else None

    retrained = references.retrained()
    models = {"model": run.trained, "nothing": references.nothing(), "retrained": retrained}
    judgement = _judge(run, config, gone, board, references, models)
    text, further = (
        texts.evidence(models, gone, board) if run.population.dataset.is_text else (None, {})
    )
    result = Audit(
        **judgement.to_json(),
        exact=not ledger.approximate_requests(manifest),
        round=manifest.round,
        clients=in_order(gone.clients),
        not_audited=erased,
        requests=[
            {k: entry[k] for k in ("request", "round", "method", "exact")}
            for entry in manifest.ledger
        ],
        metrics={
            name: board.metrics(one)
            | further.get(name, {})
            | board.closeness(one, models["nothing"], retrained)
            | {"attack_auc": judgement.attack[name]["auc"] if judgement.attack else None}
            for name, one in models.items()
        },
        cost={"model": _total_cost(run), "retrained": references.cost_of_retraining()},
        curve=_curve(run, board),
        strong=strong,
        text=text,
        trainings=references.trainings + 3 * config.num_shadows * config.strong,
        time=ledger.now(),
        version=__version__,
        model_hash=checkpoints.model_hash(run.state.params, run.state.stats),
        **ledger.training_facts(manifest),
    )
    # From the stored manifest, since --dataset may name an older copy for this audit alone.
    run.store.commit(ledger.audited(run.stored, result).replace(references=references.named()))
    for name, content in report.files(result).items() if hosts.is_writer() else ():
        with outputs.replacing(run.store.folder / name) as stream:
            stream.write(content.encode())
    return result


def _judge(
    run: Session,
    config: AuditConfig,
    gone: Forgotten,
    board: Scoreboard,
    references: References,
    models: Mapping[str, Trained],
) -> Judgement:
    """Judges without the floor first, since a leaver that passes without it passes with it."""
    model, nothing, retrained = (board.outputs(one) for one in models.values())
    others = [board.outputs(references.other_seed(n)) for n in range(config.num_references)]
    owners = {}
    for group, use in (("forgotten", "train"), ("forgotten_held_out", "test")):
        sample = gone.sample(use, run.federation.encoder)
        owners[group] = np.array(sample.clients)[sample.owners]
    baselines = _baselines(run, config, gone, board, references)

    def judge(shaken: Mapping[str, Outputs] | None) -> Judgement:
        return verdict.judge_models(
            paired.by_group(model, nothing, retrained, shaken, others),
            owners,
            exact=set(gone.clients) - baselines.keys(),
            planters=run.config.data.backdoor_clients,
            baselines=baselines,
        )

    judgement, needs_floor = judge(None), config.floor
    if needs_floor is None:
        is_cheap = references.nothing_is_at_hand or len(run.manifest.ledger) > 1
        needs_floor = references.has_floor or (judgement.verdict != "forgotten" and is_cheap)
        if not needs_floor and judgement.verdict != "forgotten":
            log.info("The floor would take a third training, and was taken as 0. --floor adds it.")
    if needs_floor:
        return judge(board.outputs(references.shaken()))
    return judgement


def _baselines(
    run: Session, config: AuditConfig, gone: Forgotten, board: Scoreboard, references: References
) -> dict[str, Outputs]:
    """Doing nothing, for each client that no retraining has removed.

    It holds as few other leavers as can be had, or their removal would pass for this one's.
    """

    def outputs_of(model: Trained) -> Outputs:
        return board.outputs(model, ["forgotten"])["forgotten"]

    requests, baselines = ledger.approximate_requests(run.manifest), dict[str, Outputs]()
    if not requests:
        return baselines
    shared, now = outputs_of(references.nothing(requests[0]["request"])), outputs_of(run.trained)
    for at, entry in enumerate(requests):
        # For a leaver that was only dropped, the model is doing nothing, until it is rebuilt.
        is_moved = ledger.moved_the_model(entry) or any(one["rebuilt"] for one in requests[at:])
        for client in set(ledger.clients_of(entry)).intersection(gone.clients):
            if config.leave_one_in and client in gone.leavers:
                baselines[client] = outputs_of(references.with_only(client))
            elif is_moved and baselines.get(client) is not now:
                baselines[client] = shared
            else:
                baselines[client] = now
    return baselines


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


def _strong(
    run: Session, gone: Forgotten, everyone: Roster, board: Scoreboard, count: int
) -> dict[str, Any]:
    """Shadows forget all that the run has forgotten, with the settings of its last request."""
    entry = run.manifest.ledger[-1]
    is_named = entry["method"] in methods.METHODS or ":" in entry["method"]
    method = methods.build(entry["method"] if is_named else run.given("method"), entry["settings"])
    at_once = [
        dataclasses.replace(
            roster, intakes=[0] * len(roster.intakes), members=dict.fromkeys(roster.members, 0)
        )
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
