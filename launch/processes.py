"""Starts the processes of a job, shares the machine out among them, and passes signals on."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from fedjax_unlearn._internal.errors import InputError

GRACE_SECONDS = 15.0
"""After one process of a job fails, how long the others may take to save or to report why."""

TIMED_OUT = 124
"""The status of a job that ran out of time, as from `timeout`."""

_POLL_SECONDS = 0.02


class Share(NamedTuple):
    """The part of the machine that one process gets. An empty list sets no limit."""

    cores: Sequence[int] = ()
    gpus: Sequence[str] = ()


def divide(count: int, gpus: Sequence[str]) -> list[Share]:
    """Equal shares of the cores and of `gpus`: the processes of a job need as many devices each.

    The command makes each core that it may use a JAX device, so processes left to themselves
    would each claim the whole machine.
    """
    if gpus and len(gpus) % count:
        raise InputError(
            f"--gpus lists {len(gpus)}, which {count} processes cannot share equally. To put "
            "several processes on one GPU, list it several times."
        )
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def part(items: Sequence[Any], index: int) -> Sequence[Any]:
        size = max(1, len(items) // count)
        start = index * size % max(1, len(items))
        return items[start : start + size]

    return [Share(part(cores, index), part(gpus, index)) for index in range(count)]


def job_commands(argv: Sequence[str], count: int) -> list[list[str]]:
    """The command line of each process of one job, whose coordinator is on loopback."""
    if count == 1:
        return [list(argv)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = [*argv, f"--coordinator_address={address}", f"--num_processes={count}"]
    return [[*shared, f"--process_id={index}"] for index in range(count)]


class Supervisor:
    """Runs jobs, from any thread, and hands them the signals that this process gets."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._signals: list[int] = []

    @property
    def status(self) -> int:
        """128 plus the number of the first signal received, or 0 if there was none."""
        return 128 + self._signals[0] if self._signals else 0

    def receive(self, number: int, frame: Any = None) -> None:
        """Asks all jobs to stop."""
        self._signals.append(number)
        self.stopping.set()

    def run(
        self,
        commands: Sequence[Sequence[str]],
        shares: Sequence[Share] = (),
        *,
        forward: bool = True,
        stdout: IO[Any] | None = None,
        stderr: IO[Any] | None = None,
        cwd: str | None = None,
        seconds: float = math.inf,
    ) -> int:
        """Runs the processes of one job. Returns the status of the first to fail, or else 0.

        After `seconds` they are killed, and the status is `TIMED_OUT`.
        """
        started: list[subprocess.Popen[bytes]] = []
        try:
            for command, share in zip(commands, shares or [Share()] * len(commands), strict=True):
                started.append(_start(command, share, stdout=stdout, stderr=stderr, cwd=cwd))
            return self._wait(started, forward, seconds)
        finally:
            for process in started:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()

    def _wait(
        self, started: Sequence["subprocess.Popen[bytes]"], forward: bool, seconds: float
    ) -> int:
        failure = 0
        deadline = time.monotonic() + seconds
        num_forwarded = 0
        while time.monotonic() < deadline:
            codes = [process.poll() for process in started]
            code = next(filter(None, codes), 0)
            if code and not failure:
                failure = 128 - code if code < 0 else code
                deadline = time.monotonic() + GRACE_SECONDS
            if None not in codes:
                return failure
            if forward and num_forwarded < len(self._signals):
                num_forwarded += 1
                for process in started:
                    process.terminate()
            time.sleep(_POLL_SECONDS)
        return failure or TIMED_OUT


@contextlib.contextmanager
def supervised() -> Iterator[Supervisor]:
    """A supervisor that gets SIGTERM, Ctrl-C and, unless it is ignored as under nohup, a hangup."""
    supervisor = Supervisor()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    usual = {number: signal.signal(number, supervisor.receive) for number in numbers}
    try:
        yield supervisor
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _start(command: Sequence[str], share: Share, **options: Any) -> "subprocess.Popen[bytes]":
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(share.gpus)} if share.gpus else {}
    # In a session of its own, the child gets a Ctrl-C only from the supervisor, and not from the
    # terminal too. A second signal would make training stop without saving.
    with _pinned(share.cores):
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env=os.environ | visible,
            start_new_session=True,
            **options,
        )


@contextlib.contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    """Pins this thread to some cores, so that a child inherits them from its very start."""
    if not cores:
        yield
        return
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)
