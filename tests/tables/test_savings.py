"""The same value is read the same, whichever program has written it."""

import json

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import kinds
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.tables import Schema, read_table

FRAME = pd.DataFrame(
    {
        "client": [7.0, 12.0, 7.0],
        "insured": [True, False, True],
        "ward": [1.0, None, 2.0],
        "seen": pd.to_datetime(["2024-01-31 00:00", "2024-02-01 08:30", "2024-03-15 00:00"]),
        "ill": [False, True, True],
    }
)
SAVERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
    "array.json": lambda path: FRAME.to_json(path, orient="records", indent=2, date_format="iso"),
    "columns.json": lambda path: FRAME.to_json(path, date_format="iso"),
    "table.json": lambda path: FRAME.to_json(path, orient="table", index=False),
}


def column_of(*cells):
    return "a,b\n" + "".join(f'"{cell}",x\n' for cell in cells)


@pytest.mark.parametrize("name", SAVERS)
def test_a_frame_gives_the_same_rows_in_every_format(tmp_path, name):
    SAVERS[name](tmp_path / name)
    found, wanted = (
        kinds.load(one, columns=Columns("ill", "client")) for one in (tmp_path / name, FRAME)
    )
    table = found.train.inputs.table
    assert list(found.owners) == ["12", "7"]
    assert found.train.labels.tolist() == ["False", "True", "True"]
    assert table.categories("insured")[0] == ["False", "True"]
    assert table.categories("ward")[0] == ["1", "2"]
    np.testing.assert_array_equal(found.row_hashes, wanted.row_hashes)


def test_other_json_is_refused_with_its_place(tmp_path):
    path = tmp_path / "a.json"
    for content, match in [
        ('[\n{"a": 1},\n{"a": 2},,\n]', "line 3 is not one JSON object"),
        ('[{"a": 1}, 2]', "record 2 is not one JSON object"),
        ('{"a": 1, "b": [2]}', "neither a table nor"),
    ]:
        path.write_text(content)
        with pytest.raises(InputError, match=match):
            read_table(path)


def test_nested_parquet_cells_are_their_json_and_no_feature(tmp_path):
    meta = [{"page": at, "tags": ["a"]} for at in range(30)]
    frame = pd.DataFrame({"meta": meta, "raw": b"\xff\x00", "size": np.arange(30) % 3})
    frame.to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert [json.loads(cell) for cell in table.text("meta")] == meta
    with pytest.raises(InputError, match=r"'meta' holds lists or records.*--ignore_columns"):
        Schema.fit(table, table.names)


def test_unusual_spaces_change_no_value_and_stay_in_text(read):
    table = read(column_of("New York", "New\u00a0York", "New  York\u200b"))
    assert table.categories("a")[0] == table.ids("a")[0] == ["New York"]
    assert set(table.labels("a")) == {"New York"} and table.text("a")[1] == "New\u00a0York"
    assert read(column_of("Jan 2, 1970, 6:00\u202fPM")).days("a").tolist() == [1.75]


def test_ids_that_went_through_floats(read):
    ids = read(column_of("7", "7.0", "7,0", "7.000000000000000000e+00", "07", "7.10", "1.000"))
    assert ids.ids("a")[0] == ["07", "1.000", "7", "7.10"]
    with pytest.raises(InputError, match=r"line 3.*lost its last digits"):
        read(column_of("7", "1.23457E+11")).ids("a")


def test_day_numbers_among_dates_are_dates(read):
    table = read(column_of("44197", "44198.5", "2021-01-03"))
    (column,) = Schema.fit(table, ["a"]).columns
    assert column.kind == "dates"
    assert (column.values(table) - column.values(table)[2]).tolist() == [-2, -0.5, 0]


def test_day_numbers_alone_get_a_warning(read):
    table = read(column_of(*range(44197, 44497, 10)))
    assert "may hold dates" in Schema.fit(table, ["a"]).warnings(table)[0]


@pytest.mark.parametrize("end", ["-", " kg"])
def test_numbers_with_something_after_them_are_no_categories(read, end):
    table = read(column_of("1.5", *(f"{at}.5{end}" for at in range(30))))
    with pytest.raises(InputError, match=r"a unit or a sign after them.*--category_columns"):
        Schema.fit(table, ["a"])


def test_a_later_table_may_spell_a_category_in_another_case(read):
    fitted = Schema.fit(read("a,b,c\nWeb,true,k\nApp,false,m\n"), "abc")
    later = read("a,b,c\nWEB,1,K\n")
    assert fitted.encode(later).tolist() == [[0, 1, 0, 1, 0, 0]]
    assert len(fitted.strangers(later)) == 1


def test_the_header_of_a_file_that_was_appended_is_no_row(read):
    table = read("who,says\nann,hi\n\ufeffwho,says\nbob,says\n")
    assert table.lines.tolist() == [2, 4] and "repeated header on line 3" in table.notes[1]


def test_the_second_reading_keeps_each_spelling(read):
    table = read(column_of("7", "7.0", "TRUE", "true", "a\u00a0b"), reading=2)
    assert table.ids("a")[0] == table.categories("a")[0] == ["7", "7.0", "TRUE", "a\u00a0b", "true"]
    assert read('{"a": true}\n', reading=2).text("a").tolist() == ["true"]
    assert read(column_of("44197", "2021-01-03"), reading=2).date_order("a") is None


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("a,b\n,\n1,2\n\n,\n3,4\n,\n\n", [2, 3, 5, 6, 7]),
        ("Title,\n,\na,b\n1,2\n3,4\n", [4, 5]),
        ('a\n1\n\n2\n""\n\n', [2, 3, 4, 5]),
        ('{"a": null}\n{"a": 1}\n\n{}\n', [1, 2, 4]),
        ("a,b\nGood,1\nAverage,2\n", [2, 3]),
    ],
)
def test_every_row_is_kept_for_predicting(read, content, lines):
    assert read(content, every_row=True).lines.tolist() == lines


@pytest.mark.parametrize("save", ["to_excel", "to_parquet"])
def test_an_empty_row_keeps_its_place_in_sheets_and_parquet(tmp_path, save):
    frame = pd.DataFrame({"a": [1, None, 3], "b": ["x", None, "y"]})
    getattr(frame, save)(tmp_path / "a.xlsx", index=False)
    np.testing.assert_array_equal(
        read_table(tmp_path / "a.xlsx", every_row=True).numbers("a"), frame.a
    )


@pytest.mark.parametrize(
    ("name", "cells", "identifies"),
    [
        ("lastName", ["Ng", "Roy", "Diaz"], True),
        ("contact", ["a@example.org", "b@example.org"], True),
        ("Phone number", ["+41 79 555 01 23", "0795550124"], True),
        ("phone", ["Android", "iPhone", "other"], False),
        ("minutes_on_phone", ["12.3456789", "1.23456789", "7.25"], False),
        ("last_email", ["2024-01-31", "2024-02-01", "2024-03-01"], False),
        ("city name", ["Bern", "Oslo", "Rome"], False),
    ],
)
def test_a_column_that_identifies_people_is_not_stored(read, name, cells, identifies):
    table = read(f"{name},size\n" + "".join(f"{cell},1\n" for cell in cells * 10))
    fitted = Schema.fit(table, table.names)
    assert (fitted.columns[0].width == 0) == identifies
    assert ("identifies people" in " ".join(fitted.warnings(table))) == identifies
    assert Schema.fit(table, table.names, [name]).columns[0].width == len(cells)
