"""Bad input gets a message that names the cause, and leaves the run as it was."""

import contextlib
import json

import numpy as np
import pytest

from fedjax_unlearn.runs import InputError, Run
from tests import samples


@contextlib.contextmanager
def refused(folder, match):
    before = samples.contents(folder)
    with pytest.raises(InputError, match=match):
        yield
    assert samples.contents(folder) == before


@pytest.mark.parametrize(
    ("action", "match"),
    [
        (lambda run: run.forget(["z"]), "'z' is not in this run"),
        (lambda run: run.forget(list("abcdef")), "every client"),
        (lambda run: run.forget([]), "--clients"),
        (lambda run: run.forget(["a"], "magic"), "no method 'magic'"),
        (lambda run: run.forget(["a"], "nowhere:method"), "Cannot load"),
        (lambda run: run.forget(["a"], epsilon=1.0), "distance_bound"),
        (lambda run: run.forget(["a"], "retrain", noise_scale=1.0), "exact"),
        (lambda run: run.forget(["a"], "noise", noise_scale=1e39), "not finite"),
        (lambda run: run.train(9, client_lr=0.5), r"--client_lr is 0\.5.*started with 0\.1"),
        (lambda run: run.train(9, dataset="digits"), "started with"),
        (lambda run: run.train(9, colour="red"), "no option 'colour'"),
        (lambda run: run.train(2), "already has 6"),
        (lambda run: run.export(at=7), "neither a round"),
        (lambda run: run.predict(np.zeros((2, 5))), "shape"),
        (lambda run: run.recommend("a"), "not a recommender"),
        (lambda run: Run.create(run.workdir), "already holds a run"),
    ],
)
def test_bad_requests(run, action, match):
    with refused(run.workdir, match):
        action(run)


def test_a_forgotten_client_cannot_leave_or_join_again(run, tmp_path):
    run.forget(["a"], "drop")
    with refused(run.workdir, "already forgotten"):
        run.forget(["a"])
    with refused(run.workdir, "'a' was forgotten"):
        run.update(tmp_path / "data.npz")


def test_changed_data(run, tmp_path):
    x, y = samples.rows_of("c")
    x[3, 2] += 1e-3
    samples.save_clients(tmp_path / "data.npz", "abcdef", changed={"c": (x, y)})
    for action in (lambda: run.train(7), lambda: run.forget(["a"]), run.update):
        with refused(run.workdir, "client 'c' has changed"):
            action()
    with refused(run.workdir, "'c' are missing or have changed"):
        run.forget(["c"], "residual")
    assert run.forget(["c"], "retrain")["exact"]


@pytest.mark.parametrize(
    ("options", "match"),
    [({"history": "none"}, "--history=none"), ({"server_optimizer": "adam"}, "optimizer=adam")],
)
@pytest.mark.parametrize("method", ["residual", "fedrecovery"])
def test_a_method_that_the_run_rules_out(tmp_path, method, options, match):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    run = samples.train(tmp_path / "run", data, 0, **options)
    with refused(run.workdir, f"{method}.*{match}.*retrain"):
        run.forget(["a"], method)


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_bad_history_chunk(run, fault):
    (chunk,) = (run.workdir / "history").iterdir()
    content = bytearray(chunk.read_bytes())
    content[len(content) // 2] ^= 1
    chunk.write_bytes(content) if fault == "damaged" else chunk.unlink()
    with refused(run.workdir, f"{chunk.name} is {fault}.*retrain"):
        run.forget(["a"], "residual")
    assert run.forget(["a"], "retrain")["exact"]


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"format": 999}, "format 999.*Upgrade"),
        ({"roster": 1}, "damaged"),
        ({"checkpoint": ["checkpoints/other", "0"]}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_read(run, change, match):
    path = run.workdir / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with refused(run.workdir, match):
        run.train(9)


def test_a_folder_of_something_else(tmp_path):
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / "thesis.txt").write_text("mine")
    with refused(tmp_path, "not a run, and is not empty"):
        Run.create(tmp_path)
    with refused(tmp_path, "not a run"):
        Run(tmp_path).purge()
