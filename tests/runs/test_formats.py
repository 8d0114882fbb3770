"""Runs that earlier releases stored. The fixtures are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.clients import enrolment
from tests import samples

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.slow
def test_format_1_opens_continues_and_forgets(tmp_path, monkeypatch):
    """The run has four rounds on the clients a to e, of which a was forgotten after two."""
    run = Run.open(shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run"))
    data = FIXTURES / "format-1" / "data.npz"
    status = run.status()
    assert (status["round"], status["clients"], status["forgotten"]) == (4, list("bcde"), ["a"])
    assert run.receipt()["requests"][0]["guard"]["kind"] == "ogd"
    expected = json.loads((FIXTURES / "format-1" / "later.json").read_text())
    assert run.export(at="before:1").keys() == expected.keys()

    # The same cohorts, held-out rows, batches and guard as when it was stored.
    run.train(6, dataset=data)
    for path, leaf in run.export().items():
        np.testing.assert_allclose(leaf, expected[path], atol=1e-5)
    # Replay refuses unless it finds the stored updates again.
    assert run.forget(["b"], "residual")["info"]["correction_norm"] > 0
    assert run.forget(["c"], "retrain")["exact"]
    run.train(7)
    options = {k: v for k, v in status["config"].items() if k not in ("dataset", "rounds")}
    options["exclude_clients"] = list("abc")
    monkeypatch.setattr(enrolment, "READING", 1)  # A new run would hold out other rows.
    samples.assert_same_model(run, samples.train(tmp_path / "fresh", data, 7, **options))


@pytest.mark.parametrize(
    "name", ["guarded", pytest.param("flrd", marks=pytest.mark.slow), "table", "ratings"]
)
def test_format_1_predicts_trains_and_forgets_as_its_release_did(tmp_path, name):
    """Runs with a guard and momentum, with FLRD and a full history, on a table, and on ratings."""
    folder = shutil.copytree(FIXTURES / f"format-1-{name}", tmp_path / name)
    run, (data,) = Run.open(folder / "run"), folder.glob("data*")
    expected = json.loads((folder / "expected.json").read_text())
    inputs = {"table": data, "ratings": {"user": [1, 2, 3, 4], "item": [99, 1, 2, 3]}}.get(name)
    inputs = inputs or np.load(data)["x"][::12]

    def assert_predicts(when):
        # Other versions of XLA round differently, through a few rounds.
        found = run.predict(inputs, dataset=data)
        np.testing.assert_allclose(found, expected[when], rtol=1e-4, atol=1e-5)

    assert_predicts("now")
    run.train(run.status()["round"] + 2, dataset=data)
    assert_predicts("trained")
    first, second = (
        run.status()["clients"][:2] if name == "guarded" else run.status()["clients"][1:3]
    )
    run.forget([first], "fedrecovery", fedrecovery_scale=3.0, guard="none")
    assert_predicts("forgotten")
    entry = run.forget([second], "residual")
    assert entry["hash_after"] != entry["hash_before"]


@pytest.mark.slow
def test_format_3_predicts_and_forgets_by_its_shares_without_the_leavers_rows(tmp_path):
    """The run has 24 rounds on the clients a to f, of which a was forgotten after 20."""
    folder = shutil.copytree(FIXTURES / "format-3", tmp_path / "format-3")
    run, data = Run.open(folder / "run"), folder / "data"
    expected, x = json.loads((folder / "expected.json").read_text()), samples.rows_of("b")[0]
    trained = run.predict(x)
    np.testing.assert_allclose(trained, expected, rtol=1e-4, atol=1e-5)
    (data / "b.npz").unlink()
    assert run.forget(["b"], dataset=data)["method"] == "secant"
    ours = run.predict(x)
    run.forget([], "retrain", dataset=data)
    goal = run.predict(x)
    assert np.linalg.norm(ours - goal) < 0.3 * np.linalg.norm(trained - goal)
