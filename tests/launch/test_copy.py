"""Copies of a run, with fsspec's file system in memory as the bucket."""

import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.storage.store import Store

URL = "memory://bucket/run"


@pytest.fixture
def bucket():
    memory = fsspec.filesystem("memory")
    yield memory
    memory.store.clear()


@pytest.fixture
def copy(bench, bucket):
    return lambda source, to: bench.look("copy", f"--source={source}", f"--destination={to}")


def step(run, rounds=0, **changes):
    """Stands in for training: a new checkpoint, which outdates the last."""
    store = Store(run.workdir)
    with store.writing():
        old = store.manifest()
        new = store.write(
            "checkpoints", "0", lambda to: shutil.copytree(store.checked(old.checkpoint), to)
        )
        store.commit(old.replace(checkpoint=new, round=old.round + rounds, **changes))
    return old


def test_a_run_comes_back_whole_and_what_it_deleted_leaves_the_bucket(copy, bucket, run, tmp_path):
    assert copy(run.workdir, URL) == 0
    bucket.pipe(f"{URL}/notes.txt", b"mine")
    old = step(run, history=())
    assert copy(run.workdir, URL) == 0
    gone = (old.checkpoint.path, *(chunk.file.path for chunk in old.history))
    assert not [name for name in bucket.find(URL) if any(path in name for path in gone)]
    assert bucket.cat(f"{URL}/notes.txt") == b"mine"

    assert copy(URL, tmp_path / "back") == 0
    back = Run.open(tmp_path / "back")
    assert back.status() == run.status() and (back.workdir / "metrics.jsonl").exists()
    for path, leaf in run.export().items():
        assert back.export()[path].tobytes() == leaf.tobytes()


def test_a_copy_that_is_cut_off_leaves_the_last_whole_one(copy, run, tmp_path, monkeypatch):
    def cut_off(*args, **options):
        raise OSError("The connection was lost")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "put_file", cut_off)
        assert copy(run.workdir, URL) == 1
    assert copy(run.workdir, URL) == 0
    before = step(run, rounds=1)
    monkeypatch.setattr(MemoryFileSystem, "put_file", cut_off)
    assert copy(run.workdir, URL) == 1
    assert copy(URL, tmp_path / "back") == 0 and Store(tmp_path / "back").manifest() == before


def test_nothing_newer_foreign_or_damaged_is_taken(bench, copy, bucket, run, tmp_path):
    shutil.copytree(run.workdir, tmp_path / "old")
    step(run, rounds=1)
    assert copy(run.workdir, URL) == 0
    assert copy(tmp_path / "old", URL) == 1 and "that this run lacks" in bench.err
    assert copy(URL, tmp_path / "old") == 1 and "already holds a run" in bench.err
    assert copy(run.workdir, "memory://bucket") == 1 and "not empty" in bench.err
    assert copy("memory://absent", tmp_path / "new") == 1 and "not a run" in bench.err
    assert copy(run.workdir, tmp_path / "new") == 1 and "one an address" in bench.err
    config = Store(run.workdir).manifest().config
    step(run, config=type(config).from_options(config.options() | {"seed": 7}))
    assert copy(run.workdir, URL) == 1 and "other settings" in bench.err

    bucket.pipe(bucket.find(f"{URL}/history")[0], b"damaged")
    assert copy(URL, tmp_path / "new") == 1 and "is damaged" in bench.err
    assert not (tmp_path / "new" / "run.json").exists()


def test_a_copy_undoes_no_purge_and_no_request(bench, copy, bucket, run, tmp_path):
    run.forget(["a"], "retrain")
    shutil.copytree(run.workdir, tmp_path / "unpurged")
    run.purge()
    assert copy(run.workdir, URL) == 0
    purged = bucket.cat(bucket.find(URL))
    assert copy(tmp_path / "unpurged", URL) == 1 and "has been purged" in bench.err
    (entry,) = Store(run.workdir).manifest().ledger
    step(run, ledger=(entry | {"time": "2000-01-01T00:00:00Z"},))
    assert copy(run.workdir, URL) == 1 and "other requests" in bench.err
    assert bucket.cat(bucket.find(URL)) == purged
