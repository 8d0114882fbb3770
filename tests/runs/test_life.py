"""Any command may follow any other, on every kind of data, beside readers and among litter."""

import shutil
from pathlib import Path

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.runs.storage.store import Store
from tests import samples

OPTIONS = samples.SMALL | {"test_fraction": 0.2}


def save_arrays(folder, sizes):
    rows = {name: [part[:size] for part in samples.rows_of(name)] for name, size in sizes.items()}
    return {"dataset": samples.save_clients(folder / "data.npz", "", changed=rows)}


def save_table(folder, sizes):
    """One file for each client."""
    shutil.rmtree(folder / "sites", ignore_errors=True)
    (folder / "sites").mkdir()
    for name, size in sizes.items():
        x, y = samples.rows_of(name)
        frame = pd.DataFrame(x.round(3), columns=list("uvwxyz")).assign(kind=y)
        frame[:size].to_csv(folder / "sites" / f"{name}.csv", index=False)
    return {"dataset": folder / "sites", "label_column": "kind"}


def save_ratings(folder, sizes):
    rows = [
        (name, f"film {item}", 1 + label)
        for name, size in sizes.items()
        for item, label in enumerate(samples.rows_of(name)[1][:size])
    ]
    pd.DataFrame(rows, columns=["user", "item", "rating"]).to_csv(folder / "r.csv", index=False)
    return {"dataset": folder / "r.csv"}


class Life:
    """A run, beside a diary of the data that it was given in each round."""

    def __init__(self, save_fn, folder):
        self.folder, self.save_fn = folder, save_fn
        self.sizes, self.gone, self.round = dict.fromkeys("abcd", 13), [], 1
        self.diary = [(0, dict(self.sizes))]
        self.run = Run.create(folder / "run", **save_fn(folder, self.sizes), **OPTIONS)
        self.run.train(self.round)

    def train(self):
        self.round += 1
        assert self.run.train(self.round)["round"] == self.round

    def join(self):
        assert self._update("e", 13)["joined"] == ["e"]

    def grow(self):
        assert self._update("b", 15)["grown"] == ["b"]

    def forget(self):
        name = min(self.sizes.keys() - {"b"})
        assert self.run.forget([name], "drop")["clients"] == [name]
        self.gone.append(name)
        del self.sizes[name]
        self.save_fn(self.folder, self.sizes)

    def purge(self):
        self.run.purge()
        left = {item["kind"] for one in self.run.receipt()["requests"] for item in one["remains"]}
        assert left <= {"model"}

    def browse(self):
        for folder in [self.run.workdir, *filter(Path.is_dir, self.run.workdir.rglob("*"))]:
            (folder / ".DS_Store").write_bytes(b"\0\1")

    def without_leavers(self):
        """The run that the same steps give on data that never held a leaver."""
        fresh, folder = None, self.folder / "fresh"
        folder.mkdir()
        for round, sizes in self.diary:
            if fresh:
                fresh.train(round)
            data = self.save_fn(folder, {c: n for c, n in sizes.items() if c not in self.gone})
            fresh = fresh or Run.create(folder / "run", **data, **OPTIONS)
            fresh.update()
        fresh.train(self.round)
        return fresh

    def _update(self, name, size):
        self.sizes[name] = size
        self.diary.append((self.round, dict(self.sizes)))
        return self.run.update(self.save_fn(self.folder, self.sizes)["dataset"])


@pytest.mark.parametrize(
    ("save_fn", "seed"),
    [(save_arrays, 0), (save_table, 1), pytest.param(save_ratings, 2, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_steps_in_any_order_end_in_an_exact_retraining(save_fn, seed, tmp_path):
    life, steps = Life(save_fn, tmp_path), "train train join grow forget purge browse"
    for step in np.random.default_rng(seed).permutation(steps.split()):
        getattr(life, step)()
        status = life.run.status()
        assert (status["clients"], status["forgotten"]) == (sorted(life.sizes), life.gone)
    life.run.forget(method="retrain")
    samples.assert_same_model(life.run, life.without_leavers())


def test_a_client_that_has_grown_is_replayed_with_the_rows_of_each_round(tmp_path):
    sizes = dict.fromkeys("abcd", 13)
    run = Run.create(
        tmp_path / "run", **save_arrays(tmp_path, sizes), **OPTIONS, selection="random:0.5"
    )
    run.train(2)
    save_arrays(tmp_path, sizes | {"b": 17})
    with pytest.raises(InputError, match=r'more rows\. "update" adds them'):
        run.train(4)
    assert run.update()["grown"] == ["b"]
    run.train(4)
    # Replay refuses unless it finds the stored norm of each update again.
    assert run.forget(["b"], "residual", guard="none")["info"]["correction_norm"] > 0


def test_some_rows_of_a_client_that_has_grown_are_forgotten_by_retraining(tmp_path):
    run = Run.create(tmp_path / "run", **save_table(tmp_path, {"a": 9}), **OPTIONS)
    run.update(save_table(tmp_path, {"a": 12})["dataset"])
    assert run.forget(rows=[0, 10])["method"] == "retrain"
    assert Store(run.workdir).manifest().membership.growth == {"a": [[1, 8]]}
    with pytest.raises(InputError, match="among the data"):
        run.predict(tmp_path / "sites", tmp_path / "sites" / "out.csv")


def test_a_reader_keeps_its_files_until_it_ends_and_then_purge_takes_them(run):
    store = Store(run.workdir)
    with store.reading():
        old = store.manifest()
        run.forget(["a"], "retrain")
        assert all(map(store.is_sound, old.files()))
    (partial := run.workdir / ".report.html.0badc0de.partial").write_text("<html>")
    (request,) = run.receipt()["requests"]
    listed = {path for item in request["remains"] for path in item["paths"]}
    assert {partial.name, *(file.path for file in old.files())} <= listed

    run.purge()
    assert not any((run.workdir / path).exists() for path in listed)
    assert run.receipt()["requests"][0]["remains"] == []


def test_a_damaged_log_keeps_its_whole_lines_and_stops_nothing(run, caplog):
    for path in run.workdir.rglob("*.jsonl"):
        path.write_bytes(path.read_bytes()[:-25])
    assert run.train(7)["metrics"]["cohort"]["clients"] == 6
    assert "log of metrics" in caplog.text
    rounds = pd.read_json(run.workdir / "metrics.jsonl", lines=True)["round"]
    assert rounds.tolist() == [1, 2, 3, 4, 5, 7]


def test_a_model_that_was_edited_is_built_again(tmp_path):
    settings, rows = {"use_bias": True}, {"a": (np.eye(2), np.array([0, 1]))}

    def factory(spec):
        return nn.Dense(spec.num_outputs, **settings)

    assert len(Run.create(tmp_path / "old", dataset=rows, model=factory).export()) == 2
    settings["use_bias"] = False
    assert len(Run.create(tmp_path / "new", dataset=rows, model=factory).export()) == 1
