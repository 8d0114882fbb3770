"""Runs a sweep on Cloud TPU VMs through gcloud: one point at a time on each TPU, on all its hosts.

This machine and every host need the checkout and --sweep at the same paths, on a shared file
system. With --accelerator_type, a TPU that is missing or preempted is created, and deleted at the
end. Without it, TPUs are only used.
"""

import json
import re
import shlex
import time
from collections.abc import Iterator, Sequence

from absl import flags

from fedjax_unlearn.errors import InputError
from launch import options, point, pool, tools
from launch.processes import Supervisor
from launch.sweep import Point

# The states from which a TPU does not come back by itself, or by "start".
_LOST = ("PREEMPTED", "TERMINATED")


def define_flags(values: flags.FlagValues) -> None:
    options.define_sweep(values)
    flags.DEFINE_list("tpus", [], "The names of the TPUs.", flag_values=values)
    for name, text in {
        "zone": "Their zone.",
        "project": "Their project; gcloud's own if not given.",
        "accelerator_type": "Create TPUs of this type where needed, such as v5litepod-16.",
        "runtime_version": "With --accelerator_type: their software version.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    for name, text in {
        "create_flag": "An option for creating a TPU, such as --create_flag=--spot.",
        "ssh_flag": "An option for reaching one, such as --ssh_flag=--internal-ip.",
    }.items():
        flags.DEFINE_multi_string(name, [], text, flag_values=values)
    text = "A line of shell that every host runs before its first point, to mount and install."
    options.define_setup(values, text, python="python3")
    options.define_count(values, "max_restarts", 20, "Restart a point this often at most.", 0)
    options.define_count(values, "retry_seconds", 60, "The wait before a restart.", 0)
    flags.DEFINE_bool("keep", False, "Keep the TPUs that were created.", flag_values=values)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    if not values.tpus or not values.zone:
        raise InputError("--tpus and --zone are required: which TPUs, and where they are.")
    for name in values.tpus:
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or values.tpus.count(name) > 1:
            raise InputError(f"--tpus has '{name}'. Name each once, in a-z, digits and hyphens.")
    if bool(values.accelerator_type) != bool(values.runtime_version):
        raise InputError("--accelerator_type and --runtime_version go together.")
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

    def work(self, points: Iterator[Point], supervisor: Supervisor) -> None:
        """Runs points until there are no more, and deletes the TPU if it was created for them."""
        try:
            for one in points:
                self._see_through(one, supervisor)
        finally:
            if self._created and not self._values.keep:
                self._delete()

    def rehearse(self, points: Sequence[Point]) -> list[list[str]]:
        """The commands for these points, if a TPU that may be created is missing."""
        create = [self._create_command()] if self._values.accelerator_type else []
        setup = [self._setup_command()] if self._values.setup else []
        delete = [self._gcloud("delete", self._name)] if create and not self._values.keep else []
        return [*create, *setup, *map(self._point_command, points), *delete]

    def _see_through(self, one: Point, supervisor: Supervisor) -> None:
        """Runs a point until it finishes, or fails on a sound TPU."""
        for attempt in range(self._values.max_restarts + 1):
            if attempt:
                options.note(f"{one.name}: trying again on {self._name}.")
                supervisor.stopping.wait(self._values.retry_seconds)
            # After a dropped connection the point may well be running still.
            while one.state() == "running" and self._state() == "READY":
                if supervisor.stopping.wait(max(self._values.retry_seconds, 0.1)):
                    break
            if supervisor.stopping.is_set():
                return
            if one.finished:
                return options.note(point.describe(one, 0))
            if not self._prepare(supervisor):
                continue
            one.record_status(0)
            status = supervisor.run([self._point_command(one)])
            # A network file system may take a while to show the result here.
            deadline = time.monotonic() + self._values.retry_seconds
            while status == 0 and not one.finished and time.monotonic() < deadline:
                time.sleep(0.5)
            # The hosts that outlive a preempted one fail too, so only the TPU's state tells.
            if status == 0 or (one.state() == "failed" and self._state() == "READY"):
                return options.note(point.describe(one, status))
        raise InputError(
            f"{self._name} did not finish {one.name} in {self._values.max_restarts + 1} tries. "
            "See gcloud's messages above."
        )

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
                tools.call(self._create_command())
            except InputError as error:
                # What worked once now lacks capacity; what never did is likely a wrong flag.
                if not self._was_ready:
                    raise
                options.note(str(error))
                return False
            self._created, self._set_up = True, False
        elif state != "READY":
            options.note(f"{self._name} is {state.lower()}.")
            return False
        if self._values.setup and not self._set_up and not supervisor.stopping.is_set():
            if status := supervisor.run([self._setup_command()]):
                if supervisor.stopping.is_set() or self._state() != "READY":
                    return False
                raise InputError(f"--setup failed on {self._name} with status {status}.")
            self._set_up = True
        self._was_ready = True
        return not supervisor.stopping.is_set()

    def _state(self) -> str | None:
        """The TPU's state, or `None` if there is no such TPU."""
        for node in json.loads(tools.call(self._gcloud("list", "--format=json"))):
            if node["name"].rpartition("/")[2] == self._name:
                return node["state"]
        return None

    def _delete(self) -> None:
        try:
            if self._state() is not None:
                options.note(f"Deleting {self._name}.")
                tools.call(self._gcloud("delete", self._name))
        except InputError as error:
            raise InputError(f"{self._name} was not deleted, and may be billed. {error}") from None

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
