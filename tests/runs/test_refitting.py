"""An approximate removal fits the encoder again, and the model's layers absorb the difference."""

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import unlearning
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.storage import checkpoints
from fedjax_unlearn.runs.storage.store import Store
from tests import samples

# It leaves the parameters as they are, so that any change of a prediction is the conversion's.
UNMOVED = unlearning.Method(lambda state, request: (state, {}))
OPTIONS = {"label_column": "label", "client_column": "shop", "hidden": (5,), "eval_every": 0}


def encoder_of(run):
    store = Store(run.workdir)
    return checkpoints.read_note(store, store.manifest().checkpoint)["encoder"]


def table(regression=False):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.repeat(list("ABCD"), 15), "size": rng.normal(9, 2, 60)})
    frame["town"] = np.resize(["Oslo", "Bergen", None], 60)
    frame["age"] = np.where(np.arange(60) % 7, rng.integers(20, 60, 60), np.nan)
    frame["day"] = pd.date_range("2024-01-13", periods=60).strftime("%Y-%m-%d")
    frame["label"] = frame["size"] * 30 if regression else np.resize(["a", "z"], 60)
    frame.loc[45:50, ["town", "size", "label"]] = "Lima", np.nan, 900.5 if regression else "m"
    return frame


@pytest.mark.parametrize(
    ("regression", "options"),
    [(False, {"server_optimizer": "adam", "server_lr": 0.01}), (True, {"history": "full"})],
)
@pytest.mark.slow
def test_a_tables_model_and_history_keep_their_predictions(tmp_path, regression, options):
    frame = table(regression)
    run, rest = Run.create(tmp_path / "run", dataset=frame, **OPTIONS | options), frame[:45]
    run.train(3)
    before = [run.predict(rest, at=at) for at in (1, 3)]

    run.forget(["D"], UNMOVED)

    assert encoder_of(run) == encoder_of(Run.create(tmp_path / "new", dataset=rest, **OPTIONS))
    for at, expected in zip((1, 3), before, strict=True):
        if not regression:  # The class of the leaver's own has no output now.
            expected = expected[:, [0, 2]] / expected[:, [0, 2]].sum(1, keepdims=True)
        np.testing.assert_allclose(run.predict(rest, at=at), expected, rtol=1e-4)
    run.train(4)
    # Among so few clients every round is trained again, from the converted history.
    assert run.forget(["C"], "coupled")["info"]["rounds"] == 4


def test_arrays_lose_their_scales(tmp_path):
    rng = np.random.default_rng(0)
    rows = {n: (rng.normal(300 + 40 * n, 50, (9, 4)), rng.normal(70 * n, 9, 9)) for n in range(3)}
    run = samples.train(tmp_path / "run", rows, 2)
    before = run.predict(rows[0][0])
    run.forget([2], UNMOVED)
    np.testing.assert_allclose(run.predict(rows[0][0]), before, rtol=1e-4)
    assert encoder_of(run)["mean"] == pytest.approx(np.mean([rows[0][1], rows[1][1]]))


@pytest.mark.slow
@pytest.mark.parametrize("history", ["replay", "full"])
def test_ratings_lose_the_leavers_items_and_replay_to_the_stored_norms(tmp_path, history):
    data = samples.save_ratings(tmp_path / "data", range(1, 6))
    run = Run.create(tmp_path / "run", dataset=data, eval_every=0, history=history)
    run.train(2)
    pairs = {"user": [2, 3, 4], "item": [1, 2, 3]}
    before = run.predict(pairs)
    sizes = {field: len(own) for field, own in encoder_of(run)["vocabularies"].items()}
    run.forget([1], UNMOVED)
    # The shapes stay, so that the next request compiles nothing.
    assert {field: len(own) for field, own in encoder_of(run)["vocabularies"].items()} == sizes
    with run._session({}) as session:
        assert not session.state.params["embeddings"]["item"][-1].any()
    assert None not in {one["item"] for one in run.recommend(2, 99)}
    np.testing.assert_allclose(run.predict(pairs), before, rtol=1e-5)
    words = {word for own in encoder_of(run)["vocabularies"].values() for word in own}
    assert "Film" in words and not {"99", "Rare", "Western"} & words
    assert run.forget([2], "residual")["info"]["correction_norm"] > 0


def test_the_default_retrains_a_model_that_cannot_absorb_the_difference(tmp_path):
    def squashing(spec):
        return nn.Sequential([nn.tanh, nn.Dense(spec.num_outputs)])

    frame = table().assign(label=np.resize(["a", "z"], 60))
    entries = []
    for name, model in (("plain", "linear"), ("squashing", squashing)):
        options = {key: OPTIONS[key] for key in OPTIONS if key != "hidden"}
        run = Run.create(tmp_path / name, dataset=frame, model=model, **options)
        run.train(2)
        entries.append(run.forget(["D"], auto_budget=100.0))
    assert [one["method"] for one in entries] == ["secant", "retrain"]
    assert "categories or scales" in entries[1]["why"]
