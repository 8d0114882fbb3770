"""Tables of a sweep, against NumPy's means and spreads."""

import csv

import numpy as np
import pytest

from launch import grid, sweep

RATES, METHODS = ("2", "10"), ("retrain", "reset_rows")
LOSSES = np.random.default_rng(0).uniform(size=(2, 3, 2))


def save(bench, axes, results):
    points = sweep.plan(bench.sweep, grid.specify(["fake"], ["run"], axes), ())
    for point, result in zip(points, results, strict=True):
        point.save()
        if result is not None:
            point.record_result(result)
    return points


def rows(bench, *flags):
    assert bench.look("gather", "--format=csv", *flags) == 0, bench.err
    return list(csv.DictReader(bench.out.splitlines()))


@pytest.fixture
def study(bench):
    def result(losses):
        entries = [
            {"method": method, "stage": "forgotten", "guard": "none"}
            | {"metrics": {"retained_loss": loss, "seconds": 1}}
            for method, loss in zip(METHODS, losses.tolist(), strict=True)
        ]
        return {"results": entries}

    save(bench, {"client_lr": RATES, "seed": "012"}, map(result, LOSSES.reshape(6, 2)))


@pytest.mark.parametrize(("spread", "scale"), [("std", 1), ("sem", np.sqrt(3))])
def test_means_and_spreads_are_over_seeds(bench, study, spread, scale):
    table = rows(bench, f"--spread={spread}")
    labels = [(row["client_lr"], row["method"], row["n"]) for row in table]
    assert labels == [(rate, method, "3") for rate in RATES for method in METHODS]
    for name, expected in {"mean": LOSSES.mean(1), spread: LOSSES.std(1, ddof=1) / scale}.items():
        actual = [float(row[f"retained_loss_{name}"]) for row in table]
        np.testing.assert_allclose(actual, expected.ravel(), rtol=1e-12)


def test_rows_axes_and_measures_can_be_chosen(bench, study):
    (row,) = rows(bench, "--over=seed,client_lr", "--where=method=retrain", "--metrics=all")
    assert float(row["retained_loss_mean"]) == pytest.approx(LOSSES[..., 0].mean())
    assert (row["n"], row["seconds_mean"]) == ("6", "1.0")


def test_each_methods_cost_is_shown_beside_the_main_measures(bench):
    def result(seconds):
        row = {"method": "retrain", "guard": "none", "metrics": {"accuracy": 1, "other": 0}}
        cost = {"seconds": seconds, "example_gradients": 10}
        return {"results": [row | {"stage": "trained"}, row | {"stage": "forgotten", "cost": cost}]}

    save(bench, {"seed": "01"}, map(result, (1, 3)))
    trained, forgotten = rows(bench)
    assert trained["cost.seconds_mean"] == "" and "other_mean" not in trained
    assert forgotten["cost.seconds_mean"] == "2.0"
    assert forgotten["cost.example_gradients_mean"] == "10.0"


def test_missing_values_and_unfinished_points_are_counted_and_never_averaged(bench):
    results = [{"gap": 1, "a": {"b": 4}}, {"gap": None, "a": {"b": 6}}, {"gap": np.nan}, None]
    save(bench, {"seed": "0123"}, results)
    assert bench.look("gather", "--digits=1") == 0
    assert bench.out.splitlines() == [
        "n        gap              a.b",
        "-  ---------  ---------------",
        "3  1.0 (n=1)  5.0 ± 1.4 (n=2)",
    ]
    assert "left out: 'seed=3'" in bench.err


def test_latex_is_escaped(bench):
    save(bench, {"data_dir": ["[a]&b%\\"], "seed": "01"}, [{"x_y": -1}, {"x_y": -3}])
    assert bench.look("gather", "--format=latex", "--digits=2") == 0
    assert bench.out.splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"data\_dir & n & x\_y \\",
        r"\midrule",
        r"{[}a]\&b\%\textbackslash{} & 2 & $-2.00 \pm 1.41$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize(
    ("flag", "choice"),
    [
        ("--metrics=los", "'retained_loss'"),
        ("--over=method", "'client_lr'"),
        ("--where=stag=forgotten", "'stage'"),
        ("--where=method=retrian", "'retrain'"),
    ],
)
def test_an_unknown_name_gets_the_known_ones(bench, study, flag, choice):
    assert bench.look("gather", flag) == 1 and choice in bench.err


def test_no_sweep_no_result_and_a_damaged_result_are_each_named(bench):
    assert bench.look("gather") == 1 and "holds no sweep" in bench.err
    (point,) = save(bench, {}, [None])
    assert bench.look("gather") == 1 and "is finished" in bench.err
    (point.folder / "result.json").write_text("{")
    assert bench.look("gather") == 1 and "result.json is damaged" in bench.err
