"""Runs whose clients select their examples."""

import csv

import numpy as np
import pytest

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.runs import InputError
from fedjax_unlearn.runs.storage import checkpoints
from fedjax_unlearn.runs.storage.store import Store
from tests import samples


@pytest.fixture
def data(tmp_path):
    """Rows 0 to 3, of client a, have wrong labels."""
    x, y = samples.rows_of("a")
    y[:4] = (y[:4] + 1) % 3
    path = samples.save_clients(tmp_path / "data.npz", "abcdef", changed={"a": (2 * x, y)})
    x_val, y_val = map(np.concatenate, zip(*map(samples.rows_of, "uvwxyz"), strict=True))
    np.savez(path, **dict(np.load(path)), x_val=x_val, y_val=y_val)
    return path


@pytest.mark.slow
def test_selection_resumes_scores_and_forgets(tmp_path, data):
    run = samples.train(tmp_path / "run", data, 12, selection="flrd")
    parts = samples.train(tmp_path / "parts", data, 5, selection="flrd")
    parts.train(12)
    samples.assert_same_model(run, parts)

    run.scores(tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open() as stream:
        table = list(csv.DictReader(stream))
    assert [int(line["row"]) for line in table] == list(range(len(np.load(data)["y"])))
    scores = np.array([float(line["score"]) for line in table if line["client"] == "a"])
    assert scores[:4].mean() < 0.5 < scores[4:].mean()

    # Replay refuses unless the stored subsets give the stored norms.
    run.forget(["a"], "residual", guard="none")
    store = Store(run.workdir)
    owners = checkpoints.load(store, store.manifest().checkpoint)[0]["selectors/hashes"].view("<u8")
    assert hashing.hash_of("a") not in owners and hashing.hash_of("b") in owners
    run.train(13)
    run.forget(method="retrain")
    excluded = samples.train(tmp_path / "ex", data, 13, selection="flrd", exclude_clients=["a"])
    samples.assert_same_model(run, excluded)


def test_the_oracle_drops_the_planted_noise(tmp_path, data):
    run = samples.train(tmp_path / "run", data, 0, selection="oracle", label_noise="swap:0.5")
    assert run.scores()["score"].mean() == pytest.approx(0.5, abs=0.03)


def test_without_validation_data_the_message_says_how_to_give_some(tmp_path):
    data = samples.save_clients(tmp_path / "data.npz", "abc")
    with pytest.raises(InputError, match="--validation_fraction"):
        samples.train(tmp_path / "run", data, selection="flrd")
    assert not (tmp_path / "run").exists()
