"""`compare` on a stored run; and the whole study, which first trains one with presets."""

import collections
import dataclasses
import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError, in_order, name_some, require_among
from fedjax_unlearn._internal.options import SEED
from fedjax_unlearn._internal.progress import Progress
from fedjax_unlearn.evaluation.comparison import DEFAULT_METHODS, Comparison
from fedjax_unlearn.federated import History
from fedjax_unlearn.runs import presets
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.runs.clients.erasures import Target
from fedjax_unlearn.runs.commands.forget import plan
from fedjax_unlearn.runs.config import PARTS, DataConfig, as_named
from fedjax_unlearn.runs.run import in_flags, start_or_resume
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage import manifest as manifests
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.unlearning import Method, Policy

log = logging.getLogger(__name__)


def compare(
    run: Session,
    target: Target,
    names: Sequence[Method | Policy | str],
    continue_rounds: int,
    seeds: Sequence[object],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """The JSON of `run` and `compare`."""
    methods, config = plan(list(dict.fromkeys(names or DEFAULT_METHODS)), options)
    used = {key for method in methods for key in method.settings}
    for key in sorted(options.keys() - used - vars(config).keys()):
        log.warning(f"--{key} has no effect: its method is not among those compared.")

    def with_seed(seed: int | None) -> dict[str, Any]:
        forget_set, state, history = target.forget_set, run.state, run.history
        # After a request, the stored model is no plain training to set beside other seeds'.
        if seed is not None and (seed != run.config.training_seed or run.manifest.ledger):
            forget_set = forget_set._replace(retained=target.retained.federation)
            start, empty = run.federation.init(seed), History(run.history.kind)
            state, history = run.federation.train(start, run.manifest.round, empty)  # type: ignore[assignment]
        comparison = Comparison(forget_set, state, history, target.scoreboard(), run.progress)
        return {
            "dataset": run.config.data.dataset,
            "seed": run.config.job.seed if seed is None else seed,
            "clients": target.forgotten.leavers,
            "num_rows": len(target.rows),
            "classes": target.classes,
            "num_retained": len(target.retained.ids),
            "num_unknown": len(target.retained.roster.unknown),
            "rounds": run.manifest.round,
            "continue_rounds": continue_rounds,
            "results": comparison.results(methods, config, continue_rounds, named=bool(names)),
        }

    return _over_seeds(seeds, with_seed) if seeds else with_seed(None)


def _over_seeds(seeds: Sequence[object], study_fn: Callable[[int], Any]) -> dict[str, Any]:
    """The first seed's study, with all the `studies` and each row's `spread` over them."""
    if wrong := [one for one in seeds if not (str(one).isdecimal() and SEED.holds(int(str(one))))]:
        raise InputError(f"--seeds has {name_some(wrong)}; each must be {SEED.wording}.")
    numbers = list(dict.fromkeys(int(str(one)) for one in seeds))
    studies = [study_fn(seed) for seed in numbers]
    keys, rows = ("method", "stage", "guard"), collections.defaultdict(list)
    for study in studies:
        seen = collections.Counter[tuple[str, ...]]()  # A method may be there with two settings.
        for result in study["results"]:
            seen[label := tuple(result[key] for key in keys)] += 1
            rows[label, seen[label]].append(result["metrics"])
    spread = []
    for (label, _), found in rows.items():
        measures = dict.fromkeys(name for one in found for name in one)
        values = {m: [one[m] for one in found if one.get(m) is not None] for m in measures}
        means = {m: statistics.fmean(own) if own else None for m, own in values.items()}
        stds = {m: statistics.stdev(own) if own[1:] else None for m, own in values.items()}
        spread.append(dict(zip(keys, label, strict=True)) | {"mean": means, "std": stds})
    return studies[0] | {"seeds": numbers, "spread": spread, "studies": studies}


@enrolment.reading_once()
def study(workdir: Path, seeds: Sequence[object] = (), **options: Any) -> dict[str, Any]:
    """The whole study; or one for each of the `seeds`, in folders within `workdir`."""
    if not seeds:
        return _study(workdir, **options)
    if "seed" in options:
        raise InputError("Give --seed or --seeds, not both.")
    if (workdir / manifests.NAME).exists():
        raise InputError(f'{workdir} holds one run. Give another --workdir, or use "compare".')
    return _over_seeds(seeds, lambda seed: _study(workdir / f"seed-{seed}", seed=seed, **options))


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
    leavers = [str(name) for name in as_named(clients or (), roster.members)] or _choose(
        roster.members, config.data, config.job.seed, num_leavers, preset.num_leavers
    )
    require_among(leavers, roster.members, "this run")
    if preset.backdoor and not exists:
        training.setdefault("backdoor_clients", leavers)
    if methods is None or "fedrecovery" in methods:
        scale = options.setdefault("fedrecovery_scale", preset.fedrecovery_scale)
        log.info(f"FedRecovery runs with --fedrecovery_scale={scale:g}; as published it is 1.")

    run, _ = start_or_resume(workdir, progress, training)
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
