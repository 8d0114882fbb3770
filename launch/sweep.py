"""A sweep on disk: one folder for each point, which holds all of that point's state.

There is no index to keep in step, so launchers on several machines can share a sweep.
"""

import contextlib
import dataclasses
import hashlib
import json
import shlex
import signal
import sys
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn._internal import files, locks
from fedjax_unlearn._internal.errors import InputError
from launch.grid import Spec, has_flag

TAKEN = ("finished", "running", "queued")
"""The states of a point that a launcher leaves alone."""

_SPEC = "point.json"
_RESULT = "result.json"
_STATUS = "exit_status"
_WORKDIR = "run"
_LONGEST_NAME = 120
_STOP = "stop"
# The exit statuses of a command that was told to stop, as opposed to a command that failed.
_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
# Another process takes the lock for a moment to see whether the point runs. This outlasts that.
_LOCK_SECONDS = 1.0


class Busy(InputError):
    """Another process is running the point."""


@dataclasses.dataclass(frozen=True)
class Point:
    """One combination of a grid's values, and its folder."""

    folder: Path
    spec: Spec

    @classmethod
    def open(cls, folder: Path) -> "Point":
        """Reads a point that a launcher has saved."""
        try:
            return cls(folder, Spec(**json.loads((folder / _SPEC).read_text())))
        except FileNotFoundError:
            raise InputError(
                f"{folder} is not a point of a sweep. Every machine needs the sweep's folder at "
                "the same path."
            ) from None
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder / _SPEC} is damaged ({error}). Delete that file.") from None

    @property
    def name(self) -> str:
        """The name of the folder."""
        return self.folder.name

    @property
    def workdir(self) -> Path:
        """The point's own run, unless its flags name another."""
        return self.folder / _WORKDIR

    def argv(self) -> list[str]:
        """The whole command line."""
        words = [*self.spec.command, *self.spec.flags]
        workdir = [] if has_flag(words, "workdir") else [f"--workdir={self.workdir}"]
        return [*executable(self.spec.program), *words, *workdir, "--json"]

    def save(self) -> None:
        """Writes what the point runs, and drops the record of an earlier failure or stop."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write(_SPEC, json.dumps(self.spec._asdict(), indent=2))
        self.record_status(0)
        (self.folder / _STOP).unlink(missing_ok=True)

    def ask_to_stop(self) -> None:
        """Makes the point save and stop, on hosts that no signal from this machine reaches."""
        self._write(_STOP, "")

    @property
    def must_stop(self) -> bool:
        """Whether `ask_to_stop` has been called since the point was last launched."""
        return (self.folder / _STOP).exists()

    def _write(self, name: str, text: str) -> None:
        """Writes a file of the point, whole or not at all."""
        with files.replacing(self.folder / name) as stream:
            stream.write(f"{text}\n".encode())

    def record_status(self, status: int) -> None:
        """Notes why the point has no result; 0 clears the note."""
        if status:
            self._write(_STATUS, str(status))
        else:
            (self.folder / _STATUS).unlink(missing_ok=True)

    def record_result(self, result: Mapping[str, Any]) -> None:
        """Stores the command's JSON, which marks the point as finished."""
        self._write(_RESULT, json.dumps(result, indent=2))

    def result(self) -> dict[str, Any]:
        """The JSON that the finished command printed."""
        try:
            return json.loads((self.folder / _RESULT).read_text())
        except ValueError as error:
            raise InputError(
                f"{self.folder / _RESULT} is damaged ({error}). Delete it, and launch again."
            ) from None

    @property
    def finished(self) -> bool:
        """Whether the point has its result."""
        return (self.folder / _RESULT).exists()

    def state(self, queued: Collection[Path] = ()) -> str:
        """`finished`, `running`, `queued`, `failed`, `interrupted` or `pending`."""
        if self.finished:
            return "finished"
        if any(locks.Lock(path).is_taken() for path in self.folder.glob("*.lock")):
            return "running"
        if self.folder in queued:
            return "queued"
        with contextlib.suppress(FileNotFoundError):
            status = int((self.folder / _STATUS).read_text())
            return "interrupted" if status in _STOPPED else "failed"
        return "interrupted" if self.workdir.exists() else "pending"

    @contextlib.contextmanager
    def locked(self, worker: str) -> Iterator[None]:
        """Marks the point as running. The mark ends with the process, or soon after its host."""
        lock = locks.Lock(self.folder / f"{worker}.lock")
        if not lock.acquire(_LOCK_SECONDS):
            raise Busy(f"Another process is running {self.folder}.")
        try:
            yield
        finally:
            lock.release()

    def last_words(self) -> str:
        """The last line of the newest log, which names the cause of a failure."""
        logs = sorted(self.folder.glob("*.log"), key=lambda log: log.stat().st_mtime)
        lines = logs[-1].read_text(errors="replace").strip().splitlines() if logs else []
        errors = (line for line in reversed(lines[-20:]) if line.startswith("Error: "))
        return next(errors, lines[-1] if lines else "")


def executable(program: Sequence[str]) -> list[str]:
    """The words that start a program; by default `fedjax-unlearn` under this interpreter."""
    return list(program) or [sys.executable, "-m", "fedjax_unlearn"]


def plan(folder: Path, specs: Sequence[Spec], queued: Collection[Path]) -> list[Point]:
    """Gives each spec a folder in the sweep. Refuses a sweep with work of another command."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --sweep a folder.")
    points = [Point(folder / _name(spec.values), spec) for spec in specs]
    wanted = {point.name: point.spec for point in points}
    for old in _stored(folder):
        new = wanted.get(old.name, specs[0]._replace(flags=old.spec.flags))
        before, after = ([*one.program, *one.command, *one.flags] for one in (old.spec, new))
        # A point that failed before it made a run holds no work, so its flags can be fixed.
        if before != after and (old.workdir.exists() or old.state(queued) in TAKEN):
            _refuse_change(old, before, after)
        if old.finished and old.spec.values.keys() != new.values.keys():
            raise InputError(
                f"{folder} has finished points on the axes ({', '.join(old.spec.values)}), and "
                f"this grid has ({', '.join(new.values)}). Use another --sweep."
            )
    return points


def load(folder: Path) -> list[Point]:
    """All the points that were ever launched in a sweep, in the order of their values."""
    points = _stored(folder)
    if not points:
        raise InputError(f"{folder} holds no sweep. Give --sweep the folder that it was given.")
    return sorted(points, key=lambda point: [*map(_natural, point.spec.values.values())])


def _stored(folder: Path) -> list[Point]:
    return [Point.open(file.parent) for file in sorted(folder.glob(f"*/{_SPEC}"))]


def _refuse_change(old: Point, before: list[str], after: list[str]) -> None:
    gone, added = ([w for w in a if w not in b] for a, b in ((before, after), (after, before)))
    changes = [
        f"{verb} {shlex.join(one)}" for verb, one in (("drops", gone), ("adds", added)) if one
    ]
    raise InputError(
        f"{old.folder} was started with another command: this one "
        f"{' and '.join(changes) or 'has another order'}. Repeat that one, or use another --sweep."
    )


def _name(values: Mapping[str, str]) -> str:
    """A folder name that depends on the values alone, so that a grid can grow."""
    pairs = (f"{key}={urllib.parse.quote(value, safe='')}" for key, value in sorted(values.items()))
    name = ",".join(pairs) or "point"
    if len(name) > _LONGEST_NAME:
        return f"{name[: _LONGEST_NAME - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name


def _natural(value: str) -> tuple[int, float, str]:
    try:
        return 0, float(value), value
    except ValueError:
        return 1, 0.0, value
