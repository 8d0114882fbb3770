"""A receipt is true: what it does not list is not in the run's folder."""

import dataclasses
import json
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.runs.storage import checkpoints, receipts
from fedjax_unlearn.runs.storage.store import Store
from tests import samples

COLUMNS = {"label_column": "grade", "client_column": "shop", "hidden": (4,), "batch_size": 8}
STEPS = ["train", "audit", "purge", "export", "other", "rows", "class", "erase", "update"]
METHODS = ["auto", "retrain", "secant", "coupled", "drop", "fedrecovery", "finetune"]
WORDS, NUMBER = ["zanzibar", "insolvent"], 7.318529


def sales():
    """The shop D has a town, a grade and a weight of its own."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"shop": np.repeat(list("ABCDE"), 12)})
    table["town"] = np.resize(["Oslo", "Bergen"], 60)
    table["weight"] = rng.normal(5, 1, 60).round(2)
    table["grade"] = np.resize(["fine", "fine", "late"], 60)
    table.loc[table.shop == "D", ["town", "weight"]] = WORDS[0], NUMBER
    table.loc[38:43, "grade"] = WORDS[1]
    return table


def needles(table):
    """The leaver's values, and statistics that hold them, as text and as bits."""
    numbers = [NUMBER, table.weight.mean(), table.weight.std(ddof=0)]
    found = [text.encode() for text in (*WORDS, *(str(x)[:8] for x in numbers))]
    return found + [struct.pack(kind, x) for x in numbers for kind in ("<f", "<d")]


def holders(run, wanted):
    """The run's files, and checkpoints when unpacked, in which any of these bytes occur."""
    store, contents = Store(run.workdir), {}
    for path in filter(Path.is_file, run.workdir.rglob("*")):
        contents[path.relative_to(run.workdir).as_posix()] = path.read_bytes()
    for file in store.manifest().files():
        if (run.workdir / file.path).is_dir():
            leaves = checkpoints.load(store, file)[0].values()
            contents[file.path] = b"".join(leaf.tobytes() for leaf in leaves)
    return [name for name, content in contents.items() if any(x in content for x in wanted)]


def play(step, run, table, data):
    """Takes a step, and returns the table. A refusal is an outcome like any other."""
    try:
        if step == "train":
            run.train(run.status()["round"] + 1)
        elif step == "export":
            np.savez(run.workdir / "mine.npz", **run.export())
        elif step == "other":
            run.forget(["E"], "coupled")
        elif step == "rows":
            run.forget(rows=table.index.get_indexer([36]), method="drop")
        elif step == "class":
            run.forget(classes=[WORDS[1]], method="retrain")
        elif step == "erase":
            table = table[table.shop != "D"] if "D" in run.status()["forgotten"] else table[1:]
            table.to_csv(data, index=False)
            run.update(accept_changes=True)
        else:
            getattr(run, step)()
    except InputError:
        pass
    return table


