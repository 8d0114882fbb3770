"""FLRD's control, in which the server fine-tunes on its validation set and nothing is selected."""

from pathlib import Path

import numpy as np
import pytest

from experiments import recording
from experiments.flrd import studies
from experiments.flrd.__main__ import read_results
from experiments.flrd.data import make_federation
from experiments.flrd.training import FineTuning, train


@pytest.mark.slow
def test_fine_tuning_on_clean_labels_undoes_swaps_that_fedavg_learns():
    federation = make_federation(Path(), "iris", "swap:0.9", 15, seed=0)
    plain, last, each = (
        train("iris", federation, None, 0, 3, tuning=tuning)
        for tuning in (None, FineTuning(False, 1), FineTuning(True, 1))
    )
    assert plain.accuracies[-1] < 30 and min(last.accuracies[-1], each.accuracies[-1]) > 70
    assert last.accuracies[0] == each.accuracies[0]
    assert not np.array_equal(last.losses, each.losses)
    np.testing.assert_allclose(each.kept, 1)


def test_the_controls_rate_is_the_best_on_seeds_that_are_not_reported():
    done = read_results(recording.RESULTS / "flrd.jsonl")
    tuning = {point: done[point] for point in studies.study_points("tuning", [0, 1, 2])}
    assert not {point.seed for point in tuning} & {0, 1, 2}
    for point in studies.study_points("table", [0]):
        if point.method in studies.FINE_TUNED:
            tries = [p for p in tuning if p[:2] == point[:2] and p.method.startswith(point.method)]
            best = max(tries, key=lambda one: tuning[one]["accuracies"][-1])
            assert best.method == f"{point.method}:{studies.best_rate(point, tuning)}"
