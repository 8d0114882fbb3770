"""A run on a network file system: dead hosts, late files, and addresses that are no folder."""

import os
import time
from types import SimpleNamespace

import pytest

from fedjax_unlearn import cli
from fedjax_unlearn._internal import hosts, locks
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.storage import store as stores
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.serving import Exported
from launch import cli as launcher
from launch import grid, sweep
from tests.runs import faults


@pytest.fixture
def fall_silent(monkeypatch):
    """Dates a heartbeat back, and moves the test to another host."""
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 3600)

    def fall_silent(heartbeat, seconds, host="another"):
        os.utime(heartbeat, (time.time() - seconds,) * 2)
        if host:
            monkeypatch.setattr(locks, "socket", SimpleNamespace(gethostname=lambda: host))

    return fall_silent


def test_a_silent_hosts_lock_is_broken_and_that_host_commits_nothing(run, fall_silent):
    silent, other = Store(run.workdir), Store(run.workdir)
    before = silent.manifest()
    with silent.writing():
        for seconds, host in ((1000, None), (0, "another")):
            fall_silent(run.workdir / "run.heartbeat", seconds, host)
            with pytest.raises(InputError, match="Another process is writing"), other.writing():
                pass
        fall_silent(run.workdir / "run.heartbeat", 1000)
        with other.writing(), pytest.raises(InputError, match=r"has taken .* over"):
            silent.commit(before.replace(round=99))
        with pytest.raises(InputError, match=r"has taken .* over"):
            silent.commit(before.replace(round=99))
    assert other.manifest() == before


def test_a_point_on_a_silent_host_is_no_longer_running(tmp_path, fall_silent):
    (point,) = sweep.plan(tmp_path, grid.specify(["fake"], ["run"], {}), ())
    point.save()
    with point.locked("main"):
        assert point.state() == "running"
        fall_silent(point.folder / "main.heartbeat", 1000)
        assert point.state() == "pending"
        with point.locked("main"):
            assert point.state() == "running"


def test_a_holder_keeps_its_heartbeat_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.01)
    lock, heartbeat = locks.Lock(tmp_path / "a.lock"), tmp_path / "a.heartbeat"
    assert lock.acquire()
    os.utime(heartbeat, (0, 0))
    faults.wait_until(lambda: heartbeat.stat().st_mtime > 0)
    lock.release()
    assert not heartbeat.exists()


def test_a_host_waits_until_it_sees_what_the_writer_wrote(run, tmp_path, monkeypatch):
    store, path = Store(run.workdir), run.workdir / "run.json"
    manifest, digest = store.manifest(), stores._digest(path)
    late = [one.rename(f"{one}.late") for one in (run.workdir / manifest.metrics.path, path)]

    def show(seconds):
        (one := late.pop()).rename(one.with_suffix(""))

    monkeypatch.setattr(hosts, "are_several", lambda: True)
    monkeypatch.setattr(hosts, "is_writer", lambda: False)
    monkeypatch.setattr(hosts, "by_writer", lambda fn: [True, digest])
    monkeypatch.setattr(stores, "time", SimpleNamespace(monotonic=lambda: 0, sleep=show))
    assert store.holds_run() and store.manifest() == manifest
    assert store.read(manifest.metrics) and not late

    monkeypatch.setattr(stores, "_LAG_SECONDS", -1)
    with pytest.raises(InputError, match="a folder that all hosts share"):
        Store(tmp_path / "unshared").holds_run()


def test_a_folder_with_only_a_file_browsers_litter_is_empty(tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert not Store(tmp_path).holds_run()


@pytest.mark.parametrize(
    ("main", "line"),
    [
        (cli.main, "status --workdir"),
        (cli.main, "train --workdir=run --dataset"),
        (cli.main, "export --workdir=run --output"),
        (cli.main, "run --plot"),
        (cli.main, "predict --exported"),
        (cli.main, "forest fit --forest"),
        (launcher.main, "status --sweep"),
    ],
)
def test_an_address_is_refused_by_name(main, line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(f"{line}=memory://bucket/run".split()) == 1
    assert f"{line.split()[-1]} cannot be a memory:// address" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_address_is_refused_from_python_too(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"cannot be a gs:// address.*launch copy"):
        Run("gs://-")
    with pytest.raises(InputError, match="--output cannot be a memory:// address"):
        run.export("memory://bucket/model.npz")
    with pytest.raises(InputError, match="--dataset cannot be a memory:// address"):
        Run.create("new", dataset="memory://bucket/rows.csv")
    with pytest.raises(InputError, match="--exported cannot be a memory:// address"):
        Exported("memory://bucket/model")
