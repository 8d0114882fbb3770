"""`fedjax-unlearn forest`, from a table to a verified deletion."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.cli import main
from fedjax_unlearn.forest import DareForestClassifier

ROLES = "--label_column=species --id_column=id --client_column=owner"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs an action in a folder with `all.csv`, and returns its JSON or its error."""
    monkeypatch.chdir(tmp_path)
    x, y = load_iris(return_X_y=True)
    table = pd.DataFrame(x, columns=list("abcd")).assign(
        id=[f"{at:03}" for at in range(150)],
        owner=["007", "7", "NA"] * 50,
        soil=["its own", "clay", "sand"] * 50,
        species=np.array(["setosa", "versicolor", "virginica"])[y],
    )
    table.to_csv("all.csv", index=False)
    table[table["owner"] == "007"].to_csv("leaver.csv", index=False)
    table[table["owner"] != "007"].iloc[::-1, ::-1].to_csv("rest.csv", index=False, sep=";")

    def run_action(line):
        status = main(["forest", *line.split(), "--json"])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run_action


def test_deleting_a_client_gives_the_file_of_a_table_that_never_held_it(run):
    fitted = run(f"fit --forest=f --dataset=all.csv {ROLES}")
    assert (fitted["rows"], fitted["held_out_rows"]) == (150, 30)
    assert fitted["accuracy"] > 0.8
    whole = Path("f").read_bytes()
    Path(".f.0123abcd.partial").write_bytes(whole)

    assert run("delete --forest=f --clients=007")["deleted"] == 50
    run(f"fit --forest=g --dataset=rest.csv {ROLES}")
    assert Path("f").read_bytes() == Path("g").read_bytes()
    assert not list(Path().glob("*.partial"))
    for source in ("", "--dataset=all.csv"):
        verified = run(f"verify --forest=f {source}")
        assert verified["hash"] == verified["refit_hash"]

    assert run("add --forest=f --dataset=leaver.csv")["rows"] == 150
    assert Path("f").read_bytes() == whole


@pytest.mark.parametrize("request_flag", ["--rows=Qid", "--clients=Qowner"])
def test_no_byte_in_the_folder_recalls_a_deleted_row(run, request_flag):
    table = pd.read_csv("all.csv", dtype=str, keep_default_na=False)
    table = table.assign(day=["2020-01-02", "2021-03-04"] * 75, flag=["0", "1"] * 75, rare="")
    numbers = {"a": 91.03125, "b": -7654.375, "c": 3.14159, "d": 1e-7, "flag": 77.5, "rare": 41.25}
    texts = {
        "id": "Qid",
        "owner": "Qowner",
        "soil": "Qsoil",
        "species": "Qspecies with a long name",
    }
    table.loc[150] = texts | {"day": "1987-06-05"} | {key: str(x) for key, x in numbers.items()}
    table.to_csv("with.csv", index=False)
    table[:150].to_csv("without.csv", index=False)
    days = np.datetime64("1987-06-05").astype(int)
    values = [*numbers.values(), days, hashing.hash_of("category", "Qsoil") >> 11]
    stored = [np.float64(value).tobytes() for value in values]
    stored += [b"Qid", b"Qowner", texts["species"].encode("utf-32-le")]

    def found(words):
        files = [path.read_bytes() for path in Path("kept").iterdir()]
        return [word for word in words if any(word in file for file in files)]

    Path("kept").mkdir()
    run(f"fit --forest=kept/f --dataset=with.csv {ROLES}")
    assert found(stored) == stored
    assert run(f"delete --forest=kept/f {request_flag}")["deleted"] == 1
    assert found([*stored, *(cell.encode() for cell in table.loc[150])]) == []
    run(f"fit --forest=never --dataset=without.csv {ROLES}")
    assert Path("kept/f").read_bytes() == Path("never").read_bytes()


