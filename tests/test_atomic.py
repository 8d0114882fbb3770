"""Files and folders are replaced wholly or not at all, wherever their writer is killed."""

import concurrent.futures
import itertools
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import pytest

from fedjax_unlearn._internal import files, outputs
from fedjax_unlearn._internal.errors import InputError

NAMES = ("program", "params", "about")
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link", "open"}


def version(word):
    return {name: f"{word} {name}".encode() for name in NAMES}


def served(folder):
    return {name: (folder / name).read_bytes() for name in NAMES if (folder / name).exists()}


def everything(folder):
    """Each path under a folder, hidden ones too. None may be a link."""
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def write(path, word):
    if path.suffix:
        with outputs.replacing(path) as stream:
            stream.write(word.encode())
    else:
        outputs.write_folder(path, version(word))


def write_in_a_fork(path, word, point):
    """Says whether the writer died, as it does just before its change number `point`."""
    changes = itertools.count()

    def watch(event, details):
        if event in CHANGES and next(changes) == point:
            os._exit(137)

    child = os.fork()
    if not child:
        try:
            sys.addaudithook(watch)
            write(path, word)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 137)
    return status == 137


@pytest.fixture(scope="module")
def is_killed():
    """`write_in_a_fork`, from a process without JAX's threads."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *args: pool.submit(write_in_a_fork, *args).result(60)


@pytest.mark.parametrize("before", ["nothing", "an empty folder", "an export"])
def test_a_folder_is_old_or_new_after_any_kill_and_clean_after_the_next_write(
    tmp_path, is_killed, before
):
    for point in itertools.count():
        folder, own = tmp_path / str(point) / "served", []
        if before != "nothing":
            folder.mkdir(parents=True)
        if before == "an export":
            write(folder, "old")
            (folder / "notes").mkdir()
            (folder / "notes" / "mine").write_text("mine")
            own = ["served/notes", "served/notes/mine"]
        old = served(folder)

        killed = is_killed(folder, "new", point)
        found = served(folder)
        assert found in (old, version("new"))
        assert found or before != "nothing" or not folder.exists()
        # A second kill, which for some points falls within the repair of the first.
        is_killed(folder, "newer", point % 7)
        assert served(folder) in (found, version("newer"))

        write(folder, "last")
        assert served(folder) == version("last")
        assert everything(folder.parent) == sorted(
            ["served", *own, *(f"served/{x}" for x in NAMES)]
        )
        if not killed:
            break
    assert point > len(NAMES)


def test_a_file_is_old_or_new_after_any_kill_and_alone_after_the_next_write(tmp_path, is_killed):
    path = tmp_path / "model[1].npz"
    for point in itertools.count():
        write(path, "old")
        assert everything(tmp_path) == [path.name]
        if not is_killed(path, "new", point):
            break
        assert path.read_text() in ("old", "new")
    assert point > 1


def test_it_finishes_a_folder_whose_files_were_being_replaced_one_by_one(tmp_path):
    (tmp_path / "about").write_text("old")
    with pytest.raises(InputError, match="no exported model"):
        write(tmp_path, "new")
    for name in NAMES[:2]:
        (tmp_path / f".{name}.0badc0de.partial").write_text("old")
    write(tmp_path, "new")
    assert everything(tmp_path) == sorted(NAMES)


def test_a_living_writer_keeps_its_staged_file(tmp_path):
    with files.replacing(tmp_path / "x.npz") as stream:
        write(tmp_path / "x.npz", "first")
        stream.write(b"second")
    assert (tmp_path / "x.npz").read_text() == "second"


def test_writers_of_one_folder_take_turns(tmp_path):
    words = [str(number) for number in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda word: files.replace_files(tmp_path, version(word)), words))
    assert served(tmp_path) in map(version, words)
    assert everything(tmp_path) == sorted(NAMES)


@pytest.mark.parametrize("lacking", [None, "symlink_to", "hardlink_to"])
def test_the_folder_and_its_permissions_stay(tmp_path, monkeypatch, lacking):
    def refuse(*args):
        raise PermissionError

    write(tmp_path, "old")
    (tmp_path / "params").chmod(0o600)
    monkeypatch.chdir(tmp_path)
    if lacking:
        monkeypatch.setattr(Path, lacking, refuse)
    write(Path(), "new")
    assert served(Path()) == version("new") and everything(tmp_path) == sorted(NAMES)
    assert (tmp_path / "params").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_folder(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    write(tmp_path, "old")
    monkeypatch.setattr(shutil, "copymode", fail)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path, "new")
    assert served(tmp_path) == version("old") and everything(tmp_path) == sorted(NAMES)
