"""The audit on real runs: it can say yes, no, too much, and that it cannot tell."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from fedjax_unlearn import __version__, federated, unlearning
from fedjax_unlearn._internal import trees
from fedjax_unlearn.federated import Federation
from fedjax_unlearn.runs import InputError, Run
from tests import samples

LEAVER = "<script>alert(1)</script>"
OPTIONS = {"hidden": (64,), "batch_size": 20, "client_lr": 0.2, "test_fraction": 0.5}


def rows(seed, size, random_labels=False):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=size)
    x = rng.normal(size=(size, 40)) + (0 if random_labels else 5) * np.eye(40)[y]
    return np.float32(x), y


@pytest.fixture(scope="module")
def memorising(tmp_path_factory):
    """A run that has learnt one client's random labels by heart."""
    folder = tmp_path_factory.mktemp("memorising")
    clients = {str(i): rows(i, 160) for i in range(4)} | {LEAVER: rows(9, 160, True)}
    data = samples.save_clients(folder / "data.npz", "", changed=clients)
    return samples.train(folder / "run", data, 60, **OPTIONS)


@pytest.fixture
def copy(memorising, tmp_path):
    return Run.open(shutil.copytree(memorising.workdir, tmp_path / "copy"))


@pytest.mark.slow
def test_dropping_a_memorised_client_is_not_forgetting(copy, monkeypatch):
    copy.forget([LEAVER], "drop")
    copy.train(62)
    audit = copy.audit()
    assert (audit.verdict, audit.exact) == ("not_forgotten", False)
    assert (audit.gap_closed, audit.distance_ratio, audit.trainings) == (0, 1, 2)
    assert audit.floor < 0.1
    assert audit.attack["model"]["auc"] > 0.8
    assert abs(audit.attack["retrained"]["auc"] - 0.5) < 3 * audit.attack["auc_error"]

    page = (copy.workdir / "report.html").read_text()
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and "http" not in page.split("base64")[0].replace("http-equiv", "")
    )
    assert all(text in page for text in (audit.model_hash, audit.time[:10], __version__))
    assert json.loads((copy.workdir / "report.json").read_text())["verdict"] == "not_forgotten"
    latex = (copy.workdir / "report.tex").read_text()
    assert latex.count("\\hline") == 3 and latex.count("%") == latex.count("\\%") > 0
    monkeypatch.setattr(Federation, "rounds", None)
    assert dataclasses.replace(copy.audit(), time=audit.time, trainings=2) == audit
    copy.purge()
    assert not [*copy.workdir.glob("report.[ct]*"), *copy.workdir.glob("references/*")]
    kept = json.loads((copy.workdir / "report.json").read_text())
    (own,), page = kept["per_client"].values(), (copy.workdir / "report.html").read_text()
    assert (own["verdict"], own["distance_ratio"]) == ("not_forgotten", audit.distance_ratio)
    assert audit.model_hash in page and "<script" not in page and "base64" not in page
    assert "loss" not in json.dumps(kept)


@pytest.mark.slow
def test_a_retraining_is_forgotten_and_other_seeds_give_the_spread(copy):
    entry = copy.forget([LEAVER], "retrain", audit=True)
    keys = ("verdict", "exact", "gap_closed", "distance_ratio", "trainings", "model_hash")
    assert [entry["audit"][key] for key in keys] == [
        "forgotten",
        True,
        1,
        0,
        1,
        entry["hash_after"],
    ]
    audit = copy.audit(num_references=2)
    losses = audit.findings[0]
    gap = losses["retrained"][0] - losses["nothing"]
    assert audit.gap_spread == pytest.approx(np.std(losses["retrained"], ddof=1) / gap)
    assert audit.trainings == 2 and audit.attack["calibrated"]
    assert copy.audit().trainings == copy.audit(num_references=2).trainings == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "noise", "noise_scale": 1.0}, {"damaged"}),
        ({"method": "ascent", "ascent_stop": 10.0}, {"over_forgotten", "damaged"}),
    ],
)
def test_too_much_is_no_success(copy, options, expected):
    copy.forget([LEAVER], **options)
    assert copy.audit().verdict in expected


@pytest.mark.slow
def test_an_audit_needs_a_request_and_takes_an_older_copy(run, tmp_path):
    with pytest.raises(InputError, match="Nobody"):
        run.audit()
    with pytest.raises(InputError, match="dry run"):
        run.forget(["a"], audit=True, dry_run=True)
    older = shutil.copy(data := tmp_path / "data.npz", tmp_path / "older.npz")
    samples.save_clients(data, "bcdef")
    assert run.forget(["a"], "retrain", audit=True)["audit"]["measured_on"] == "retained"
    with pytest.raises(InputError, match="older copy"):
        run.audit(strong=True)
    audit = run.audit(dataset=older)
    assert (audit.verdict, audit.measured_on) == ("forgotten", "forgotten")
    assert run.status()["config"]["dataset"] == str(data)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_dropped_leaver_shows_beside_one_that_is_removed(run, order):
    for client in order:
        run.forget([client], {"a": "drop", "b": "coupled"}[client])
        run.train(run.status()["round"] + 2)
    audit = run.audit()
    assert audit.verdict == audit.per_client["a"]["verdict"] == "not_forgotten"
    assert audit.per_client["a"]["distance_ratio"] == 1
    assert audit.curve[0]["estimated"] and "estimated" not in audit.curve[-1]


