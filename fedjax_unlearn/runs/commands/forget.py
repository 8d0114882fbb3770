"""Honours a request: removes clients from a run on disk, and enters that in the ledger."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optax

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import InputError, in_order, name_some
from fedjax_unlearn._internal.options import RemovalConfig, take_options
from fedjax_unlearn.audit import receipts as pages
from fedjax_unlearn.data.population import Forgotten
from fedjax_unlearn.runs.commands.references import References
from fedjax_unlearn.runs.requests import Target
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import checkpoints
from fedjax_unlearn.runs.storage.manifest import Manifest
from fedjax_unlearn.runs.storage.metrics import Journal
from fedjax_unlearn.unlearning import Method, Policy, Removal, methods
from fedjax_unlearn.unlearning.forget import remove

log = logging.getLogger(__name__)

# Scoring every retained example, twice, could take half as long as the removal. Each token of a
# text counts as an example.
_RETAINED_SCORED = 4096


def plan(
    names: Sequence[Method | Policy | str], options: Mapping[str, Any]
) -> tuple[list[Method | Policy], RemovalConfig]:
    """Makes the methods, and sorts the options into their settings, the noise and the guard.

    Args:
        names: The methods, or their names.
        options: The flags of `forget`, by name.
    """
    settings = dict(options)
    config = take_options(RemovalConfig, settings)
    chosen = [methods.build(name, settings) for name in names]
    known = [*methods.METHODS, *(name for name in names if isinstance(name, str))]
    flags = {one.flag for name in known for one in methods.settings_of(name).values()}
    unknown = sorted(settings.keys() - flags)
    if unknown:
        raise InputError(f"No method has the setting {name_some(unknown)}.")
    return chosen, config


def forget(
    run: Session,
    target: Target,
    name: Method | Policy | str | None,
    options: Mapping[str, Any],
    dry_run: bool,
    why: str | None = None,
) -> dict[str, Any]:
    """Removes the target from the model, and commits the result with its ledger entry.

    Args:
        run: The opened run.
        target: What the request takes away.
        name: The method, or `None` for the default policy.
        options: The noise, the guard and the method's settings.
        dry_run: Whether to write nothing.
        why: The reason for the method, if the caller has chosen it.

    Returns:
        The entry, with the `metrics` before and after, which the ledger omits.
    """
    (method,), config = plan([name or "auto"], options)
    journal = Journal(run.store, run.manifest, run.manifest.round, afresh=True)
    references = References(run)
    if isinstance(method, Method) and method.exact and not target.forget_set.ids:
        method = references.adoption(journal) or method
    removal: Any = remove(
        target.forget_set,
        run.state,
        run.history,
        method,
        config,
        rewrite=not dry_run,
        progress=run.progress,
        on_step=(lambda step: None) if dry_run else journal.add,
    )
    removal = removal._replace(why=why or removal.why)
    _comment(removal, options.keys() - method.settings.keys())
    entry = _entry(run, target, removal)
    num_scored = _RETAINED_SCORED // run.members.encoder.length or 1
    board = target.scoreboard().sampling("retained", num_scored)
    effect = {
        "before": board.metrics(run.trained),
        "after": board.metrics((removal.federation, removal.state)),
    }
    if not dry_run:
        manifest = _written(run, target, removal, entry)
        # The models of the last audit hold only while the same clients train.
        manifest = manifest.replace(references={} if target.forget_set.ids else references.named())
        if removal.method.exact:
            journal.commit(manifest)
        else:
            run.store.commit(manifest)
    return entry | {"dry_run": dry_run, "metrics": effect}


def _written(run: Session, target: Target, removal: Any, entry: dict[str, Any]) -> Manifest:
    """Writes the new state and guard, and returns the manifest that names them."""
    number = entry["request"]
    is_exact = removal.method.exact
    encoder = removal.federation.backend.encoder
    manifest = removal.history.named_in(run.manifest)
    guards = {} if is_exact else dict(manifest.guards)
    if removal.guard["kind"] != "none":
        constraint, _ = removal.federation.guards.constraints[number]
        guards[str(number)] = checkpoints.save_guard(run.store, number, constraint)
    if manifest.fits_task:
        data = dataclasses.replace(run.config.data, task=encoder.task)
        manifest = manifest.replace(config=run.config._replace(data=data))
    if is_exact or encoder == target.retained.refitted().encoder.padded_like(encoder):
        manifest = manifest.replace(encoder_as_of=number)
    return manifest.replace(
        membership=target.retained.membership,
        checkpoint=checkpoints.save_state(run.store, encoder, removal.state),
        guards=guards,
        machines=[entry["machine"]] if is_exact else manifest.machines,
        snapshots=manifest.snapshots | {str(number): manifest.checkpoint},
        ledger=(*manifest.ledger, entry),
    )


def _refitted(run: Session, removal: Any) -> list[str]:
    """Lists, and warns of, what the model reads differently without the forgotten rows."""
    before = run.members.encoder
    after = removal.federation.backend.encoder
    changes = after.changes_from(before)
    start = run.setup.start
    if removal.method.exact and start.arrays and after != before:
        unfit = set(start.fresh(removal.federation.model)) - set(start.fresh(run.federation.model))
        if unfit:
            changes.append(f"the starting weights no longer fit {name_some(sorted(unfit))}")
    if changes:
        log.warning(f"Without what is forgotten, {'; '.join(changes)}.")
    return changes


def _entry(run: Session, target: Target, removal: Removal) -> dict[str, Any]:
    leavers = target.forgotten.leavers
    details = ("why", "estimated_error", "noise", "guard", "info", "cost", "reads_data")
    return {
        "request": len(removal.history.requests),
        "time": pages.now(),
        "clients": leavers,
        "rows": target.rows,
        "classes": target.classes,
        "trimmed": in_order(set(target.forgotten.clients) - set(leavers)),
        "places": _places(target.forgotten) if target.rows else {},
        "intakes": {name: run.manifest.membership.members[name] for name in leavers},
        "method": removal.method.name,
        "settings": dict(removal.method.settings),
        **removal.history.requests[-1]._asdict(),
        **{key: getattr(removal, key) for key in details},
        "hash_before": checkpoints.model_hash(run.state.params, run.state.stats),
        "hash_after": checkpoints.model_hash(removal.state.params, removal.state.stats),
        "purged": None,
        "machine": hosts.describe_machine(),
        "refitted": _refitted(run, removal),
    }


def _places(forgotten: Forgotten) -> dict[str, list[int]]:
    """Where the forgotten rows stood among their clients' rows, which gives an old copy away."""
    before, after = forgotten.before, forgotten.after
    return {
        name: np.flatnonzero(~np.isin(before.rows(name, "all"), after.rows(name, "all"))).tolist()
        for name in forgotten.clients
        if name not in forgotten.leavers
    }


