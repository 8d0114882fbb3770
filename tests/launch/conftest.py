"""A folder to launch in, with a fake command whose starts are recorded."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launch import cli

HERE = Path(__file__).parent


class Bench:
    """Launches into a sweep whose path would break any script that failed to quote it."""

    awkward = "a b'c\"d $(touch hacked) `touch hacked`;*&%j é"

    def __init__(self, folder, capfd):
        self.folder, self._capfd = folder, capfd
        self.sweep, self.hold = folder / self.awkward, folder / "hold"
        self.program = "--program=" + shlex.join(self.python(HERE / "fake_command.py"))
        self.started = []

    @staticmethod
    def python(script):
        return [sys.executable, "-S", "-E", str(script)]

    def words(self, action, flags, command, fake=True):
        sweep = [] if action in ("job", "copy") else [f"--sweep={self.sweep}"]
        rest = [*([self.program] if fake else []), "--", *command] if command else []
        return [action, *sweep, *flags, *rest]

    def launch(self, action, *flags, command=("train",), fake=True):
        """Runs an action in this process. Its output is then in `out` and `err`."""
        self._capfd.readouterr()
        status = cli.main(self.words(action, flags, command, fake))
        self.out, self.err = self._capfd.readouterr()
        return status

    def look(self, action, *flags):
        return self.launch(action, *flags, command=())

    def start(self, action, *flags, command=("train",)):
        """Starts an action as a process of its own."""
        argv = [sys.executable, "-m", "launch", *self.words(action, flags, command)]
        environ = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
        self.started.append(subprocess.Popen(argv, env=environ, start_new_session=True))
        return self.started[-1]

    def install(self, name, script):
        """Puts a shell script on PATH."""
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/bash\n{script}\n")
        path.chmod(0o755)

    def calls(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("calls/*.json"))]

    def results(self):
        files = sorted(self.sweep.glob("*/result.json"))
        return [json.loads(file.read_text()) for file in files]

    def states(self):
        assert self.look("status") == 0
        return [line.split()[1] for line in self.out.splitlines()]

    @staticmethod
    def wait_until(condition, seconds=60, pause=0.02):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "It never happened."
            time.sleep(pause)


@pytest.fixture
def bench(tmp_path, monkeypatch, capfd):
    bench = Bench(tmp_path, capfd)
    for name in ("calls", "bin"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("HOLD", str(bench.hold))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    yield bench
    bench.hold.unlink(missing_ok=True)
    for process in bench.started:
        process.terminate()
        process.wait(60)
    assert not list(tmp_path.rglob("hacked"))
