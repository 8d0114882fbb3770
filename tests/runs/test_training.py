import json
import logging
import shutil

import jax
import numpy as np
import pytest

from fedjax_unlearn.runs import InputError, Run
from tests import samples


def test_training_in_parts_and_in_a_moved_folder_gives_the_same_bits(tmp_path):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    options = {"server_optimizer": "adam", "server_lr": 0.01, "clients_per_round": 3}
    whole = samples.train(tmp_path / "whole", data, 7, **options)
    samples.train(tmp_path / "part", data, 3, **options)
    moved = Run.open(shutil.move(tmp_path / "part", tmp_path / "moved"))
    moved.train(7, dataset=shutil.move(data, tmp_path / "other.npz"))
    samples.assert_same_model(whole, moved)


def test_a_run_compiles_its_round_once(tmp_path, caplog):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        run = samples.train(tmp_path / "run", data, 5, client_lr=0.123, clients_per_round=2)
        run.train(9)
    assert sum(line.startswith("Compiling jit(_one_step") for line in caplog.messages) == 1


def test_metrics_are_kept_for_each_round_and_group(tmp_path, caplog):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    options = {"eval_every": 2, "test_fraction": 0.2, "num_unknown": 1, "tensorboard": True}
    with caplog.at_level(logging.INFO, "fedjax_unlearn"):
        run = samples.train(tmp_path / "run", data, 4, **options)
    lines = list(map(json.loads, (run.workdir / "metrics.jsonl").read_text().splitlines()))
    assert [line["round"] for line in lines if line["group"] == "cohort"] == [1, 2, 3, 4]
    last = {line["group"] for line in lines if line["round"] == 4}
    assert last == {"cohort", "retained", "unknown", "held_out"}
    assert "of disk" in caplog.text and list((run.workdir / "tensorboard").iterdir())


def test_new_clients_join_from_the_next_round(run, tmp_path):
    before = run.export()
    assert run.update(samples.save_clients(tmp_path / "new.npz", "abcdefg"))["joined"] == ["g"]
    samples.assert_same_model(run, before)
    run.train(7)
    last = json.loads((run.workdir / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["clients"] == 7


def test_a_client_that_diverges_is_named_and_the_others_train(tmp_path, caplog):
    x, y = samples.rows_of("b", regression=True)
    data = samples.save_clients(tmp_path / "d.npz", "abcdef", True, {"b": (x * 1e30, y)})
    run = samples.train(tmp_path / "run", data, client_lr=0.01)
    assert "Client 'b' sent an update that is not finite" in caplog.text
    assert all(np.isfinite(leaf).all() for leaf in run.export().values())


def test_a_diverging_run_stops_and_keeps_a_finite_model(tmp_path):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef", regression=True)
    with pytest.raises(InputError, match="diverged"):
        samples.train(tmp_path / "run", data, 30, client_lr=1e3, checkpoint_every=1)
    assert all(np.isfinite(leaf).all() for leaf in Run.open(tmp_path / "run").export().values())


def test_earlier_models_can_be_exported(run, tmp_path):
    trained = run.export()
    run.forget(["a"], "residual")
    samples.assert_same_model(run.export(at="before:1"), trained)
    shorter = samples.train(tmp_path / "shorter", tmp_path / "data.npz", 2)
    samples.assert_same_model(run.export(at=2), shorter)


@pytest.mark.parametrize(
    ("factory", "regression"),
    [
        pytest.param("linen", False, marks=pytest.mark.slow),
        pytest.param("modern", True, marks=pytest.mark.slow),
        ("plain", False),
    ],
)
def test_own_models_train_forget_and_predict(tmp_path, factory, regression):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef", regression)
    model = f"examples.own_models:{factory}"
    run = samples.train(tmp_path / "run", data, 15, model=model, client_lr=0.03)
    run.forget(["a"], "residual")
    run.train(20)
    x, y = samples.rows_of("somebody else", regression)
    if regression:
        assert np.mean((run.predict(x) - y) ** 2) < 0.2 * y.var()
    else:
        assert np.mean(run.predict(x).argmax(1) == y) > 0.7


@pytest.mark.slow
def test_a_retraining_grows_its_tables_as_users_and_items_join(tmp_path):
    def train(name, *intakes):
        folder = samples.save_ratings(tmp_path / f"{name}-data", intakes[0])
        run = Run.create(tmp_path / name, dataset=folder, eval_every=0)
        run.train(1)
        run.update(samples.save_ratings(folder, [*intakes[0], *intakes[1]]))
        run.train(2)
        return run

    run = train("run", [2, 3, 4], [1])
    run.forget([4], "retrain")
    fresh = train("fresh", [2, 3], [1])
    samples.assert_same_model(run, fresh)
    samples.assert_same_model(run.export(at=1), fresh.export(at=1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"scaffold": True}, {"aggregator": "krum"}])
def test_scaffold_and_a_robust_aggregator_resume_and_retrain_bit_for_bit(tmp_path, options):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    run = samples.train(tmp_path / "run", data, 2, **options)
    run.train(4)
    samples.assert_same_model(run, samples.train(tmp_path / "whole", data, 4, **options))
    assert run.forget(["a"])["exact"]
    run.train(5)
    fresh = samples.train(tmp_path / "fresh", data, 5, exclude_clients=["a"], **options)
    samples.assert_same_model(run, fresh)
    private = {"clip_norm": 1.0, "noise_multiplier": 1.0, "public_dataset": data}
    with pytest.raises(InputError, match=r"private training|only the mean"):
        samples.train(tmp_path / "private", data, **options | private)
    assert not (tmp_path / "private").exists()
