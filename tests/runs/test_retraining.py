"""Retraining is exact: the same bits as a run that never met the leavers."""

import numpy as np
import pytest

from fedjax_unlearn.runs import Run
from tests import samples

pytestmark = pytest.mark.usefixtures("optimized")


@pytest.mark.slow
def test_with_partial_participation_earlier_removals_and_a_class_of_its_own(tmp_path):
    x, y = samples.rows_of("b")
    data = samples.save_clients(tmp_path / "all.npz", "abcdef", changed={"b": (x, 0 * y - 7)})
    options = {"clients_per_round": 3, "test_fraction": 0.2, "server_optimizer": "momentum"}
    run = samples.train(tmp_path / "run", data, 4, **options)
    run.forget(["a"], noise_scale=0.01)
    run.train(8)
    assert run.predict(x).shape[1] == 4
    assert run.forget(["b"], "retrain")["exact"]

    never = samples.save_clients(tmp_path / "never.npz", "fedc")
    excluded = samples.train(tmp_path / "ex", data, 8, exclude_clients=["a", "b"], **options)
    fresh = samples.train(tmp_path / "fresh", never, 8, **options)
    samples.assert_same_model(run, excluded)
    samples.assert_same_model(run, fresh)
    assert run.predict(x).shape[1] == 3
    run.train(10)
    fresh.train(10)
    samples.assert_same_model(run, fresh)


@pytest.mark.slow
def test_for_a_user_with_an_item_of_its_own(tmp_path):
    def train(name, users):
        options = {"num_clients": None, "num_unknown": 0, "test_fraction": 0.0, "eval_every": 0}
        folder = samples.save_ratings(tmp_path / f"{name}-data", users)
        run = Run.create(tmp_path / name, dataset="movielens-1m", data_dir=folder, **options)
        run.train(3)
        return run

    run = train("run", range(1, 6))
    unrated = run.recommend(2, top=20)
    assert len(unrated) == 5 and "Rare Gem (2000)" in [one["title"] for one in unrated]
    pairs = {"user": [2] * 5, "item": [one["item"] for one in unrated]}
    np.testing.assert_allclose(run.predict(pairs), [one["rating"] for one in unrated], rtol=1e-6)

    run.forget([1], "residual")
    # Row 0 is padding. The user's row is empty, as is that of the film that only they had seen.
    tables = [run.export()[f"embeddings/{key}"] for key in ("user", "item")]
    assert [table.any(1).tolist() for table in tables] == [[0, *[1] * n, 0] for n in (4, 12)]
    run.train(4)

    run.forget(method="retrain")
    fresh = train("fresh", range(2, 6))
    fresh.train(4)
    samples.assert_same_model(run, fresh)


def test_a_made_up_partition_stays_as_it_was(tmp_path):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    options = {"partition": "dirichlet:1", "num_clients": 6, "history": "none"}
    run = samples.train(tmp_path / "run", data, **options)
    run.forget(["3"], "retrain")
    run.purge()
    excluded = samples.train(tmp_path / "ex", data, 8, exclude_clients=["3"], **options)
    run.train(8)
    samples.assert_same_model(run, excluded)


def test_it_skips_the_rounds_before_a_late_leaver(tmp_path):
    samples.save_clients(tmp_path / "data.npz", "abcdef")
    fresh = samples.train(tmp_path / "fresh", tmp_path / "data.npz", 9)
    run = samples.train(tmp_path / "late", tmp_path / "data.npz", 6)
    run.update(samples.save_clients(tmp_path / "more.npz", "abcdefg"))
    run.train(9)
    assert run.forget(["g"], "retrain")["info"]["first_round"] == 6
    samples.assert_same_model(run, fresh)
    samples.assert_same_model(run.export(at=2), fresh.export(at=2))
    assert len({(one.workdir / "metrics.jsonl").read_text() for one in (run, fresh)}) == 1
