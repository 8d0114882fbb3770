"""However a table is saved, it gives the same cells, or an error that names the place."""

import csv
import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables import Schema, files, named, read_table, reading

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
CLEAN = "client,size,city\n007,1.5,Zürich\n7,2.25,Oslo\nNA,,Oslo\n"


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            # Without a date: these bytes go into test ids, on which all workers must agree.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def assert_is_clean(table):
    assert table.text("client").tolist() == ["007", "7", "NA"]
    np.testing.assert_array_equal(table.numbers("size"), [1.5, 2.25, np.nan])
    assert table.text("city").tolist() == ["Zürich", "Oslo", "Oslo"]


words = st.text('abéü ,;|"\n', max_size=6).map(lambda middle: f"x{middle}y")
numbers = st.integers(-(10**7), 10**7).map(lambda cents: cents / 100)


@SEEDED
@given(
    rows=st.lists(st.tuples(words, numbers, st.none() | numbers), min_size=2, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Sales"]], [["Sales", "", ""], []], [["As of", "May"], []]]),
    gap=st.sampled_from([[], [[]], [["", "", ""]]]),
    missing=st.sampled_from(["", "NA", "n/a", "?", "NULL", "#N/A"]),
    pack=st.sampled_from([bytes, gzip.compress, lambda content: zipped(a=content)]),
)
def test_every_way_of_saving_gives_the_same_cells_and_true_lines(
    read, rows, delimiter, mark, encoding, line_end, quoting, title, gap, missing, pack
):
    text, lines = "", []

    def write(fields):
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(fields)
        return line.getvalue().removesuffix("\r\n") + line_end

    for fields in [*title, [" Name", "AMOUNT ", "extra  cost"]]:
        text += write(fields)
    for name, *values in rows:
        lines.append(len(text.splitlines()) + 1)
        cells = [missing if one is None else f"{one:.2f}".replace(".", mark) for one in values]
        text += "".join(map(write, [[name, *cells], *gap]))

    table = read(pack(text.encode(encoding)))

    names, amounts, costs = zip(*rows, strict=True)
    assert table.text("name").tolist() == list(names)
    assert table.numbers("amount").tolist() == list(amounts)
    np.testing.assert_array_equal(table.numbers("Extra cost"), np.array(costs, float))
    assert table.lines.tolist() == lines


@SEEDED
@given(
    st.sampled_from([CLEAN.encode(), gzip.compress(CLEAN.encode(), mtime=0), zipped(a=CLEAN)]),
    st.integers(0, 140),
    st.integers(0, 5),
    st.binary(max_size=4),
)
def test_a_damaged_file_is_read_or_refused_by_name(read, content, at, length, junk):
    try:
        table = read(content[:at] + junk + content[at + length :])
        assert np.isfinite(Schema.fit(table, table.names).encode(table)).all()
    except InputError as error:
        assert "data.csv" in str(error)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", "::"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",,\n").replace("city,,", "city"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# made by hand\n# in May\n" + CLEAN,
        CLEAN.replace("ü", "u\u0308"),
        zipped(**{"README.txt": "hello", "a/b.csv": CLEAN, "__MACOSX/a/._b.csv": "x"}),
    ],
)
def test_other_dialects(read, content):
    table = read(content)
    assert table.names == ("client", "size", "city")
    assert_is_clean(table)


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        *((cell, "cp1252") for cell in ["é", "ÿ", "Ñ", "€5", "“œ”", "µg/m³"]),
        *((cell, "utf-8") for cell in ["é", "Ñ", "µg/m³", "北京", "é encoding: latin-1"]),
        ("a\x81b", "latin-1"),
        ("北京", "utf-16"),
    ],
)
def test_one_cell_is_enough_to_show_the_encoding(read, cell, encoding):
    assert read(f"a,b\n{cell},1\n".encode(encoding)).text("a").tolist() == [cell]