@pytest.mark.slow
def test_doing_nothing_trains_on_from_before_the_request(run, tmp_path):
    twin = Run.open(shutil.copytree(run.workdir, tmp_path / "twin"))
    for one, method in ((run, "fedrecovery"), (twin, "drop")):
        one.forget(["a"], method)
        one.train(9)
    expected, audit = twin.audit().metrics["model"], run.audit()
    assert audit.metrics["nothing"] == expected
    assert (audit.verdict, audit.trainings, audit.floor) == ("damaged", 2, None)
    assert run.audit().trainings == 0 and run.audit(floor=True).floor is not None
    # Without that model it starts from round 0; and one leaver alone is all of them.
    run.purge()
    assert run.audit().metrics["nothing"] == expected
    assert run.audit(leave_one_in=True).per_client == audit.per_client


@pytest.mark.slow
def test_a_later_leaver_is_set_against_the_run_without_the_retrained_ones(run):
    run.forget(["a", "b", "c"], "retrain")
    run.forget(["d"], "noise", noise_scale=1e-6)
    found = run.audit().per_client
    assert [one["verdict"] for one in found.values()] == [*["forgotten"] * 3, "not_forgotten"]
    assert found["d"]["distance_ratio"] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_the_audits_retraining_is_adopted_without_training(run, tmp_path, monkeypatch):
    run.forget(["a"], "coupled")
    run.train(8)
    twin = Run.open(shutil.copytree(run.workdir, tmp_path / "twin"))
    twin.forget(method="retrain")
    run.audit()
    with monkeypatch.context() as patch:
        patch.setattr(Federation, "rounds", None)
        entry = run.forget(method="retrain", audit=True)
    assert entry["exact"] and entry["cost"]["example_gradients"] == 0
    assert (entry["audit"]["verdict"], entry["audit"]["trainings"]) == ("forgotten", 0)
    samples.assert_same_model(run, twin)
    assert len({(one.workdir / "metrics.jsonl").read_text() for one in (run, twin)}) == 1
    for one in (run, twin):  # It has the retraining's history too.
        one.forget(["b"], "coupled")
    samples.assert_same_model(run, twin)


@pytest.mark.slow
def test_a_retraining_that_is_out_of_date_is_not_adopted(run):
    run.forget(["a"], "drop", audit=True)
    run.train(7)
    assert run.forget(method="retrain")["cost"]["example_gradients"] > 0


@pytest.mark.slow
def test_the_strong_audit_exposes_a_method_that_does_nothing(copy):
    copy.forget([LEAVER], "drop")
    strong = copy.audit(strong=True, num_shadows=8).strong
    assert strong["model"]["auc"] > 0.85 and abs(strong["retrained"]["auc"] - 0.5) < 0.1
    assert strong["model"]["score"] < 0.5 * strong["retrained"]["score"]
    assert strong["model"]["klom"] > strong["retrained"]["klom"]


@pytest.mark.slow
def test_a_reference_is_not_used_once_the_model_has_been_edited(tmp_path):
    def opened(gain):
        model = federated.Model(
            samples.LINE.init_fn, lambda w, x: gain * x @ w[:6], samples.LINE.loss_fn
        )
        if (tmp_path / "run").exists():
            return Run.open(tmp_path / "run", model=model)
        data = samples.save_clients(tmp_path / "data.npz", "abc", regression=True)
        return samples.train(tmp_path / "run", data, 2, model=model)

    opened(1).forget(["a"], "drop", audit=True)
    assert (opened(1).audit().trainings, opened(2).audit(floor=False).trainings) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("by_rows", [False, True])
def test_a_large_leaver_does_not_mask_a_small_one_of_the_same_request(tmp_path, by_rows):
    """The method gives the model of a run without `large`, and so leaves all of `small` in."""
    x, y = samples.rows_of("b")
    nudges, wrong = np.arange(4).repeat(len(x))[:, None] / 99, (y + 1) % 3
    odd = {"large": (np.tile(x, (4, 1)) + nudges, np.tile(wrong, 4)), "small": (x[:5], wrong[:5])}
    data = samples.save_clients(tmp_path / "data.npz", "acd", changed=odd)
    run = samples.train(tmp_path / "run", data)
    partly = samples.train(tmp_path / "partly", data, exclude_clients=["large"]).export()
    method = unlearning.Method(lambda s, _: (s._replace(params=trees.fill(s.params, partly)), {}))
    if by_rows:
        owners = np.load(data)["client"]
        run.forget(rows=np.flatnonzero(np.isin(owners, list(odd)))[:-1], method=method)
    else:
        run.forget(list(odd), method)

    assert run.audit(leave_one_in=False).per_client["small"]["verdict"] == "forgotten"
    small = run.audit().per_client["small"]
    assert small["verdict"] == "not_forgotten" and small["distance_ratio"] > 0.8
