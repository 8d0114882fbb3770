"""Schedules, clipping, privacy and fine-tuning in a stored run, each with forgetting."""

import numpy as np
import optax
import pytest

from fedjax_unlearn._internal import accounting
from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.runs.clients import members
from fedjax_unlearn.runs.config import TrainConfig
from fedjax_unlearn.runs.storage import compact
from tests import samples

SCHEDULED = {"client_lr_schedule": "cosine", "server_lr_schedule": "linear", "warmup_rounds": 2}
SCHEDULED |= {"server_optimizer": "adam", "server_lr": 0.01, "server_eps": 1e-3}
SCHEDULED |= {"weight_decay": 0.01, "clip_norm": 0.1, "freeze": ["Dense_0/*"]}
PUBLIC = {"x": np.zeros((3, 6)), "y": np.arange(3)}
PRIVATE = {
    "public_dataset": PUBLIC,
    "clip_norm": 0.5,
    "noise_multiplier": 4.0,
    "clients_per_round": 3,
}


@pytest.fixture
def data(tmp_path):
    return samples.save_clients(tmp_path / "data.npz", "abcdef")


@pytest.mark.slow
def test_parts_equal_the_whole_and_retraining_is_exact(run, data, tmp_path, caplog):
    start = run.export(tmp_path / "start.npz")
    options = SCHEDULED | {"init_from": tmp_path / "start.npz", "schedule_rounds": 6}
    whole = samples.train(tmp_path / "whole", data, **options)
    parts = samples.train(tmp_path / "parts", data, 3, **options)
    never = samples.train(tmp_path / "never", data, exclude_clients=["a"], **options)
    (tmp_path / "start.npz").unlink()
    Run.open(parts.workdir).train(6, **options)
    samples.assert_same_model(parts, whole)
    samples.assert_same_model(whole.export(at=0), start)
    same = {path: np.array_equal(x, start[path]) for path, x in whole.export().items()}
    assert same == {path: path.startswith("Dense_0") for path in start}

    whole.forget(["a"], "retrain")
    samples.assert_same_model(whole, never)
    parts.forget(["a"], "coupled", coupled_witnesses=2)
    np.testing.assert_allclose(*(x.export()["Dense_1/kernel"] for x in (parts, never)), atol=1e-6)
    assert whole.receipt("a")["pretrained"]
    whole.train(7)
    samples.assert_same_model(whole, never)
    assert "learn nothing" in caplog.text


def test_the_options_are_optaxs_own():
    config = TrainConfig(**SCHEDULED, client_optimizer="adam", schedule_rounds=10)
    found, ones = members.optimizer_keywords(config), np.ones(1, "f4")
    cosine = optax.warmup_cosine_decay_schedule(0, 1, 2, 10)
    factors = [found["client_lr_schedule"](round) for round in range(12)]
    np.testing.assert_allclose(factors, [0.5, 1, *map(cosine, range(2, 12))], atol=1e-6)
    expected = {
        "client_optimizer": optax.adamw(0.05, weight_decay=0.01),
        "server_optimizer": optax.adam(0.5 * 0.01, eps=1e-3),
    }
    for name, tx in expected.items():
        steps = [one.update(1e-3 * ones, one.init(ones), ones)[0] for one in (found[name], tx)]
        np.testing.assert_allclose(*steps, rtol=1e-5)


def test_the_horizon_is_that_of_the_first_command(data, tmp_path):
    run = Run.create(tmp_path / "run", dataset=data, client_lr_schedule="cosine", rounds=9)
    assert run.status()["config"]["schedule_rounds"] == 9


@pytest.mark.slow
def test_freezing_nine_tenths_shrinks_the_history_about_tenfold(tmp_path):
    rng, sizes = np.random.default_rng(0), []
    rows = {name: (rng.normal(size=(10, 90)), np.arange(10)) for name in "ab"}
    for name, freeze in (("all", []), ("head", ["Dense_0/*"])):
        run = samples.train(tmp_path / name, rows, 3, hidden=[500], freeze=freeze)
        sizes.append(sum(path.stat().st_size for path in run.workdir.glob("history/*")))
    assert 9 < sizes[0] / sizes[1] < 10.1