def _comment(removal: Removal, given: set[str]) -> None:
    """Warns where a removal does less than its name or its flags suggest."""
    name = removal.method.name
    guard = removal.guard
    guards = removal.federation.guards
    is_unchanged = removal.method.leaves == "unchanged"
    if removal.info["correction_norm"] == 0 and not removal.noise and not is_unchanged:
        log.warning(f"--method={name} has left the parameters as they were.")
    if removal.federation.recipe.noise_multiplier and removal.reads_data:
        log.warning(f"--method={name} reads data without noise, so no finite ε holds any more.")
    error = removal.info.get("replay_error")
    if error is not None:
        log.info(
            f"The history is compact or from other hardware. Replayed updates are {error:.2%} off "
            "their stored norms."
        )
    # What is neither the method's setting nor a removal's option is another method's setting.
    idle = given - {field.name for field in dataclasses.fields(RemovalConfig)}
    idle |= {key for key in given if key.split("_")[0] in {"ogd", "penalty"} - {guard["kind"]}}
    idle |= set() if removal.noise else given & {"beta", "noise_seed"}
    for key in sorted(idle | (given & {"guard_rounds"} if guard["kind"] == "none" else set())):
        log.warning(f"--{key} has no effect with --method={name} and --guard={guard['kind']}.")
    if guard.get("examples_dropped"):
        log.info(
            f"The guard is full at {guard['capacity']} directions: it protects "
            f"{guard['examples']:,} of the leavers' examples and drops "
            f"{guard['examples_dropped']:,}. --ogd_capacity sets the limit."
        )
    guarded = guards.num_directions(int(removal.state.round)) if guards else 0
    size = optax.tree.size(removal.state.params)
    if guarded > size / 2:
        log.warning(
            f"The guards now hold about {guarded:,} of the model's {size:,} directions, which "
            'leaves training little room. "forget --method=retrain" makes them needless.'
        )
