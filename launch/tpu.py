"""Runs a sweep on Cloud TPU VMs, through gcloud.

Each TPU runs one point at a time, on all its hosts. This machine and every host need the checkout
and --sweep at the same paths, on a shared file system. With --accelerator_type, a TPU that is
missing or preempted is created, and is deleted at the end. Without that flag, no TPU is created or
deleted.
"""

import contextlib
import json
import math
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from launch import options, point, pool, tools
from launch.processes import TIMED_OUT, Supervisor
from launch.sweep import Point

T = TypeVar("T")

# The states from which a TPU does not come back by itself, or by "start".
_LOST = ("PREEMPTED", "TERMINATED")
_TRIES = 5
# How long gcloud may take to list TPUs or reach their hosts, and to create or delete one.
_ASK_SECONDS, _CHANGE_SECONDS = 600, 3600
_SSH_FAILED = 255


def define_flags(values: flags.FlagValues) -> None:
    options.define_sweep(values)
    flags.DEFINE_list("tpus", [], "The names of the TPUs.", flag_values=values)
    for name, text in {
        "zone": "The zone of the TPUs.",
        "project": "The project of the TPUs. By default, gcloud's own project.",
        "accelerator_type": "Create TPUs of this type where needed, such as v5litepod-16.",
        "runtime_version": "With --accelerator_type: the software version of new TPUs.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    for name, text in {
        "create_flag": "An option for creating a TPU, such as --create_flag=--spot.",
        "ssh_flag": "An option for reaching a TPU, such as --ssh_flag=--internal-ip.",
    }.items():
        flags.DEFINE_multi_string(name, [], text, flag_values=values)
    text = "A line of shell that every host runs before its first point, to mount and install."
    options.define_setup(values, text, python="python3")
    options.define_count(values, "max_restarts", 20, "Restart a point this often at most.", 0)
    options.define_count(values, "retry_seconds", 60, "The wait before a restart.", 0)
    text = "How long a point may take to save, after Ctrl-C or before its TPU is deleted."
    options.define_count(values, "save_seconds", 120, text, 0)
    text = "Give a TPU up once it has spent this long on one point, with all waits and restarts."
    flags.DEFINE_float("max_hours", 24, text, flag_values=values)
    flags.DEFINE_bool("keep", False, "Keep the TPUs that were created.", flag_values=values)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    if not values.tpus or not values.zone:
        raise InputError("--tpus and --zone are required: which TPUs, and where they are.")
    for name in values.tpus:
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or values.tpus.count(name) > 1:
            raise InputError(f"--tpus has '{name}'. Name each once, in a-z, digits and hyphens.")
    if bool(values.accelerator_type) != bool(values.runtime_version):
        raise InputError("--accelerator_type and --runtime_version go together.")
    if not 0 < values.max_hours < math.inf:
        raise InputError(f"--max_hours is {values.max_hours:g}; it must be finite and above 0.")
    _, todo = options.plan(values, command)
    tpus = [Tpu(name, values) for name in values.tpus]
    if values.dry_run:
        for index, tpu in enumerate(tpus[: len(todo)]):
            print("\n".join(map(shlex.join, tpu.rehearse(todo[index :: len(tpus)]))))
        return 0
    tools.require("gcloud", "Install the Google Cloud CLI")
    return pool.drain(todo, tpus, Tpu.work)


