"""Requests in sequence, the ledger, and purging."""

import json
import shutil

import numpy as np
import pytest

from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.runs.commands import forget
from tests import samples


def flat(arrays):
    return np.concatenate([np.float64(leaf).ravel() for leaf in arrays.values()])


def test_a_dry_run_predicts_the_model_and_changes_nothing(run):
    before = samples.contents(run.workdir)
    dry = run.forget(["a"], "residual", dry_run=True)
    assert samples.contents(run.workdir) == before
    assert dry["cost"]["example_gradients"] > 0
    assert run.forget(["a"], "residual")["hash_after"] == dry["hash_after"] != dry["hash_before"]


@pytest.mark.slow
def test_guards_add_up_and_hold_later_corrections_too(run, tmp_path):
    def change_by(step):
        before = flat(run.export())
        step()
        return flat(run.export()) - before

    first = change_by(lambda: run.forget(["a"], guard="direction"))
    samples.save_clients(tmp_path / "data.npz", "bcdef")
    between = change_by(lambda: run.train(9))
    second = change_by(lambda: run.forget(["b"], guard="direction"))
    after = change_by(lambda: run.train(12))
    for guarded, later in [(first, between), (first, second), (first, after), (second, after)]:
        # Parameters of order one round at 1e-7, and the changes are of order 1e-2.
        assert abs(guarded @ later) < 1e-4 * np.linalg.norm(guarded) * np.linalg.norm(later)
    lines = map(json.loads, (run.workdir / "metrics.jsonl").read_text().splitlines())
    assert [line["clients"] for line in lines] == [6] * 6 + [5] * 3 + [4] * 3


def test_the_guard_holds_the_leavers_outputs_still(run):
    run.forget(["a"], "drop", guard="ogd", ogd_variant="all", ogd_capacity=63, dry_run=True)
    study = run.compare(["a"], ["drop"], continue_rounds=5, guard="ogd", ogd_capacity=21)
    start, _, free, guarded = (one["metrics"]["forgotten_loss"] for one in study["results"])
    assert abs(guarded - start) < 0.1 * abs(free - start)


def test_full_history_removes_without_the_leavers_rows(run, tmp_path):
    full = samples.train(tmp_path / "full", tmp_path / "data.npz", history="full")
    run.forget(["a"], "residual", guard="direction")
    samples.save_clients(tmp_path / "data.npz", "bcdef")
    full.forget(["a"], "residual", guard="direction")
    # The same sums in another order, through fifty projections.
    np.testing.assert_allclose(flat(full.export()), flat(run.export()), atol=1e-4)


def test_only_epsilon_noise_cannot_be_repeated(run):
    def noised(**options):
        return run.forget(["a"], "noise", dry_run=True, **options)["hash_after"]

    private = {"epsilon": 1.0, "distance_bound": 0.01}
    assert noised(noise_scale=0.1) == noised(noise_scale=0.1)
    assert noised(**private) != noised(**private)
    assert noised(**private, noise_seed=1) == noised(**private, noise_seed=1)


def test_purge_deletes_what_the_receipt_lists(run):
    run.forget(["a"], guard="ogd")
    listed = {one["kind"]: one["paths"] for one in run.receipt()["requests"][0]["remains"]}
    assert set(listed) == {"model", "guard", "history", "shares", "metrics", "snapshots"}
    before, model = samples.contents(run.workdir), run.export()
    assert "residual" in run.purge(dry_run=True)["rules_out"][0]
    assert samples.contents(run.workdir) == before

    assert {one["kind"] for one in run.purge(drop_guard=False)["remains"]} == {"model", "guard"}
    left = {"/".join(path.parts[:2]) for path in samples.contents(run.workdir)}
    assert left == {"run.json", *listed["model"], *listed["guard"]}
    assert [one["kind"] for one in run.purge()["remains"]] == ["model"]
    samples.assert_same_model(run, model)


def test_after_a_purge_only_retraining_reaches_back(run):
    run.forget(["a"], "residual")
    run.purge()
    run.train(8)
    with pytest.raises(InputError, match=r"purged.*retrain"):
        run.forget(["b"], "residual")
    run.forget(["b"], "retrain")
    assert run.forget(["c"], "residual")["info"]["correction_norm"] > 0


def test_a_guard_expires_and_is_deleted(run, tmp_path):
    run.forget(["a"], "fedrecovery", fedrecovery_scale=3.0, guard="direction", guard_rounds=2)
    correction = flat(run.export()) - flat(run.export(at="before:1"))
    twin = Run.open(shutil.copytree(run.workdir, tmp_path / "twin"))
    overlaps, kept = [], []
    for rounds in (7, 8, 9):
        before = flat(run.export())
        run.train(rounds)
        step = flat(run.export()) - before
        overlaps.append(abs(step @ correction) / np.linalg.norm(step) / np.linalg.norm(correction))
        kept.append(len(list((run.workdir / "guards").iterdir())))
    assert max(overlaps[:2]) < 1e-4 < 1e-2 < overlaps[2] and kept == [1, 0, 0]
    twin.train(9)
    samples.assert_same_model(run, twin)


def test_the_default_says_what_it_chose_and_adds_no_guard(run, caplog):
    entry = run.forget(["a"], dry_run=True)
    assert (entry["method"], entry["estimated_error"]) == ("retrain", 0) and "budget" in entry[
        "why"
    ]
    entry = run.forget(["a"], "residual", residual_last_rounds=6, ogd_capacity=3)
    assert (entry["method"], entry["estimated_error"], entry["why"]) == ("residual", None, None)
    assert entry["guard"] == {"kind": "none"} and "--ogd_capacity has no effect" in caplog.text


def test_the_default_retrains_where_nothing_else_can_run(run, tmp_path):
    run.train(7, keep_shares=False)
    samples.save_clients(tmp_path / "data.npz", "bcdef")
    entry = run.forget(["a"], auto_budget=100.0)
    assert entry["exact"] and "missing" in entry["why"]


def test_a_request_scores_a_sample_of_many_retained_examples(run, monkeypatch):
    monkeypatch.setattr(forget, "_RETAINED_SCORED", 10)
    x, y = map(np.concatenate, zip(*map(samples.rows_of, "bcdef"), strict=True))
    rows = np.linspace(0, len(y) - 1, 10).astype(int)
    expected = -np.log(run.predict(x)[rows, y[rows]]).mean()
    found = run.forget(["a"], "drop", dry_run=True)["metrics"]["before"]["retained_loss"]
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_range_of_rows_includes_both_its_ends(run):
    assert run.forget(rows=["2-4", 9], method="drop", dry_run=True)["rows"] == [2, 3, 4, 9]
    for wrong in ("4-2", "0-99999999999"):
        with pytest.raises(InputError, match="a range goes upwards"):
            run.forget(rows=[wrong])
