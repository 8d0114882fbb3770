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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("column", "theirs", "others", "change"),
    [
        ("plan", "2.5", ["1", "2"], "the task is classification, and no longer regression"),
        ("age", "2,5", ["1,250", "975"], "'age' is read with the decimal mark '.'"),
        ("age", "5more", ["2", "3"], "'age' is read as numbers, and no longer categories"),
    ],
)
def test_a_leaver_decides_neither_task_nor_type(tmp_path, frame, column, theirs, others, change):
    frame[column] = np.where(frame.shop == "x", theirs, np.resize(others, len(frame)))
    run = samples.train(tmp_path / "run", save(frame, tmp_path / "t.csv"), 0, **COLUMNS)
    assert change in " ".join(run.forget(["x"], "retrain")["refitted"])
    clean = save(frame[frame.shop != "x"], tmp_path / "clean.csv")
    fresh = samples.train(tmp_path / "fresh", clean, 0, **COLUMNS)
    samples.assert_same_model(run, fresh)
    assert run.status()["config"]["task"] == fresh.status()["config"]["task"]


def test_an_id_that_lost_its_zeros_is_pointed_out(tmp_path, frame):
    frame = frame[frame.shop != "7"]
    run = Run.create(tmp_path / "run", dataset=save(frame, tmp_path / "t.csv"), **COLUMNS)
    save(frame.replace({"shop": {"007": "7"}}), tmp_path / "t.csv")
    with pytest.raises(InputError, match=r"'007' is missing.*It has '7', but ids are text"):
        run.train(1)
    with pytest.raises(InputError, match="one client spelt in two ways"):
        run.update(accept_changes=True)
    run.forget(["007"], "retrain")
    with pytest.raises(InputError, match="looks like '007', which was forgotten"):
        run.update()
    assert run.update(accept_changes=True)["joined"] == ["7"]


def test_other_spellings_of_a_leaver_are_pointed_out(tmp_path, caplog):
    ids = ["Ana", "ANA", "Ana.", "\uff21na", "Anna"]
    run = samples.train(tmp_path / "run", dict.fromkeys(ids, samples.rows_of("a")), 1)
    assert run.forget(["Ana"], "drop")["clients"] == ["Ana"]
    warned = [name for name in ids if f"'{name}' stays, and looks like 'Ana'" in caplog.text]
    assert warned == ids[1:4]


def test_a_client_whose_only_row_is_held_out_can_leave(tmp_path, frame):
    frame["shop"] = np.arange(len(frame))
    data = save(frame, tmp_path / "t.csv")
    run = samples.train(tmp_path / "run", data, 2, test_fraction=0.5, **COLUMNS)
    assert run.forget(range(8), "retrain")["clients"] == list("01234567")
