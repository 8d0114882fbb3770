"""Audits a run: hands the outputs of its references to `audit`, and records the verdicts."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedjax_unlearn import __version__
from fedjax_unlearn._internal import hosts, outputs
from fedjax_unlearn._internal.errors import InputError, in_order
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.audit import paired, report, verdict
from fedjax_unlearn.audit import receipts as pages
from fedjax_unlearn.audit.metrics import Outputs
from fedjax_unlearn.audit.result import Audit, Judgement
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.evaluation import shadowing
from fedjax_unlearn.evaluation.scoreboard import Scoreboard, Trained, marks
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.commands.references import BEFORE_TRAINING, References
from fedjax_unlearn.runs.config import AuditConfig
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints, ledger, receipts
from fedjax_unlearn.runs.storage.manifest import Membership
from fedjax_unlearn.unlearning import Method, methods

log = logging.getLogger(__name__)


def audit(run: Session, config: AuditConfig) -> Audit:
    """Judges the forgetting so far, enters the verdicts in the ledger, and writes the report.

    Args:
        run: The opened run.
        config: How many models to train.
    """
    manifest = run.manifest
    if not manifest.ledger:
        raise InputError(
            'Nobody has been forgotten yet. Use "forget", or try methods with "compare".'
        )
    enrolment.require_unaltered(manifest, run.population)
    gone = _gone(run)
    board = run.members.scoreboard_with(gone)
    references = References(run, gone)
    has_rows = bool(board.num_examples(run.federation, ["forgotten"]))
    strong = None
    if config.strong:
        if not has_rows:
            raise InputError(
                "--strong needs the training rows that were forgotten, and the data no longer has "
                "them. Leave it out, or point --dataset at an older copy."
            )
        # The shadows come first, since they may need a method that has to be given again.
        everyone = references.timeline()[BEFORE_TRAINING]
        strong = _strong(run, gone, everyone, board, config.num_shadows)

    retrained = references.retrained()
    nothing = references.nothing() if has_rows else references.nothing_without_rows()
    models = {"model": run.trained, "nothing": nothing or retrained, "retrained": retrained}
    judgement, not_audited = _Trial(run, config, gone, board, references, models).judge()
    text = None
    further = dict[str, dict[str, Any]]()
    if has_rows:
        text, further = run.members.encoder.evidence(run.setup.options, models, gone, board)
    metrics = {
        name: board.metrics(one)
        | further.get(name, {})
        | board.closeness(one, models["nothing"], retrained)
        | {"attack_auc": judgement.attack[name]["auc"] if judgement.attack else None}
        for name, one in models.items()
        if nothing or name != "nothing"
    }
    facts = judgement.to_json()
    if nothing is None:
        facts["findings"] = [one | {"nothing": None} for one in judgement.findings]
    result = Audit(
        **facts,
        exact=not ledger.approximate_requests(manifest),
        round=manifest.round,
        clients=list(judgement.per_client),
        not_audited=not_audited,
        requests=[
            {k: entry[k] for k in ("request", "round", "method", "exact")}
            for entry in manifest.ledger
        ],
        metrics=metrics,
        cost={"model": _total_cost(run), "retrained": references.cost_of_retraining()},
        curve=_curve(run, board),
        strong=strong,
        text=text,
        trainings=references.trainings + 3 * config.num_shadows * config.strong,
        time=pages.now(),
        version=__version__,
        model_hash=checkpoints.model_hash(run.state.params, run.state.stats),
        **receipts.training_facts(manifest),
    )
    # From the stored manifest, since --dataset may name an older copy for this audit alone.
    audited = ledger.audited(run.stored, result, gone.clients)
    run.store.commit(audited.replace(references=references.named()))
    for name, content in report.files(result).items() if hosts.is_writer() else ():
        with outputs.replacing(run.store.folder / name) as stream:
            stream.write(content.encode())
    return result


class _Trial:
    """Judges with as few trainings as the verdicts allow.

    A leaver that passes without the floor passes with it. A leaver that fails beside the model
    with all the leavers in it needs no model of its own.
    """

    def __init__(
        self,
        run: Session,
        config: AuditConfig,
        gone: Forgotten,
        board: Scoreboard,
        references: References,
        models: Mapping[str, Trained],
    ) -> None:
        self._run = run
        self._config = config
        self._board = board
        self._references = references
        self._outputs = [board.outputs(one) for one in models.values()]
        self._others = [
            board.outputs(references.other_seed(n)) for n in range(config.num_references)
        ]
        self._owners = {}
        for group, use in (("forgotten", "train"), ("forgotten_held_out", "test")):
            sample = gone.sample(use, run.members.encoder)
            self._owners[group] = np.array(sample.clients, str)[sample.owners]
        self._present = set(self._owners["forgotten"].tolist())
        self._requests = ledger.approximate_requests(run.manifest)
        self._everyone = {name for one in run.manifest.ledger for name in ledger.clients_of(one)}
        self._approximate = {name for one in self._requests for name in ledger.clients_of(one)}
        # For a leaver that was only dropped, the model is the unchanged model, until it is rebuilt.
        self._dropped = {
            name
            for at, entry in enumerate(self._requests)
            if not ledger.moved_the_model(entry)
            and not any(one["rebuilt"] for one in self._requests[at:])
            for name in ledger.clients_of(entry)
        }

    def judge(self) -> tuple[Judgement, list[str]]:
        """The judgement, and the clients that keep an earlier verdict."""
        baselines = self._baselines()
        absent = self._absent()
        config, references = self._config, self._references
        # The removal of one leaver moves the predictions on the others' rows too.
        is_shared = sum(map(_num_subjects, self._requests)) > 1
        unproven = baselines.keys() - self._dropped if is_shared else set()
        if config.leave_one_in is False:
            unproven = set()
        model, nothing, retrained = self._outputs
        perturbed = None
        kept = list[str]()
        while True:
            judgement = verdict.judge_models(
                paired.by_group(model, nothing, retrained, perturbed, self._others),
                self._owners,
                exact=self._everyone - self._approximate,
                planters=self._run.config.data.backdoor_clients,
                baselines=baselines,
                absent=absent,
            )
            verdicts = {name: own["verdict"] for name, own in judgement.per_client.items()}
            due = {
                name for name in unproven if config.leave_one_in or verdicts[name] == "forgotten"
            }
            unclear = [name for name in absent if verdicts[name] == "inconclusive"]
            unclear = [name for name in unclear if self._was_audited(name)]
            if due:
                baselines |= {
                    c: self._on("forgotten", references.with_only(c)) for c in sorted(due)
                }
                unproven -= due
            elif 0 < len(unclear) < len(verdicts):
                kept += unclear
                absent = {name: one for name, one in absent.items() if name not in unclear}
            elif perturbed is None and self._needs_floor(judgement):
                perturbed = self._board.outputs(references.perturbed())
            else:
                return judgement, in_order(kept)

    def _needs_floor(self, judgement: Judgement) -> bool:
        if self._config.floor is not None:
            return self._config.floor
        references = self._references
        if references.has_floor or judgement.verdict == "forgotten":
            return references.has_floor
        if (
            references.nothing_is_at_hand
            or references.trainings > 2
            or self._run.manifest.ledger[1:]
        ):
            return True
        log.info("The floor would take a third training, and was taken as 0. --floor adds it.")
        return False

    def _baselines(self) -> dict[str, Outputs]:
        """The unchanged model's outputs, for each leaver whose rows no retraining has removed."""
        clients = self._approximate & self._present
        if not clients:
            return {}
        shared = self._on("forgotten", self._references.nothing(self._requests[0]["request"]))
        now = self._outputs[0]["forgotten"]
        return {name: now if name in self._dropped else shared for name in clients}

    def _absent(self) -> dict[str, verdict.Absent]:
        """The unchanged model on the inputs that remain, for each leaver whose rows are gone."""
        now, nothing, _ = self._outputs
        group = verdict.remaining_group(now)
        absent = {}
        assert group is not None
        last = self._requests[-1] if self._requests else None
        first = self._references.first_with_snapshot()
        for entry in self._run.manifest.ledger:
            for name in set(ledger.clients_of(entry)) - self._present:
                if name in self._dropped:
                    absent[name] = verdict.Absent(now[group])
                elif first is None or entry["request"] < first:
                    absent[name] = verdict.Absent(None)
                elif entry is last and _num_subjects(entry) == 1:
                    before = self._references.nothing(entry["request"])
                    absent[name] = verdict.Absent(self._on(group, before))
                else:
                    is_in = first == 1 or not self._present
                    absent[name] = verdict.Absent(nothing[group] if is_in else None, False)
        return absent

    def _was_audited(self, client: str) -> bool:
        requests = [one for one in self._run.manifest.ledger if client in ledger.clients_of(one)]
        return client in requests[-1].get("audits", {})

    def _on(self, group: str, model: Trained) -> Outputs:
        return self._board.outputs(model, [group])[group]