def test_predictions_match_columns_by_name_and_take_unseen_categories(run):
    run(f"fit --forest=f --dataset=rest.csv {ROLES}")
    assert run("predict --forest=f --input=all.csv --output=p.npy")["shape"] == [150, 3]
    table = pd.read_csv("all.csv")
    expected = DareForestClassifier.load("f").predict_proba(table[[*"abcd", "soil"]])
    np.testing.assert_array_equal(np.load("p.npy"), expected)
    run("predict --forest=f --input=all.csv --output=p.csv")
    assert (pd.read_csv("p.csv")["prediction"] == table["species"]).mean() > 0.9


def test_a_forest_from_python_works_with_the_command(run):
    x, y = load_iris(return_X_y=True)
    forest = DareForestClassifier(5).fit(x.astype(np.float32), y)
    forest.save("f")
    np.savez("x.npz", x=x)
    run("delete --forest=f --rows=3,70")
    run("predict --forest=f --input=x.npz --output=p.npy")
    expected = forest.delete([3, 70]).predict_proba(x.astype(np.float32))
    np.testing.assert_array_equal(np.load("p.npy"), expected)


def test_verify_fails_for_other_trees_or_other_data(run):
    run(f"fit --forest=f --dataset=all.csv {ROLES}")
    Path("changed.csv").write_text(Path("all.csv").read_text().replace("5.1", "5.2", 1))
    assert "hashes differ" in run("verify --forest=f --dataset=changed.csv")
    forest = DareForestClassifier.load("f")
    nodes = forest._fitted.ensemble.trees.nodes
    nodes["child"][0, 0] = 0
    forest.save("f")
    assert "hashes differ" in run("verify --forest=f")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prune", "one of: fit, delete"),
        ("delete --forest=f", "--rows or --clients"),
        ("delete --forest=f --rows=000,7", "no row with id '7'"),
        ("delete --forest=f --clients=007,7,NA", "every row"),
        ("delete --forest=nowhere --rows=1", "no saved forest"),
        ("delete --forest=all.csv --rows=1", "not a saved forest"),
        ("add --forest=f --dataset=leaver.csv", "already has a row with id '000'"),
        ("verify --forest=f --dataset=rest.csv", "lacks rows"),
        ("predict --forest=f --input=all.csv --output=all.csv", "would replace"),
        (f"fit --forest=f --dataset=rest.csv {ROLES}", "--overwrite"),
        ("fit --forest=g --dataset=all.csv", "--label_column is required"),
        ("fit --forest=g --dataset=all.csv --label_column=a", "line 2: the label 5.1"),
        (f"fit --forest=g --dataset=all.csv {ROLES} --id_column=soil", "line 5: the id"),
        (f"fit --forest=g --dataset=all.csv {ROLES} --row_fraction=2", "row_fraction"),
    ],
)
def test_bad_input_names_its_cause_and_changes_no_file(run, line, message):
    run(f"fit --forest=f --dataset=all.csv {ROLES} --n_estimators=2 --test_fraction=0")
    before = {path: path.read_bytes() for path in Path().glob("[!.]*")}
    assert message in run(line)
    assert {path: path.read_bytes() for path in Path().glob("[!.]*")} == before


@pytest.mark.slow
def test_it_loads_no_jax_and_without_numba_says_what_to_install(run):
    code = f"""
import sys
from fedjax_unlearn.cli import main
line = "forest fit --forest=f --dataset=all.csv {ROLES}".split()
sys.modules["numba"] = None
assert main(line) == 1
del sys.modules["numba"]
assert main(line) == main(["forest", "verify", "--forest=f"]) == 0 and "jax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert 'pip install "fedjax-unlearn[forest]"' in done.stderr
    assert "Read 150 rows of 3 clients" in done.stderr
    assert "Held-out accuracy" in done.stdout
    assert "The hashes agree" in done.stdout


def test_adult_by_name(run, real_data):
    fitted = run(f"fit --forest=f --dataset=adult --data_dir={real_data / 'adult'}")
    assert (fitted["rows"], fitted["held_out_rows"]) == (32_561, 16_281)
    assert fitted["accuracy"] >= 0.86
