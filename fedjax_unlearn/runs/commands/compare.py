"""`compare` on a stored run; and the whole study, which first trains one with presets."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn import hashing
from fedjax_unlearn.errors import InputError, in_order, require_among
from fedjax_unlearn.evaluation.comparison import DEFAULT_METHODS, Comparison
from fedjax_unlearn.progress import Progress
from fedjax_unlearn.runs import presets
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.erasures import Target
from fedjax_unlearn.runs.commands.forget import plan
from fedjax_unlearn.runs.config import PARTS, DataConfig
from fedjax_unlearn.runs.run import Run, in_flags
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.unlearning import Method

log = logging.getLogger(__name__)


def compare(
    run: Session,
    target: Target,
    names: Sequence[Method | str],
    continue_rounds: int,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The JSON of `run` and `compare`."""
    methods, config = plan(list(dict.fromkeys(names or DEFAULT_METHODS)), options)
    comparison = Comparison(
        target.forget_set, run.state, run.history, target.scoreboard(), run.progress
    )
    return {
        "dataset": run.config.data.dataset,
        "seed": run.config.job.seed,
        "clients": target.forgotten.leavers,
        "num_rows": len(target.rows),
        "classes": target.classes,
        "num_retained": len(target.retained.ids),
        "num_unknown": len(target.retained.roster.unknown),
        "rounds": run.manifest.round,
        "continue_rounds": continue_rounds,
        "results": comparison.results(methods, config, continue_rounds, named=bool(names)),
    }


@enrolment.reading_once()
def study(
    workdir: Path,
    *,
    clients: Sequence[object] | None = None,
    num_leavers: int | None = None,
    methods: Sequence[str] | None = None,
    continue_rounds: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Trains a run in `workdir`, and compares ways of forgetting some of its clients.

    The run is left trained, with nobody forgotten. `options` are those of training and of a
    removal. Retraining is always among the methods.
    """
    names = {field.name for part in PARTS for field in dataclasses.fields(part)}
    training = {key: options.pop(key) for key in names & options.keys()}
    methods = None if methods is None else ["retrain", *methods]
    with in_flags():
        plan(methods or DEFAULT_METHODS, options)
    if clients and num_leavers is not None:
        raise InputError("Give --clients or --num_leavers, not both.")

    store = Store(workdir)
    if exists := store.holds_run():
        manifest = store.manifest()
        config, roster = manifest.config, manifest.roster
    else:
        config, _, roster = enrolment.enrol(training)
    preset = presets.preset_for(config.data.dataset)
    leavers = [str(name) for name in clients or ()] or _choose(
        roster.members, config.data, config.job.seed, num_leavers, preset.num_leavers
    )
    require_among(leavers, roster.members, "this run")
    if preset.backdoor and not exists:
        training.setdefault("backdoor_clients", leavers)
    if methods is None or "fedrecovery" in methods:
        scale = options.setdefault("fedrecovery_scale", preset.fedrecovery_scale)
        log.info(f"FedRecovery runs with --fedrecovery_scale={scale:g}; as published it is 1.")

    run = (
        Run.open(workdir, progress=progress)
        if exists
        else Run.create(workdir, progress=progress, **training)
    )
    run.train(**training)
    rounds = preset.continue_rounds if continue_rounds is None else continue_rounds
    return run.compare(leavers, methods, continue_rounds=rounds, **options)


def _choose(
    members: Mapping[str, int], data: DataConfig, seed: int, count: int | None, default: int
) -> list[str]:
    """The clients that planted a backdoor; or else the first synthetic clients, or a sample."""
    if count is None and (planters := [name for name in data.backdoor_clients if name in members]):
        return planters
    count = min(default, max(1, len(members) // 2)) if count is None else count
    if not 0 < count < len(members):
        raise InputError(
            f"--num_leavers is {count}; it must be at least 1, and leave some of the "
            f"{len(members):,} clients."
        )
    if data.partition == "natural":
        return hashing.lowest(members, count, "leavers", seed)
    return in_order(members)[:count]