class Tpu:
    """One TPU, which may be a pod of many hosts."""

    def __init__(self, name: str, values: flags.FlagValues) -> None:
        self._name, self._values = name, values
        self._created = self._set_up = self._was_ready = False
        self._deadline = math.inf
        self._started: Point | None = None

    def work(self, points: Iterator[Point], supervisor: Supervisor) -> None:
        """Runs points until there are no more, and deletes the TPU if it was created for them."""
        try:
            for one in points:
                self._see_through(one, supervisor)
        finally:
            deletes = self._created and not self._values.keep
            try:
                if deletes or supervisor.stopping.is_set():
                    self._stop_point()
            finally:
                if deletes:
                    self._delete()

    def rehearse(self, points: Sequence[Point]) -> list[list[str]]:
        """The commands for these points, if a TPU that may be created is missing."""
        create = [self._create_command()] if self._values.accelerator_type else []
        setup = [self._setup_command()] if self._values.setup else []
        delete = [self._gcloud("delete", self._name)] if create and not self._values.keep else []
        commands = [*create]
        for index, one in enumerate(points):
            commands += [self._ssh("true"), *([] if index else setup), self._point_command(one)]
        return [*commands, *delete]

    def _see_through(self, one: Point, supervisor: Supervisor) -> None:
        """Runs a point until it finishes, or fails on a sound TPU."""
        self._deadline = time.monotonic() + 3600 * self._values.max_hours
        for attempt in range(self._values.max_restarts + 1):
            if attempt:
                options.note(f"{one.name}: trying again on {self._name}.")
                supervisor.stopping.wait(min(self._values.retry_seconds, self._seconds_left()))
            # After a dropped connection the point may well be running still.
            while one.state() == "running" and self._state() == "READY":
                pause = min(max(self._values.retry_seconds, 0.1), self._seconds_left())
                if supervisor.stopping.wait(pause):
                    break
            if supervisor.stopping.is_set():
                return
            if one.finished:
                return options.note(point.describe(one, 0))
            if not self._prepare(supervisor):
                continue
            one.record_status(0)
            self._started = one
            status = self._run(self._point_command(one), supervisor)
            # A network file system may take a while to show the result here.
            deadline = time.monotonic() + self._values.retry_seconds
            while status == 0 and not one.finished and time.monotonic() < deadline:
                time.sleep(0.5)
            # The hosts that outlive a preempted or unreachable one fail too.
            has_failed = status not in (0, _SSH_FAILED) and one.state() == "failed"
            if status == 0 or (has_failed and self._is_sound(supervisor)):
                return options.note(point.describe(one, status))
        raise InputError(
            f"{self._name} did not finish {one.name} in {self._values.max_restarts + 1} tries. "
            "See gcloud's messages above."
        )

    def _stop_point(self) -> None:
        """Has the point that was started last save and stop, and waits for that."""
        one = self._started
        deadline = time.monotonic() + self._values.save_seconds
        if one is None or one.finished:
            return
        one.ask_to_stop()
        while one.state() == "running":
            if time.monotonic() >= deadline:
                return options.note(f"{one.name} has not stopped within --save_seconds.")
            time.sleep(0.1)

    def _prepare(self, supervisor: Supervisor) -> bool:
        """Brings the TPU to where it can run a point, and says whether it got there."""
        state = self._state()
        if state is None or state in _LOST:
            if not self._values.accelerator_type:
                raise InputError(
                    f"The TPU {self._name} in {self._values.zone} is {(state or 'missing').lower()}"
                    ". Create it, or give --accelerator_type and --runtime_version."
                )
            if state is not None:
                self._delete()
            options.note(f"Creating {self._name}.")
            try:
                tools.call(self._create_command(), seconds=_CHANGE_SECONDS)
            except InputError as error:
                self._created |= isinstance(error, tools.Unanswered)
                # A TPU that was ready before only lacks capacity. Otherwise a flag is likely wrong.
                if not self._was_ready:
                    raise
                options.note(str(error))
                return False
            self._created, self._set_up = True, False
        elif state != "READY":
            options.note(f"{self._name} is {state.lower()}.")
            return False
        # gcloud connects to each host separately, and JAX does not wait long for a late host.
        if not self._answers(supervisor):
            return False
        if self._values.setup and not self._set_up and not supervisor.stopping.is_set():
            status = self._run(self._setup_command(), supervisor)
            if status:
                if status == _SSH_FAILED or not self._is_sound(supervisor):
                    return False
                raise InputError(f"--setup failed on {self._name} with status {status}.")
            self._set_up = True
        self._was_ready = True
        return not supervisor.stopping.is_set()

    def _seconds_left(self) -> float:
        """The time that the present point has left. Raises `InputError` if that has run out."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise InputError(
                f"{self._name} has spent --max_hours={self._values.max_hours:g} on one point, and "
                "is given up. If the point was making progress, repeat the command to resume it."
            )
        return left

    def _run(self, command: list[str], supervisor: Supervisor, seconds: float = math.inf) -> int:
        status = supervisor.run([command], seconds=min(seconds, self._seconds_left()))
        if status == TIMED_OUT:
            self._seconds_left()
        return status

    def _answers(self, supervisor: Supervisor) -> bool:
        """Whether every host can be reached."""
        if supervisor.stopping.is_set():
            return False
        status = self._run(self._ssh("true"), supervisor, _ASK_SECONDS)
        if status:
            options.note(f"Not every host of {self._name} answers.")
        return not status

    def _is_sound(self, supervisor: Supervisor) -> bool:
        return self._state() == "READY" and self._answers(supervisor)

    def _state(self) -> str | None:
        """The TPU's state, or `None` if there is no such TPU."""
        command = self._gcloud("list", "--format=json")
        for node in json.loads(self._retried(lambda: tools.call(command, seconds=_ASK_SECONDS))):
            if node["name"].rpartition("/")[2] == self._name:
                return node["state"]
        return None

    def _delete(self) -> None:
        def delete() -> None:
            with contextlib.suppress(InputError):  # A list that fails must not keep a TPU alive.
                if self._state() is None:
                    return
            options.note(f"Deleting {self._name}.")
            tools.call(self._gcloud("delete", self._name), seconds=_CHANGE_SECONDS)

        try:
            self._retried(delete)
        except InputError as error:
            raise InputError(f"{self._name} was not deleted, and may be billed. {error}") from None

    def _retried(self, request_fn: Callable[[], T]) -> T:
        """Makes a request that is safe to repeat, and retries, since gcloud's errors often pass."""
        for attempt in range(_TRIES - 1):
            try:
                return request_fn()
            except InputError as error:
                options.note(f"{error} Trying again.")
                time.sleep(min(self._values.retry_seconds, 4 * 2**attempt))
        return request_fn()

    def _create_command(self) -> list[str]:
        kind = f"--accelerator-type={self._values.accelerator_type}"
        version = f"--version={self._values.runtime_version}"
        return self._gcloud("create", self._name, kind, version, *self._values.create_flag)

    def _setup_command(self) -> list[str]:
        return self._ssh("\n".join(["set -e", *self._values.setup]))

    def _point_command(self, one: Point) -> list[str]:
        start, folder = point.shell_command(self._values.python), shlex.quote(str(one.folder))
        return self._ssh(f'{start} --folder={folder} --worker="$HOSTNAME"')

    def _ssh(self, script: str) -> list[str]:
        more = self._values.ssh_flag
        return self._gcloud("ssh", self._name, "--worker=all", *more, f"--command={script}")

    def _gcloud(self, *words: str) -> list[str]:
        project = [f"--project={self._values.project}"] if self._values.project else []
        place = [f"--zone={self._values.zone}", *project, "--quiet"]
        return ["gcloud", "compute", "tpus", "tpu-vm", *words, *place]