def _num_subjects(entry: Mapping[str, Any]) -> int:
    """How many verdicts of a request could hide each other. Classes are judged as a whole."""
    return 1 if entry["classes"] else len(ledger.clients_of(entry))


def _gone(run: Session) -> Forgotten:
    """The examples that the requests took away, as far as the data still has them."""
    before = run.population.after([])
    manifest = run.manifest
    leavers = [name for name in manifest.forgotten if name in before.owners]
    trimmed = [
        name
        for name in manifest.membership.members
        if len(before.owners[name]) > len(run.population.owners[name])
    ]
    return Forgotten(before, run.population, [*leavers, *trimmed], leavers)


def _strong(
    run: Session, gone: Forgotten, everyone: Membership, board: Scoreboard, count: int
) -> dict[str, Any]:
    """Trains shadow runs, which forget all that this run has, by its last request's method."""
    entry = run.manifest.ledger[-1]
    is_named = entry["method"] in methods.METHODS or ":" in entry["method"]
    method = methods.build(entry["method"] if is_named else run.given("method"), entry["settings"])
    at_once = [
        dataclasses.replace(
            membership,
            enrolments=[0] * len(membership.enrolments),
            members=dict.fromkeys(membership.members, 0),
        )
        for membership in (everyone, run.manifest.membership)
    ]
    assert isinstance(method, Method)
    before = run.setup.fit(at_once[0])
    return shadowing.strong_audit(
        before.federation,
        before.under(at_once[1]).forget_set(gone, joined=0),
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
