"""Forgetting some rows, or a whole class."""

import numpy as np
import pytest

from fedjax_unlearn.runs import InputError
from tests import samples


def without(rows, dropped):
    return {name: (x[~dropped(name, y)], y[~dropped(name, y)]) for name, (x, y) in rows.items()}


ROWS = {name: samples.rows_of(name) for name in "abcdef"}


def test_retraining_without_rows_is_exact_whether_or_not_they_are_erased(tmp_path):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    run = samples.train(tmp_path / "run", data, test_fraction=0.2)
    entry = run.forget(rows=[0, 3, 4], method="residual")
    assert (entry["clients"], entry["trimmed"], entry["rows"]) == ([], ["a"], [0, 3, 4])
    run.train(7)
    with pytest.raises(InputError, match="already forgotten"):
        run.forget(rows=[3])
    assert "hashes" in [one["kind"] for one in run.purge()["remains"]]

    left = without(ROWS, lambda name, y: np.isin(np.arange(len(y)), [0, 3, 4]) & (name == "a"))
    run.update(samples.save_clients(data, "", changed=left))
    assert "hashes" not in [one["kind"] for one in run.purge()["remains"]]
    run.forget(method="retrain")
    samples.assert_same_model(run, samples.train(tmp_path / "fresh", data, 7, test_fraction=0.2))


def test_a_class_goes_from_the_model_and_then_from_its_outputs(tmp_path):
    x, y = samples.rows_of("only class 2")
    rows = ROWS | {"g": (x[y == 2], y[y == 2])}
    run = samples.train(
        tmp_path / "run", samples.save_clients(tmp_path / "d.npz", "", changed=rows), 30
    )
    entry = run.forget(classes=[2], method="residual")
    assert entry["clients"] == ["g"]
    before, after = (entry["metrics"][when] for when in ("before", "after"))
    assert before["forgotten_accuracy"] > 0.6 and after["forgotten_accuracy"] < 0.1
    assert after["retained_accuracy"] > before["retained_accuracy"] - 0.03

    run.forget(method="retrain")
    never = samples.save_clients(tmp_path / "n.npz", "", changed=without(ROWS, lambda _, y: y == 2))
    samples.assert_same_model(run, samples.train(tmp_path / "fresh", never, 30))


@pytest.mark.parametrize(
    ("target", "match"),
    [
        ({"rows": [9999]}, "rows count from 0"),
        ({"rows": [-1]}, "rows count from 0"),
        ({"classes": [7]}, "class '7'"),
        ({"classes": [0, 1, 2]}, "every client"),
        ({"rows": [0], "method": "federaser"}, "whole clients"),
    ],
)
def test_bad_targets(run, target, match):
    with pytest.raises(InputError, match=match):
        run.forget(**target)
