"""Numbers, categories, ids and labels, and what is fitted to them."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import Schema, features, schema


def column_of(*cells, delimiter=","):
    return f"a{delimiter}b\n" + "".join(f'"{cell}"{delimiter}x\n' for cell in cells)


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1,234", "2,5"], ",", [1.234, 2.5]),
        (["1,234", "2.5"], ",", [1234, 2.5]),
        (["1.234", "1.234,5"], ";", [1234, 1234.5]),
        (["1,234", "5,678"], ";", [1.234, 5.678]),
        (["1.234", "5.678"], ";", [1.234, 5.678]),
        (["$1,200.50", "(3.5)", "−2", "7%", "1e3", ".5"], ",", [1200.5, -3.5, -2, 0.07, 1e3, 0.5]),
    ],
)
def test_number_formats(read, cells, delimiter, expected):
    assert read(column_of(*cells, delimiter=delimiter)).numbers("a").tolist() == expected


def test_an_ambiguous_comma_is_settled_by_other_columns_or_refused(read):
    assert read("a\tb\n1,234\t0,5\n").numbers("a").tolist() == [1.234]
    assert read("a\tb\n1,234\t0.5\n").numbers("a").tolist() == [1234]
    with pytest.raises(InputError, match=r"line 3, column 'a': '1,234' has a decimal comma or"):
        read(column_of("12", "1,234")).numbers("a")


@pytest.mark.parametrize("typo", ["3O", "1.2.3", "1,5", "inf", "1e999", "1_0", "#DIV/0!"])
def test_one_typo_in_a_number_column_is_pointed_at(read, typo):
    table = read(column_of("1.5", "2.5", typo, "4.5"))
    with pytest.raises(InputError, match=r"data\.csv, line 4, column 'a'.*is not a number"):
        Schema.fit(table, ["a"])
    assert typo in Schema.fit(table, ["a"], category_columns=["A"]).columns[0].categories


def test_a_mixed_column_is_categories_with_a_warning(read):
    table = read(column_of(*["2", "3", "4", "5more"] * 10))
    fitted = Schema.fit(table, ["a"])
    assert fitted.columns[0].categories == ("2", "3", "4", "5more")
    assert "'5more'" in fitted.warnings(table)[0]


def test_categories_that_differ_only_in_case_get_a_warning(read):
    table = read(column_of("Web", "app", "web", "app"))
    fitted = Schema.fit(table, ["a"])
    assert fitted.columns[0].categories == ("Web", "app", "web")
    (warning,) = fitted.warnings(table)
    assert "'Web', 'web', which differ only in letter case" in warning


def test_ids_stay_text(read):
    ids, codes = read(column_of("7", "007", "NA", " 7 ")).ids("a")
    assert (ids, codes.tolist()) == (["007", "7", "NA"], [1, 0, 2, 1])
    with pytest.raises(InputError, match="line 3, column 'a': an empty cell is no id"):
        read(column_of("7", "")).ids("a")


def test_labels(read):
    assert read(column_of("1", "2.0")).labels("a").dtype == np.int64
    assert read(column_of("1", "2.5")).labels("a").tolist() == [1, 2.5]
    assert read(column_of("none", "mild", "-")).labels("a").tolist() == ["none", "mild", "-"]
    for gap in ("", "?", "None"):
        with pytest.raises(InputError, match=r"line 3.*no label"):
            read(column_of("1", gap, "2")).labels("a")


def test_new_rows_are_matched_by_name_and_may_hold_unseen_categories(read):
    table = read("size,city\n1,Bern\n3,Oslo\n,Oslo\n")
    fitted = Schema.fit(table, table.names)
    assert Schema.from_json(json.loads(json.dumps(fitted.to_json()))) == fitted
    new = read("other, SIZE ,City\nx,4,Oslo\ny,?,Rome\n")
    assert fitted.encode(new).tolist() == [[0, 1, 2, 0], [0, 0, 0, 1]]
    with pytest.raises(InputError, match="has no column 'city'"):
        fitted.encode(read("size\n1\n"))


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.floats(allow_infinity=False), st.sampled_from(["a", "b", "c", ""]), st.booleans()
        ),
        min_size=1,
    ),
    st.randoms(use_true_random=True),
)
def test_fitting_to_some_rows_equals_a_file_that_never_held_the_others(read, rows, random):
    def save(some):
        return read("size,kind,client\n" + "".join(f"{x},{kind},c\n" for x, kind, _ in some))

    kept = [0, *(at for at, row in enumerate(rows) if row[2] and at)]
    whole = save([*rows, ("a typo", "its own", False)])
    fitted = Schema.fit(whole.take(kept), ["size", "kind"])
    alone = save(random.sample([rows[at] for at in kept], len(kept)))
    assert fitted == Schema.fit(alone, ["kind", "size"])
    assert np.isfinite(fitted.encode(alone)).all()


def test_names_and_ids_get_a_warning(read):
    rows = "".join(f"{at},p{at},{at % 3},{at * 7 % 11},{at % 2}\n" for at in range(30))
    table = read("row,person,storeId,paid,valid\n" + rows)
    warnings = Schema.fit(table, table.names).warnings(table)
    assert [text.split("'")[1] for text in warnings] == ["person", "row", "storeId"]
    assert ["--ignore_columns" in text for text in warnings] == [True, True, False]
    assert "--category_columns" in warnings[2]  # Three stores are kinds, and no ids.


def test_it_says_what_was_read(read):
    table = read("Shop\nsize;city\n1,5;Bern\n\n;Oslo\n2;Oslo\n")
    first, *rest = Schema.fit(table, table.names).describe(table, num_clients=2).splitlines()
    assert "3 rows of 2 clients" in first
    assert "semicolons; a title above line 2 passed over; 1 empty row passed over" in first
    assert rest == ["  Numbers: size", "  Categories: city (2)", "  With gaps: size"]


def test_limits_on_categories_and_inputs(read, monkeypatch):
    table = read(column_of(*(f"v{at}" for at in range(features.MAX_CATEGORIES + 1))))
    with pytest.raises(InputError, match=r"10,001 different values.*--ignore_columns"):
        Schema.fit(table, ["a"])
    monkeypatch.setattr(schema, "MAX_ENCODED_CELLS", 1000)
    with pytest.raises(InputError, match="widest column is 'a'"):
        Schema.fit(table.take(slice(50)), ["a", "b"]).encode(table)


def test_a_row_of_totals_amid_the_rows_gets_a_warning(read):
    table = read("shop,sales\na,1\nb,2\nTotal:,3\nc,4\n")
    (warning,) = Schema.fit(table, ["sales"]).warnings(table)
    assert "line 4 looks like a row of totals" in warning


def test_units_under_the_header_and_totals_at_the_foot_are_no_rows(read):
    table = read("shop,mass,sales\n,kg,EUR\na,1,10\nb,2,30\nTotal,3,40\n")
    assert table.numbers("sales").tolist() == [10, 30] and table.lines.tolist() == [3, 4]
    assert "units on line 2" in table.notes[1] and "totals on line 5" in table.notes[2]


def test_a_row_of_dashes_under_the_header_is_one_of_units(read):
    assert read("shop,mass\n,-\na,1\nb,2\n").lines.tolist() == [3, 4]


@pytest.mark.parametrize("twin", ["Oslo.", "\uff2fslo"])
def test_a_category_that_is_spelt_in_two_ways_gets_a_warning(read, twin):
    table = read(column_of("Oslo", twin, "Oslo", "Oslo"))
    assert "read as different categories" in Schema.fit(table, ["a"]).warnings(table)[0]


def test_the_first_reading_keeps_totals_and_has_no_dates(read):
    table = read("day,sales\n2024-01-01,1\n2024-01-02,2\nTotal,3\n", reading=1)
    assert Schema.fit(table, ["day"]).columns[0].categories == ("2024-01-01", "2024-01-02", "Total")


@pytest.mark.parametrize(
    "cells",
    [("1970-01-02", "1970-02-13"), ("02/01/1970", "13/02/1970"), ("1/2/70", "Feb 13, 1970")],
)
def test_a_date_is_a_number_of_days(read, cells):
    table = read(column_of(*cells, "1970-01-01"))
    assert table.days("a", "month first").tolist() == [1, 43, 0]


def test_dates_whose_order_nothing_shows_stay_categories_with_a_warning(read):
    table = read(column_of("01/02/2024", "03/02/2024"))
    fitted = Schema.fit(table, ["a"])
    assert fitted.columns[0].kind == "categories"
    assert "the day or the month" in fitted.warnings(table)[0]


def test_heavy_tails_are_compressed_and_normal_ones_are_not(read):
    normal = np.random.default_rng(0).normal(size=2000)
    for values, is_heavy in ((normal, False), (np.exp(2 * normal), True)):
        table = read(column_of(*values.round(4)))
        fitted = Schema.fit(table, ["a"])
        assert bool(fitted.columns[0].spread) == is_heavy
        # Standardising alone would leave the log-normal's largest value at over 20.
        assert np.abs(fitted.encode(table)).max() < 7


def test_codes_among_numbers_are_categories_and_no_typos(read):
    table = read(column_of(*range(400, 440), "V57", "E909"))
    assert len(Schema.fit(table, ["a"]).columns[0].categories) == 42


def test_an_empty_column_takes_anything_later(read):
    fitted = Schema.fit(read("a,b\n,1\n,3\n"), ["a", "b"])
    assert fitted.encode(read("a,b\ncalled,3\n")).tolist() == [[1]]


def test_columns_may_be_set_apart_by_spaces(read):
    table = read("A11   6 1169.5\nA12  48 5951\nA11  12 2096 \n")
    assert table.numbers("column_3").tolist() == [1169.5, 5951, 2096]
