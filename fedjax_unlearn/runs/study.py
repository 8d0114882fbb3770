"""The whole study, as a composition of `train` and `compare` with a data set's presets."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn import hashing
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.progress import Progress
from fedjax_unlearn.runs import comparison, enrolment, presets
from fedjax_unlearn.runs.config import PARTS, DataConfig
from fedjax_unlearn.runs.manifest import in_order
from fedjax_unlearn.runs.plans import RETRAIN
from fedjax_unlearn.runs.run import Run
from fedjax_unlearn.runs.store import Store

log = logging.getLogger(__name__)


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
    methods = None if methods is None else [RETRAIN, *methods]
    comparison.make_plans(methods, options)
    if clients and num_leavers is not None:
        raise InputError("Give --clients or --num_leavers, not both.")

    store = Store(workdir)
    if exists := store.holds_run():
        manifest = store.manifest()
        config, roster = manifest.config, manifest.roster
    else:
        population, roster = enrolment.enrol(training)
        config = population.config
    preset = presets.preset_for(config.data.dataset)
    leavers = [str(name) for name in clients or ()] or _choose(
        roster.members, config.data, config.job.seed, num_leavers, preset.num_leavers
    )
    enrolment.require_among(leavers, roster.members, "this run")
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
    """The clients that planted a backdoor; or else the first made-up clients, or a sample."""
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
