"""Tries removal methods side by side on a stored run, and leaves the run as it was."""

import collections
import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import SEED
from fedjax_unlearn.evaluation.comparison import DEFAULT_METHODS, Comparison
from fedjax_unlearn.federated import History
from fedjax_unlearn.runs.commands.forget import plan
from fedjax_unlearn.runs.requests import Target
from fedjax_unlearn.runs.session import Session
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
    """Applies each method to the same request, and returns the JSON of `run` and `compare`.

    Args:
        run: The opened run.
        target: What the request takes away.
        names: The methods, or none for the usual set.
        continue_rounds: Rounds to train after each removal.
        seeds: If any, the clients are trained again with each seed, and compared for each.
        options: The noise, the guard and the methods' settings.
    """
    methods, config = plan(list(dict.fromkeys(names or DEFAULT_METHODS)), options)
    used = {key for method in methods for key in method.settings}
    for key in sorted(options.keys() - used - vars(config).keys()):
        log.warning(f"--{key} has no effect: its method is not among those compared.")

    def with_seed(seed: int | None) -> dict[str, Any]:
        forget_set = target.forget_set
        state = run.state
        history = run.history
        # After a request, the stored model is no plain training to set beside other seeds'.
        if seed is not None and (seed != run.config.training_seed or run.manifest.ledger):
            forget_set = forget_set._replace(retained=target.retained.federation)
            start = run.federation.init(seed)
            empty = History(run.history.kind, keep_shares=run.history.keep_shares)
            state, history = run.federation.train(start, run.manifest.round, empty)  # type: ignore[assignment]
        comparison = Comparison(forget_set, state, history, target.scoreboard(), run.progress)
        return {
            "dataset": run.config.data.dataset,
            "seed": run.config.job.seed if seed is None else seed,
            "clients": target.forgotten.leavers,
            "num_rows": len(target.rows),
            "classes": target.classes,
            "num_retained": len(target.retained.ids),
            "num_unknown": len(target.retained.membership.unknown),
            "rounds": run.manifest.round,
            "continue_rounds": continue_rounds,
            "results": comparison.results(methods, config, continue_rounds, named=bool(names)),
        }

    return over_seeds(seeds, with_seed) if seeds else with_seed(None)


def over_seeds(seeds: Sequence[object], study_fn: Callable[[int], Any]) -> dict[str, Any]:
    """Returns the first seed's study, with all the `studies` and each row's `spread` over them.

    Args:
        seeds: The values of `--seeds`.
        study_fn: Runs the study with one seed.
    """
    wrong = [one for one in seeds if not (str(one).isdecimal() and SEED.holds(int(str(one))))]
    if wrong:
        raise InputError(f"--seeds has {name_some(wrong)}; each must be {SEED.wording}.")
    numbers = list(dict.fromkeys(int(str(one)) for one in seeds))
    studies = [study_fn(seed) for seed in numbers]
    keys = ("method", "stage", "guard")
    rows = collections.defaultdict(list)
    for study in studies:
        seen = collections.Counter[tuple[str, ...]]()  # A method may be there with two settings.
        for result in study["results"]:
            label = tuple(result[key] for key in keys)
            seen[label] += 1
            rows[label, seen[label]].append(result["metrics"])
    spread = []
    for (label, _), found in rows.items():
        measures = dict.fromkeys(name for one in found for name in one)
        values = {m: [one[m] for one in found if one.get(m) is not None] for m in measures}
        means = {m: statistics.fmean(own) if own else None for m, own in values.items()}
        stds = {m: statistics.stdev(own) if own[1:] else None for m, own in values.items()}
        spread.append(dict(zip(keys, label, strict=True)) | {"mean": means, "std": stds})
    return studies[0] | {"seeds": numbers, "spread": spread, "studies": studies}