@pytest.mark.parametrize(("save", "module"), [("to_excel", "openpyxl"), ("to_parquet", "pyarrow")])
def test_spreadsheets_and_parquet(read, save, module, monkeypatch):
    pytest.importorskip(module)
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"client": str}, na_filter=False)
    buffer = io.BytesIO()
    getattr(frame.assign(size=[1.5, 2.25, None]), save)(buffer, index=False)
    content = buffer.getvalue()
    assert_is_clean(read(content))
    with pytest.raises(InputError, match=r"data\.csv"):
        read(content[:-40])
    for name in (module, "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match="pip install"):
        read(content)


@pytest.mark.parametrize(
    ("content", "names", "num_rows"),
    [
        ("5.1,3.5,a\n4.9,3.0,b\n", ("column_1", "column_2", "column_3"), 2),
        ("red,small\nred,big\nblue,small\n", ("column_1", "column_2"), 3),
        ("colour,size\nred,big\n", ("colour", "size"), 1),
        ("0,1,2,label\n0.5,0.1,3,1\n", ("0", "1", "2", "label"), 1),
        (",a,b\n0,1.5,x\n1,2.5,y\n", ("column_1", "a", "b"), 2),
        ("size\n1\n2\n", ("size",), 2),
        ("As of,May\n\na,b,c\nx,1,\ny,2,\n", ("a", "b", "c"), 2),
    ],
)
def test_headers_are_told_from_rows(read, content, names, num_rows):
    table = read(content)
    assert (table.names, len(table)) == (names, num_rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "8,1.0\n", "line 5: expected 3 fields and found 2"),
        (CLEAN + "8,1,0,Oslo\n", "line 5: expected 3 fields and found 4"),
        ("a,b,c\nr1,1,2,3\nr2,4,5,6\n", "line 2: expected 3 fields and found 4"),
        (CLEAN + '8,1.0,"Oslo\n9,2.0,Bern\n', "line 5: a quoted field is not closed"),
        ("a,b, A\n1,2,3\n", "line 1: columns 1 and 3 are both called"),
        ("a,b\n", "no rows"),
        ("\n \n", "is empty"),
        (b"\x89PNG\0\0", "binary"),
        (CLEAN.encode("utf-16-le"), "unusual encoding"),
        (b"\xef\xbb\xbf" + CLEAN.encode("latin-1"), "damaged"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot be unpacked"),
        (zipped(**{"a.csv": CLEAN, "b.csv": CLEAN}), "holds 'a.csv', 'b.csv'"),
        ("," * reading.MAX_COLUMNS + "x\n", "20,001 columns"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_files_are_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: zipped(a=content)])
def test_the_size_limit_counts_unpacked_bytes(read, pack, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        read(pack(b"a,b\n" + b"1,2\n" * 1000))


def test_an_archive_writes_nothing(tmp_path):
    path = tmp_path / "inner" / "data.zip"
    path.parent.mkdir()
    path.write_bytes(zipped(**{"../escaped.csv": CLEAN}))
    assert_is_clean(read_table(path, member="escaped.csv"))
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_given_names_make_the_first_line_a_row(read):
    table = read('1::"Great" Cats, The\n2::Up\n', names=["item", "title"], delimiter="::")
    assert table.text("title").tolist() == ['"Great" Cats, The', "Up"]


def test_reading_loads_no_jax():
    code = "import sys, fedjax_unlearn.tables.named; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_public_tables_load_as_they_are(real_data):
    train, test, label = named.read_adult(real_data / "adult")
    assert (len(train), len(test), test.lines[0]) == (32_561, 16_281, 2)
    assert set(test.labels(label)) == set(train.labels(label)) == {"<=50K", ">50K"}
    schema = Schema.fit(train, train.names_without(label))
    assert schema.encode(test).shape == (16_281, 108)
    assert not schema.warnings(train)

    assert len(named.read_iris(real_data / "iris").train) == 150
    bank = read_table(real_data / "bank-marketing" / "bank-additional-full.csv")
    assert (len(bank), bank.numbers("cons.price.idx")[0]) == (41_188, 93.994)
    assert "Misérables, Les (1995)" in read_table(real_data / "ml-1m/movies.dat").text("column_2")
    assert len(read_table(real_data / "ml-100k" / "u.item")) == 1682
    assert len(read_table(real_data / "ml-latest-small" / "movies.csv")) == 9742


def test_a_cover_sheet_is_passed_over(read):
    book, buffer = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    book.active.append(["Exported in May"])
    sheet = book.create_sheet("Sales")
    for row in [[], [None, "client", "size"], [None, 7, 1.5]]:
        sheet.append(row)
    book.save(buffer)
    table = read(buffer.getvalue())
    assert (table.names, table.notes) == (("client", "size"), ("sheet 'Sales'",))
    assert (table.ids("client")[0], table.place(0)[-5:]) == (["7"], "row 3")