@pytest.mark.slow
@settings(max_examples=5, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(*[st.lists(st.sampled_from(STEPS), max_size=3)] * 2, st.sampled_from(METHODS))
@example(["class", "rows"], ["audit", "export"], "retrain")
@example([], ["erase", "audit"], "fedrecovery")
def test_after_a_purge_no_byte_of_the_leaver_is_left(before, after, method):
    with tempfile.TemporaryDirectory() as folder:
        table, data = sales(), Path(folder, "sales.csv")
        table.to_csv(data, index=False)
        run, wanted = Run.create(Path(folder, "run"), dataset=data, **COLUMNS), needles(table)
        run.train(2)
        assert all(holders(run, [one]) for one in (wanted[0], wanted[1], wanted[3]))
        for step in before:
            table = play(step, run, table, data)
        try:
            run.forget(["D"], method)
        except InputError:  # A purge has taken the history that it needs.
            run.forget(["D"])
        for step in after:
            table = play(step, run, table, data)
        run.purge()

        assert holders(run, wanted) == []
        receipt, has_export = run.receipt("D"), (run.workdir / "mine.npz").exists()
        expected = ["model"] * (not receipt["exact_since"]) + ["foreign"] * has_export
        assert [one["kind"] for one in receipt["remains"]] == expected
        assert bool(receipt["cleared"]) == (not expected)


def test_a_run_of_format_2_loses_its_remains_at_the_next_purge(tmp_path):
    """It retrained without C, removed D approximately, and was purged. Both had a grade alone."""
    folder = shutil.copytree(
        Path(__file__).parent / "fixtures" / "format-2-table", tmp_path / "old"
    )
    run, data = Run.open(folder / "run"), folder / "data.csv"
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(run.predict(data), expected["now"], atol=1e-5)
    words = [word.encode() for word in (*WORDS, "vanished")]
    assert len(holders(run, words)) == 2
    assert [one["kind"] for one in run.receipt("C")["remains"]] == ["notes"]
    assert "fitted to their rows" in run.receipt("D")["remains"][0]["what"]

    run.purge(dataset=data)

    assert holders(run, words) == [] and run.receipt("C")["remains"] == []
    assert [one["what"] for one in run.receipt("D")["remains"]] == ["the training state"]
    assert run.train(5, dataset=data)["round"] == 5


def test_users_files_are_listed_and_never_deleted_and_no_output_replaces_ours(run, tmp_path):
    for output in ("model.npz", "served", "checkpoints/best.npz"):
        with pytest.raises(InputError, match=r"--output (is within|would put)"):
            run.export(run.workdir / output)
    for output in ("report.csv", "history/p.csv"):
        with pytest.raises(InputError, match="among the run's files"):
            run.predict(np.zeros((1, 6)), run.workdir / output)
    mine = [run.workdir / "checkpoints" / "best.npz", run.workdir / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    run.forget(["a"], "retrain")
    run.receipt("a", run.workdir / "a.html")
    (left,) = run.purge()["remains"]
    assert (left["kind"], left["paths"]) == ("foreign", ["checkpoints/best.npz", "notes.txt"])
    for path in mine:
        path.unlink()
    assert run.purge()["remains"] == [] and run.receipt("a")["cleared"]


@pytest.mark.slow
def test_a_leavers_own_test_and_validation_rows_leave_with_it(tmp_path):
    def train(name, clients):
        (folder := tmp_path / f"{name}-data").mkdir()
        for client in clients:
            x, y = samples.rows_of(client)
            held_out = {"x_val": x[:4], "y_val": y[:4], "x_test": x[4:8], "y_test": y[4:8]}
            np.savez(folder / f"{client}.npz", x=x[8:], y=y[8:], **held_out)
        return samples.train(tmp_path / name, folder, 2, selection="flrd", eval_every=1)

    run, fresh = train("run", "abc"), train("fresh", "bc")
    run.forget(["a"], "retrain")
    samples.assert_same_model(run, fresh)
    assert len({(one.workdir / "metrics.jsonl").read_text() for one in (run, fresh)}) == 1


def test_a_forgotten_class_stays_out_once_its_name_and_its_hashes_are_gone(tmp_path):
    table = sales()
    run = Run.create(tmp_path / "own", dataset=table, **COLUMNS)
    run.forget(classes=[WORDS[1]])
    run.purge()
    newcomer = table[table.shop == "D"].assign(shop="F")
    assert run.update(pd.concat([table, newcomer]))["joined"] == ["F"]
    assert holders(run, [WORDS[1].encode()]) == [] and run.status()["format"] == 3

    run = Run.create(tmp_path / "made-up", dataset=table, **COLUMNS | {"client_column": None})
    run.forget(classes=["late"])
    run.purge()
    with np.load(next((run.workdir / "partition").iterdir())) as partition:
        assert len(partition["hashes"]) == np.sum(table.grade != "late")
    assert run.receipt()["remains"] == []


def test_a_receipt_measures_each_file_once_and_grows_with_the_requests(run, monkeypatch):
    run.forget(["a"], "drop")
    store, measured = Store(run.workdir), []
    manifest = store.manifest()
    monkeypatch.setattr(store, "size_of", lambda file: measured.append(file) or 1)

    def cost(count):
        measured.clear()
        numbers, (entry,) = range(1, count + 1), manifest.ledger
        many = dataclasses.replace(
            manifest,
            ledger=tuple(entry | {"request": n} for n in numbers),
            snapshots={str(n): manifest.checkpoint for n in numbers},
        )
        size = len(json.dumps(receipts.receipt(store, many)))
        return np.array([len(measured), size])

    assert (cost(1000) <= 10.1 * cost(100)).all()
