"""An exported folder predicts as its run does, once the run and the data are gone."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import cli
from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.serving import Exported
from tests import samples


def exported(run, *data):
    run.export(folder := run.workdir.with_name("served"))
    shutil.rmtree(run.workdir)
    for path in data:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return folder


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_a_table_model(tmp_path):
    rng = np.random.default_rng(0)
    shop = np.repeat(["north", "south", "leaver"], 100)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=300), "D")
    columns = {"shop": shop, "day": days, "sum": rng.lognormal(3, 2, 300)}
    columns["way"] = np.where(shop == "leaver", "pigeon", rng.choice(["web", "app", ""], 300))
    table = pd.DataFrame(columns | {"y": rng.choice(["yes", "no"], 300)})
    for name in ("data.csv", "new.csv"):
        table.to_csv(tmp_path / name, index=False)
    options = {"label_column": "y", "client_column": "shop", "freeze": ["Dense_0/bias"]}
    run = samples.train(tmp_path / "run", tmp_path / "data.csv", 2, **options)
    run.forget(["leaver"])
    expected = run.predict(table)
    folder = exported(run, tmp_path / "data.csv")
    assert b"leaver" not in contents(folder) and b"pigeon" not in contents(folder)
    line = f"predict --exported={folder} --input={tmp_path}/new.csv --output={tmp_path}/p.npy"
    assert cli.main(line.split()) == 0
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), expected, atol=1e-6)
    assert Exported(folder).classes == ["no", "yes"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "examples.own_models:linen"])
def test_an_image_model_and_one_with_statistics(tmp_path, model):
    rng, shape = np.random.default_rng(0), (8, 8, 1) if model == "cnn" else (5,)
    x = rng.integers(256 if model == "cnn" else 3, size=(40, *shape), dtype=np.uint8)
    np.savez(data := tmp_path / "data.npz", x=x, y=np.arange(40) % 3, client=np.arange(40) % 2)
    run = samples.train(tmp_path / "run", data, 1, model=model)
    expected, served = run.predict(x), Exported(exported(run, data))
    for size in (1, 40):
        np.testing.assert_allclose(served.predict(x[:size]), expected[:size], atol=1e-6)
    with pytest.raises(InputError, match="not a recommender"):
        served.recommend("a")


@pytest.mark.slow
def test_a_recommender(tmp_path):
    data = samples.save_ratings(tmp_path / "ratings", range(1, 5))
    run = Run.create(tmp_path / "run", dataset=data, eval_every=0)
    run.train(2)
    run.forget(["1"], "drop")
    pairs = {"user": ["2", "3", "nobody", "4"], "item": ["1", "99", "2", "nothing"]}
    expected, best = run.predict(pairs), run.recommend("2", 20)
    served = Exported(folder := exported(run, data))
    np.testing.assert_allclose(served.predict(pairs), expected, atol=1e-6)
    about = json.loads((folder / "model.json").read_text())
    assert about["users"] == ["2", "3", "4"]
    seen = set(about["items"]) - {one["item"] for one in best}
    assert served.recommend("2", 20, seen) == [pytest.approx(one, abs=1e-6) for one in best]


def test_it_replaces_only_an_export_and_notices_damage(run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "model.json").write_text("mine")
    for path, cause in ((tmp_path / "mine", "no exported model"), (run.workdir / "x", "within")):
        with pytest.raises(InputError, match=cause):
            run.export(path)
    for _ in range(2):
        run.export(tmp_path / "served")
    (tmp_path / "served" / "params.npz").write_bytes(b"")
    for name, cause in {"served": "has changed", "mine": "damaged", "run": "no exported"}.items():
        with pytest.raises(InputError, match=cause):
            Exported(tmp_path / name)


@pytest.fixture
def stored(tmp_path):
    """A regression on a table, as commit 220a45f exported it."""
    return shutil.copytree(Path(__file__).parent / "fixtures" / "export-1", tmp_path / "stored")


def test_an_export_of_an_earlier_release_predicts_as_its_run_did(stored):
    table = pd.read_csv(stored / "expected.csv")
    found = Exported(stored / "served").predict(table)
    # A few float32 roundings.
    np.testing.assert_allclose(found, table.expected, rtol=1e-6)


@pytest.mark.parametrize("writer", ["0.1.2", None])
def test_the_parameters_outlast_a_program_that_no_longer_loads(run, tmp_path, writer):
    expected = run.export(folder := tmp_path / "served")
    about = json.loads((folder / "model.json").read_text())
    assert about.pop("jax_version") == jax.__version__
    # Bytecode that this XLA does not know, in a file that is otherwise whole.
    program = (folder / "program.jaxexport").read_bytes().replace(b"ML\xefR", b"ML\xefS")
    (folder / "program.jaxexport").write_bytes(program)
    about["sha256"]["program.jaxexport"] = hashlib.sha256(program).hexdigest()
    (folder / "model.json").write_text(
        json.dumps(about | ({"jax_version": writer} if writer else {}))
    )

    served = Exported(folder)
    samples.assert_same_model(served.params, expected)
    with pytest.raises(InputError, match=f"{writer or 'unrecorded'}.*{jax.__version__}") as refusal:
        served.predict(np.zeros((1, 6)))
    assert "params.npz" in str(refusal.value)


def test_a_folder_that_is_replaced_while_it_is_read_gives_the_new_model(run, stored, monkeypatch):
    read_bytes, expected = Path.read_bytes, {}

    def read_and_export(path):
        content = read_bytes(path)
        monkeypatch.undo()
        expected.update(run.export(stored / "served"))
        return content

    monkeypatch.setattr(Path, "read_bytes", read_and_export)
    samples.assert_same_model(Exported(stored / "served").params, expected)
