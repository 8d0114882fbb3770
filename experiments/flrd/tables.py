"""The FLRD studies as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from experiments.flrd.studies import METHODS, TABLE, Point, Result


def table(study: str, runs: dict[Point, Result]) -> str:
    """A study's accuracies at the last round, in per cent, and AUROCs for finding the noise."""
    if study == "table":
        return _main_table(runs)
    groups = defaultdict(list)
    for point, result in runs.items():
        groups[point._replace(seed=0)].append(result)
    rows = [
        [p.dataset, p.noise, p.num_validation, p.removed, p.method, _accuracy(own), _auroc(own)]
        for p, own in groups.items()
    ]
    header = [study, "Noise", "Validation", "Removed", "Selection", "Accuracy", "AUROC"]
    return _markdown(header, rows)


def _main_table(runs: dict[Point, Result]) -> str:
    def of(setting: tuple[str, str], method: str) -> list[Result]:
        return [result for point, result in runs.items() if point[:3] == (*setting, method)]

    rows = []
    for setting, title in TABLE.items():
        plain, oracle = (_last(of(setting, method)).mean() for method in ("none", "oracle"))
        for method in METHODS:
            own = of(setting, method)
            noisy = "auroc" in own[0]
            share = f"{(_last(own).mean() - plain) / (oracle - plain):.0%}" if noisy else ""
            kept = f"{np.mean([result['kept'] for result in own]):.0%}"
            aurocs = _auroc(own), _auroc(own, "loss_auroc")
            rows.append([title, f"`{method}`", _accuracy(own), share, *aurocs, kept])
            title = ""
    header = ["Setting", "Selection", "Accuracy", "Of oracle's gain", "AUROC", "By loss", "Kept"]
    return _markdown(header, rows)


def _last(results: Sequence[Result]) -> np.ndarray:
    return np.array([result["accuracies"][-1] for result in results])


def _accuracy(results: Sequence[Result]) -> str:
    values = _last(results)
    return f"{values.mean():.2f}" + (f" ± {values.std(ddof=1):.2f}" if len(values) > 1 else "")


def _auroc(results: Sequence[Result], name: str = "auroc") -> str:
    return f"{np.mean([result[name] for result in results]):.3f}" if name in results[0] else ""


def _markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
