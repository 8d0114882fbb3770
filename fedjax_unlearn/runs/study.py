"""The whole study: trains a run with a data set's preset, and compares ways of forgetting."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hashing, hosts
from fedjax_unlearn._internal.errors import InputError, in_order, require_among
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn.evaluation.comparison import DEFAULT_METHODS
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.runs import presets
from fedjax_unlearn.runs.arguments import in_flags
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.commands import trace
from fedjax_unlearn.runs.commands.compare import over_seeds
from fedjax_unlearn.runs.commands.forget import plan
from fedjax_unlearn.runs.config import PARTS, DataConfig, as_named
from fedjax_unlearn.runs.run import Run, start_or_resume
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage.store import Store

log = logging.getLogger(__name__)

_NUM_TRACED = 5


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
        return _study(workdir, story=not hosts.are_several(), **options)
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
    story: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Trains a run in `workdir`, and compares ways of forgetting some of its clients.

    The run is left trained, with nobody forgotten. `options` are those of training and of a
    removal. Retraining is always among the methods. With `story`, a run whose preset has one
    also tells it, unless the user has picked the leavers or the methods.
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
    result = run.compare(leavers, methods, continue_rounds=rounds, **options)
    is_told = story and preset.story and not (clients or num_leavers or methods)
    return result | {"story": _story(workdir, leavers, rounds, progress)} if is_told else result


def _story(
    workdir: Path, planters: Sequence[str], rounds: int, progress: Progress | None
) -> dict[str, Any] | None:
    """On a copy of the run: traces a few triggered inputs, forgets, audits, and trains on.

    It is `None` if the backdoor has not taken hold.
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(workdir, Path(folder) / "run")
        session = Session(Store(copy), progress or silent, {}, {})
        members, state = session.members, session.state
        held_out = members.population.held_out("test", members.ids, members.encoder)
        backdoor = members.population.backdoor
        right, triggered = (
            held_out.labels[held_out.labels != backdoor.label],
            backdoor.probes(held_out),
        )
        outputs, _ = evaluate(members.model, state.params, state.stats, *triggered)
        bad = np.flatnonzero(outputs.argmax(1) == backdoor.label)[:_NUM_TRACED]
        if len(bad) < _NUM_TRACED:
            return None
        suspects = trace.ranking(session, triggered.inputs[bad], right[bad])["suspects"]
        told = {
            "inputs": len(bad),
            "label": backdoor.label,
            "planters": planters,
            "suspects": suspects,
        }
        if not suspects:
            return told
        run = Run.open(copy, progress=progress)
        request = run.forget(suspects)
        verdict = run.audit().verdict
        run.train(session.manifest.round + rounds)
        session = Session(Store(copy), silent, {}, {})
        later = session.members.scoreboard.metrics(session.trained)
    effect = request["metrics"] | {"later": later}
    return told | {
        "method": request["method"],
        "rounds": request["cost"]["rounds"],
        "verdict": verdict,
        "backdoor_success": {when: own["backdoor_success"] for when, own in effect.items()},
    }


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
