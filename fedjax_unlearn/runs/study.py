"""The whole study: trains a run with a data set's preset, and compares ways of forgetting."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError, in_order, require_among
from fedjax_unlearn._internal.progress import Progress
from fedjax_unlearn.evaluation.comparison import DEFAULT_METHODS
from fedjax_unlearn.runs import presets
from fedjax_unlearn.runs.arguments import in_flags
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.commands.compare import over_seeds
from fedjax_unlearn.runs.commands.forget import plan
from fedjax_unlearn.runs.config import PARTS, DataConfig, as_named
from fedjax_unlearn.runs.run import start_or_resume
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage.store import Store

log = logging.getLogger(__name__)


@enrolment.reading_once()
def study(workdir: Path, seeds: Sequence[object] = (), **options: Any) -> dict[str, Any]:
    """Runs the whole study, and leaves a trained run in which nobody has been forgotten.

    Args:
        workdir: The run's folder.
        seeds: If any, there is a study for each seed, in a folder within `workdir`.
        **options: The flags of `run`: those of training and of a removal, and `clients`,
            `num_leavers`, `methods` and `continue_rounds`.
    """
    if not seeds:
        return _study(workdir, **options)
    if "seed" in options:
        raise InputError("Give --seed or --seeds, not both.")
    if (workdir / manifests.NAME).exists():
        raise InputError(f'{workdir} holds one run. Give another --workdir, or use "compare".')
    return over_seeds(seeds, lambda seed: _study(workdir / f"seed-{seed}", seed=seed, **options))


def _study(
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
        chosen, _ = plan(methods or DEFAULT_METHODS, options)
    if clients and num_leavers is not None:
        raise InputError("Give --clients or --num_leavers, not both.")

    store = Store(workdir)
    exists = store.holds_run()
    if exists:
        manifest = store.manifest()
        config, membership = manifest.config, manifest.membership
    else:
        config, _, membership = enrolment.enrol(training)
    preset = presets.preset_for(config.data.dataset)
    leavers = [str(name) for name in as_named(clients or (), membership.members)] or _choose(
        membership.members, config.data, config.job.seed, num_leavers, preset.num_leavers
    )
    require_among(leavers, membership.members, "this run")
    if preset.backdoor and not exists:
        training.setdefault("backdoor_clients", leavers)
    for flag, value in preset.method_options.items():
        if flag not in options and any(flag in method.settings for method in chosen):
            options[flag] = value
            log.info(f"This data set's preset has --{flag}={value:g}, in place of the default.")

    run, _ = start_or_resume(workdir, progress, training)
    rounds = preset.continue_rounds if continue_rounds is None else continue_rounds
    return run.compare(leavers, methods, continue_rounds=rounds, **options)


def _choose(
    members: Mapping[str, int], data: DataConfig, seed: int, count: int | None, default: int
) -> list[str]:
    """The clients that planted a backdoor; or else the first synthetic clients, or a sample."""
    planters = [name for name in data.backdoor_clients if name in members]
    if count is None and planters:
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
