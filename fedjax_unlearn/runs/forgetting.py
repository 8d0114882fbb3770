"""Honours a request: removes clients from a run on disk, and enters that in the ledger."""

import logging
from typing import Any

import optax

from fedjax_unlearn.errors import InputError
from fedjax_unlearn.runs import checkpoints, guard_files, ledger, plans, removals
from fedjax_unlearn.runs.departure import Departure, Target
from fedjax_unlearn.runs.evaluation import Evaluator, flat_metrics
from fedjax_unlearn.runs.journal import Journal
from fedjax_unlearn.runs.loaded import LoadedRun, save_state
from fedjax_unlearn.runs.manifest import Manifest, in_order
from fedjax_unlearn.runs.plans import Plan
from fedjax_unlearn.runs.removals import Outcome
from fedjax_unlearn.runs.replay import Replay

log = logging.getLogger(__name__)


def forget(run: LoadedRun, target: Target, plan: Plan, dry_run: bool) -> dict[str, Any]:
    """Returns the ledger's entry, with the metrics before and after, which the ledger omits."""
    departure = Departure(run, target)
    plans.check(plan, departure)
    manifest, journal = run.manifest.replace(roster=departure.roster), None
    if plan.method is None:
        _check_retrain(manifest, departure, plan)
        manifest = manifest.replace(history=(), history_start=0, guards={}, metrics=None)
        journal = None if dry_run else Journal(run.store, manifest)
        outcome = removals.retrain(departure, journal)
        manifest = journal.written(manifest) if journal else manifest
    else:
        history = Replay(departure, amend=not dry_run)
        outcome = removals.remove(departure, plan, history)
        manifest = manifest.replace(history=history.amended_history(plan.method.rebuilds))
        _comment(run, plan, outcome)

    entry = _entry(run, departure, plan, outcome) | {
        "rows": sorted({int(str(r)) for r in target.rows})
    }
    gone = departure.gone if departure.has_rows else None
    models = {"before": (run.engine, run.state), "after": (outcome.engine, outcome.state)}
    effect = {
        when: flat_metrics(
            Evaluator(engine, departure.gone.after, departure.roster, gone).scores(state)
        )
        for when, (engine, state) in models.items()
    }
    if not dry_run:
        run.store.commit(_with_request(run, manifest, entry, outcome))
        if journal:
            journal.committed()
    return entry | {"dry_run": dry_run, "metrics": effect}


def _check_retrain(manifest: Manifest, departure: Departure, plan: Plan) -> None:
    if not departure.gone.clients and not manifest.ledger:
        raise InputError("Nobody has been forgotten yet. Name the clients with --clients.")
    config = plan.config
    if config.noise_scale or config.epsilon or config.guard not in (None, "none"):
        raise InputError("--method=retrain is exact, and takes no noise or guard. Leave them out.")


def _entry(run: LoadedRun, departure: Departure, plan: Plan, outcome: Outcome) -> dict[str, Any]:
    return {
        "request": departure.number,
        "time": ledger.now(),
        "clients": departure.ids,
        "classes": departure.strike.classes if departure.strike else [],
        "trimmed": in_order(set(departure.gone.clients) - set(departure.ids)),
        "intakes": {name: run.manifest.roster.members[name] for name in departure.ids},
        "round": run.manifest.round,
        "method": plan.name,
        "exact": plan.method is None,
        **outcome.details,
        "rebuilt": plan.method is None or plan.method.rebuilds,
        "optimizer_reset": plan.method is not None and not plan.method.keeps_state,
        "hash_before": checkpoints.model_hash(run.state.params, run.state.stats),
        "hash_after": checkpoints.model_hash(outcome.state.params, outcome.state.stats),
        "purged": None,
    }


def _with_request(
    run: LoadedRun, manifest: Manifest, entry: dict[str, Any], outcome: Outcome
) -> Manifest:
    """Writes the outcome, and returns the manifest that names it."""
    number, pieces = entry["request"], dict(manifest.guards)
    if outcome.piece is not None:
        pieces[str(number)] = guard_files.save_piece(run.store, number, outcome.piece)
    return manifest.replace(
        checkpoint=save_state(run.store, outcome.engine, outcome.state),
        guards=pieces,
        snapshots=manifest.snapshots | {str(number): manifest.checkpoint},
        ledger=(*manifest.ledger, entry),
    )


def _comment(run: LoadedRun, plan: Plan, outcome: Outcome) -> None:
    """Says where a removal does less than its name suggests."""
    details, guard = outcome.details, outcome.details["guard"]
    if not details["info"]["correction_norm"] and not details["noise"] and plan.name != "drop":
        log.warning(f"--method={plan.name} has left the parameters as they were.")
    if guard.get("examples_dropped"):
        log.info(
            f"The guard is full at {guard['capacity']} directions: it protects "
            f"{guard['examples']:,} of the leavers' examples and drops "
            f"{guard['examples_dropped']:,}. --ogd_capacity sets the limit."
        )
    guarded = run.guard.rank + guard.get("examples", 0)
    if guarded > (size := optax.tree.size(outcome.state.params)) / 2:
        log.warning(
            f"The guards now hold about {guarded:,} of the model's {size:,} directions, which "
            'leaves training little room. "forget --method=retrain" makes them needless.'
        )