def test_starting_weights_must_fit_but_for_the_head(run, data, tmp_path, caplog):
    start, options = run.export(), {"dataset": data} | samples.SMALL
    for cause, changes in {
        "no such parameter": {"init_from": start | {"other": np.ones(1)}},
        "of shape": {"init_from": start, "hidden": [8]},
        "not finite": {"init_from": start | {"Dense_0/bias": np.full(16, np.nan)}},
        "cannot be read|no file": {"init_from": tmp_path / "none.npz"},
        "No parameter matches": {"freeze": ["dense*"]},
        "every parameter": {"freeze": ["*"]},
        "schedule ends": {"client_lr_schedule": "linear", "warmup_rounds": 5, "rounds": 5},
        "needs a --clip_norm": {"noise_multiplier": 1, "public_dataset": PUBLIC},
        "--weighting=uniform": PRIVATE | {"weighting": "examples"},
        "--selection": PRIVATE | {"selection": "random"},
    }.items():
        with pytest.raises(InputError, match=cause):
            Run.create(tmp_path / "new", **options | changes)
        assert not (tmp_path / "new").exists()
    values = samples.save_clients(tmp_path / "values.npz", "ab", regression=True)
    found = Run.create(tmp_path / "new", **options | {"dataset": values}, init_from=start).export()
    assert np.array_equal(found["Dense_0/kernel"], start["Dense_0/kernel"])
    assert found["Dense_1/kernel"].shape == (16, 1) and "start afresh" in caplog.text


@pytest.mark.slow
def test_epsilon_counts_every_round_that_read_a_clients_data(data, tmp_path):
    def spent(**rounds):
        counts = [{"five": 5, "six": 6}[name] for name, n in rounds.items() for _ in range(n)]
        return pytest.approx(accounting.epsilon(counts, 3, 4.0, 1e-5))

    run = samples.train(tmp_path / "run", data, 4, **PRIVATE)
    assert run.status()["privacy"]["epsilon"] == spent(six=4)
    assert run.forget(["a"])["method"] == "retrain"
    run.train(6)
    samples.save_clients(data, "bcdefg")
    run.update()
    run.train(7)
    covered = run.status()["privacy"]
    assert (covered["epsilon"], covered["delta"]) == (spent(six=4 + 1, five=4 + 2), 1e-5)

    run.forget(["b"], "coupled", audit=True)
    found = run.receipt("b", tmp_path / "b.html")["privacy"]
    assert found["epsilon"] is None and found["not_covered"] == covered["not_covered"]
    for page in (tmp_path / "b.html", run.workdir / "report.html"):
        text = page.read_text()
        assert "no finite ε holds" in text and "request 2 (coupled)" in text


def test_a_compact_sum_keeps_its_small_values_and_loses_no_more_when_packed_again():
    sums = np.random.default_rng(0).choice([-1, 1], (2, 1100)) * np.geomspace(1e-3, 1, 1100)
    sums = np.random.default_rng(0).permuted(sums, axis=1).astype(np.float32)
    once = compact.unpack(compact.pack({"totals/updates/w": sums}))
    np.testing.assert_allclose(once["totals/updates/w"], sums, rtol=0.27)
    twice = compact.unpack(compact.pack(once))
    np.testing.assert_allclose(twice["totals/updates/w"], once["totals/updates/w"], rtol=1e-5)


@pytest.mark.slow
def test_a_compact_history_is_a_third_the_size_and_removes_as_well(tmp_path):
    data = samples.save_clients(tmp_path / "data.npz", "abcdefghij")
    whole, small = (
        samples.train(tmp_path / str(flag), data, hidden=[4096], compress_history=flag)
        for flag in (False, True)
    )
    samples.assert_same_model(whole, small)
    sizes = [sum(x.stat().st_size for x in run.workdir.glob("history/*")) for run in (whole, small)]
    assert sizes[0] > 3 * sizes[1]
    for exact, rounded in zip(*(run.export(at=3).values() for run in (whole, small)), strict=True):
        np.testing.assert_allclose(rounded, exact, atol=abs(exact).max() / 4000)
    moves = [run.forget(["a"], "coupled")["info"]["correction_norm"] for run in (whole, small)]
    gap = np.linalg.norm([np.linalg.norm(x - small.export()[k]) for k, x in whole.export().items()])
    assert gap < 0.05 * moves[0]
    for run in (whole, small):
        run.forget(["b"], "retrain")
    samples.assert_same_model(whole, small)
