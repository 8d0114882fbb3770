"""Data in the layouts and units that people have it in."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import kinds
from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.data.population import Population, Splits
from fedjax_unlearn.kinds.encoder import Fitting, ModelOptions

X, Y = np.arange(12.0).reshape(6, 2), np.arange(6) % 2


def fit(dataset, rows, model="mlp"):
    return kinds.named(dataset.kind).fit(dataset, rows, Fitting(ModelOptions(model)))


def sizes(dataset):
    return {name: len(rows) for name, rows in dataset.owners.items()}


def test_each_table_of_a_folder_is_a_client_with_its_own_conventions(tmp_path):
    (tmp_path / "north.csv").write_text("dose,ill\n1.5,yes\n2,no\n")
    (tmp_path / "süd.csv").write_text("Ill;Dose\nno;2,25\n")
    for other in ("README.txt", ".DS_Store", "~$north.xlsx"):
        (tmp_path / other).write_text("not data")
    dataset = kinds.load(str(tmp_path), columns=Columns("ill"))
    assert sizes(dataset) == {"north": 2, "süd": 1}
    assert dataset.train.inputs.table.numbers("dose").tolist() == [1.5, 2, 2.25]

    (tmp_path / "west.csv").write_text("dose,age,ill\n1,30,no\n")
    with pytest.raises(InputError, match=r"west\.csv.*differ in the column 'age'"):
        kinds.load(str(tmp_path), columns=Columns("ill"))


def test_leafs_train_and_test_folders(tmp_path):
    for split, users in (
        ("train", {"p": slice(2), "q": slice(2, 5)}),
        ("test", {"p": slice(5, 6)}),
    ):
        data = {
            name: {"x": X[own].tolist(), "y": (1.0 * Y[own]).tolist()}
            for name, own in users.items()
        }
        (tmp_path / split).mkdir()
        (tmp_path / split / "all.json").write_text(json.dumps({"user_data": data}))
    dataset = kinds.load(str(tmp_path))
    assert sizes(dataset) == {"p": 2, "q": 3} and dataset.test.inputs.tolist() == [[10, 11]]
    assert dataset.train.labels.dtype == np.int64


@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels"]
)
def test_the_usual_keys_of_an_npz_file(tmp_path, keys):
    np.savez(
        tmp_path / "d.npz", **dict(zip(keys.split(), (X, Y[:, None], X[:2], Y[:2]), strict=True))
    )
    dataset = kinds.load(str(tmp_path / "d.npz"))
    assert dataset.train.labels.tolist() == Y.tolist() and len(dataset.test.labels) == 2


def test_ratings_beside_a_users_file_of_another_kind(tmp_path):
    (tmp_path / "ratings.dat").write_text("1::0007::10::5\n2::0007::0::6\n")
    (tmp_path / "users.dat").write_text("1::900007\n2::900014\n")
    (tmp_path / "movies.dat").write_text("0007::Film (1990)::\n")
    dataset = kinds.load(str(tmp_path))
    assert dataset.train.labels.tolist() == [10, 0] and list(dataset.catalogue.items) == ["0007"]


def test_feedback_without_a_rating_is_refused_as_that():
    with pytest.raises(InputError, match="no rating"):
        kinds.load(pd.DataFrame({"user": ["u", "v"], "artist": ["a", "b"]}))


def test_bytes_become_fractions_for_our_models_and_stay_integers_for_others():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)
    dataset, rows = kinds.load({"x": pixels, "y": Y}), np.arange(6)
    ours, theirs = (fit(dataset, rows, one) for one in ("mlp", lambda spec: None))
    np.testing.assert_allclose(ours.encode_inputs(pixels, 2), pixels / 255, rtol=1e-6)
    np.testing.assert_array_equal(theirs.encode_inputs(pixels, 2), np.int32(pixels), strict=True)
    first = fit(kinds.load({"x": pixels, "y": Y}, reading=1), rows)
    np.testing.assert_array_equal(first.encode_inputs(pixels, 2), np.float32(pixels), strict=True)


def test_one_damaged_row_does_not_decide_the_scale():
    x = np.concatenate([X, [[1e30, 0]]])
    assert not fit(kinds.load({"x": x, "y": [*Y, 0]}), np.arange(7)).divisor


@pytest.mark.parametrize(("width", "divisor"), [(3, ()), (200, (8,))])
def test_correlated_columns_are_shrunk_until_the_default_rate_is_stable(width, divisor):
    level = np.random.default_rng(0).normal(size=50)
    frame = pd.DataFrame({f"band {at}": level + at for at in range(width)} | {"y": level})
    dataset = kinds.load(frame, columns=Columns("y"))
    encoder = fit(dataset, np.arange(50))
    inputs = encoder.encode(dataset.train).inputs
    assert encoder.divisor == divisor and 0.05 * np.linalg.norm(inputs, 2) ** 2 / 50 < 0.5


def test_large_targets_are_scaled():
    encoder = fit(kinds.load({"x": X, "y": 3e5 + 2e4 * Y}), np.arange(6))
    assert (encoder.mean, encoder.scale) == (3.1e5, 1e4)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_held_out_rows_are_a_fair_share_even_of_small_clients_with_equal_rows(size):
    client = np.repeat(np.arange(1400 // size), size)
    kind = np.arange(1400) % 4
    frame = pd.DataFrame({"client": client, "kind": kind, "y": kind % 2})
    dataset = kinds.load(frame, columns=Columns("y", "client"))
    population = Population(dataset, dataset.owners, Splits(0, 0.2, 0, (), 0, 0, None))
    shares = np.bincount(kind[population.rows_of(dataset.owners, "test")]) / 350
    # Three standard errors of a share of 350 rows.
    np.testing.assert_allclose(shares, 0.2, atol=0.065)


@pytest.mark.parametrize("name", ["d.npz", "d.csv.gz", "d.json.gz"])
def test_a_small_file_that_unpacks_to_a_large_one_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "EXPANSION_FROM_BYTES", 10**5)
    if name == "d.npz":
        np.savez_compressed(tmp_path / name, x=np.zeros((6, 10**5)), y=Y)
    else:
        (tmp_path / name).write_bytes(gzip.compress(b"0,0\n" * 10**6))
    with pytest.raises(InputError, match=f"{name} has .* unpacks to .* The limit is 100,000"):
        kinds.load(str(tmp_path / name))
