"""Runs on a user's own tables."""

import logging

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn.runs import InputError, Run
from tests import samples

COLUMNS = {"label_column": "plan", "client_column": "shop", "ignore_columns": ["price"]}


@pytest.fixture
def frame():
    """Only the shop `007` has the colour gold; `7` and `NA` are other shops."""
    rng = np.random.default_rng(0)
    shop, age = np.repeat(["007", "7", "NA", "x"], 20), rng.normal(40, 10, 80).round(2)
    colour = np.where(shop == "007", "gold", rng.choice(["red", "blue"], 80))
    plan = np.where(age > 40, "large", "=small")
    return pd.DataFrame(
        {"shop": shop, "age": age, "colour": colour, "price": 9e3 * age, "plan": plan}
    )


def save(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def test_a_table_trains_predicts_and_retrains_exactly(tmp_path, frame, caplog):
    with caplog.at_level(logging.INFO, "fedjax_unlearn"):
        run = samples.train(tmp_path / "run", save(frame, tmp_path / "t.csv"), 12, **COLUMNS)
    assert "80 rows of 4 clients" in caplog.text and "Categories: colour (3)" in caplog.text
    assert set(run.status()["clients"]) == {"007", "7", "NA", "x"}

    (tmp_path / "new.csv").write_text(" COLOUR ;Age\ngreen;70,5\nred;10\n")
    run.predict(tmp_path / "new.csv", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].tolist() == ["large", "'=small"]

    run.forget(["007"], guard="direction")
    # The user erases the rows in a spreadsheet, which saves them in its own way.
    erased = frame[frame.shop != "007"].rename(columns=str.upper).iloc[:, ::-1]
    save(erased, tmp_path / "t.csv", sep=";", decimal=",", encoding="utf-16", float_format="%.4f")
    run.forget(method="retrain")
    clean = save(frame[frame.shop != "007"], tmp_path / "clean.csv")
    samples.assert_same_model(run, samples.train(tmp_path / "fresh", clean, 12, **COLUMNS))


def test_large_numbers_are_predicted_in_their_own_units(tmp_path, frame):
    data = save(frame, tmp_path / "t.csv")
    run = samples.train(tmp_path / "run", data, 20, label_column="price", client_column="shop")
    assert np.std(run.predict(data) - frame.price) < 0.2 * frame.price.std()


def test_a_column_of_names_gets_a_warning(tmp_path, frame, caplog):
    frame["customer"] = [f"person {i}" for i in range(len(frame))]
    Run.create(tmp_path / "run", dataset=save(frame, tmp_path / "t.csv"), **COLUMNS)
    assert "--ignore_columns='customer'" in caplog.text


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({}, "--label_column.*'shop', 'age'"),
        ({"label_column": "plans"}, "no column 'plans'"),
        ({"label_column": "plan", "client_column": "Plan"}, "both"),
        ({"label_column": "plan", "task": "regression"}, "line 2.*not a number"),
        ({"label_column": "plan", "model": "cnn"}, "images"),
    ],
)
def test_wrong_columns_are_named(tmp_path, frame, options, match):
    with pytest.raises(InputError, match=match):
        Run.create(tmp_path / "run", dataset=save(frame, tmp_path / "t.csv"), **options)
