"""The audit on real runs: it can say yes, no, too much, and that it cannot tell."""

import json
import shutil

import numpy as np
import pytest

from fedjax_unlearn.audit import verdict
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
    """A run that has learnt one client's random labels by heart, with its references cached."""
    folder = tmp_path_factory.mktemp("memorising")
    clients = {str(i): rows(i, 160) for i in range(4)} | {LEAVER: rows(9, 160, True)}
    data = samples.save_clients(folder / "data.npz", "", changed=clients)
    return samples.train(folder / "run", data, 60, **OPTIONS)


@pytest.fixture
def copy(memorising, tmp_path):
    return Run.open(shutil.copytree(memorising.workdir, tmp_path / "copy"))


def test_dropping_a_memorised_client_is_not_forgetting(copy, monkeypatch):
    copy.forget([LEAVER], "drop")
    copy.train(62)
    audit = copy.audit()
    assert (audit.verdict, audit.exact) == ("not_forgotten", False)
    assert audit.gap_closed == pytest.approx(0, abs=1e-6)
    assert audit.attack["model"]["auc"] > 0.8
    assert abs(audit.attack["retrained"]["auc"] - 0.5) < 3 * audit.attack["auc_error"]

    page = (copy.workdir / "report.html").read_text()
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and "http" not in page.split("base64")[0].replace("http-equiv", "")
    )
    assert json.loads((copy.workdir / "report.json").read_text())["verdict"] == "not_forgotten"
    monkeypatch.setattr(Federation, "rounds", None)
    assert copy.audit() == audit  # From the cache.
    copy.purge()
    assert not [*copy.workdir.glob("report.*"), *copy.workdir.glob("references/*")]


def test_a_retraining_is_forgotten_also_with_another_seed(copy, monkeypatch):
    copy.forget([LEAVER], "retrain")
    judge, seen = verdict.judge, []
    monkeypatch.setattr(verdict, "judge", lambda *models: seen.append(models) or judge(*models))
    audit = copy.audit(num_references=5)
    assert (audit.verdict, audit.exact, audit.gap_closed) == ("forgotten", True, 1)
    _, nothing, (*references, other_seed) = seen[0]
    assert judge(other_seed, nothing, references).verdict == "forgotten"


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


def test_a_leaver_without_a_trace_is_inconclusive_but_can_be_exact(tmp_path):
    clients = {str(i): rows(i, 160) for i in range(4)}
    data = samples.save_clients(tmp_path / "d.npz", "", changed=clients | {"small": rows(5, 4)})
    run = samples.train(tmp_path / "run", data, 10, **OPTIONS)
    with pytest.raises(InputError, match="Nobody"):
        run.audit()
    run.forget(["small"], "retrain")
    older = shutil.copy(data, tmp_path / "older.npz")
    samples.save_clients(data, "", changed=clients)
    with pytest.raises(InputError, match="older copy"):
        run.audit()
    audit = run.audit(dataset=older)
    assert (audit.verdict, audit.exact, audit.gap_closed) == ("inconclusive", True, None)
    assert run.status()["config"]["dataset"] == str(data)


def test_the_strong_audit_exposes_a_method_that_does_nothing(copy):
    copy.forget([LEAVER], "drop")
    strong = copy.audit(strong=True, num_shadows=8, num_references=2).strong
    assert strong["model"]["auc"] > 0.85 and abs(strong["retrained"]["auc"] - 0.5) < 0.1
    assert strong["model"]["score"] < 0.5 * strong["retrained"]["score"]
