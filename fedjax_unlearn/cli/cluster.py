"""Joins the processes of a job on several hosts, as the flags, Slurm or a TPU VM describe it."""

import contextlib
import importlib.util
import ipaddress
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn._internal import files, hosts
from fedjax_unlearn._internal.errors import InputError


def join(values: flags.FlagValues) -> None:
    """Starts `jax.distributed` if this process is one of several. Call this before any computing.

    Args:
        values: The parsed flags, among them `options.CLUSTER`.
    """
    names = ("coordinator_address", "num_processes", "process_id")
    given: dict[str, Any] = {
        name: values[name].value for name in names if values[name].value is not None
    }
    if given.get("num_processes") == 1:
        return
    settings: dict[str, Any] = {}
    if len(given) == 3:
        settings["cluster_detection_method"] = "deactivate"
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        settings["cluster_detection_method"] = "slurm"
        settings["local_device_ids"] = _gpus_of_task()
    elif not _on_tpu():
        if given:
            raise InputError(
                "Give --coordinator_address, --num_processes and --process_id together."
            )
        return
    if "process_id" in given and not 0 <= given["process_id"] < given.get("num_processes", 2**31):
        raise InputError(
            f"--process_id is {given['process_id']}; it must be under --num_processes."
        )
    address = given.get("coordinator_address")
    if address is not None and _is_loopback(address):
        settings["coordinator_bind_address"] = address

    import jax

    # JAX would otherwise take SIGTERM for itself, and training would not save.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        heartbeat_timeout_seconds=values.heartbeat_seconds, **given, **settings
    )
    # With JAX 0.12, a CPU collective hangs if only some processes find it in the cache. Also, only
    # process 0 writes to a cache, so the command's default cache would stay empty on other hosts.
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_ours = Path(folder or "").is_relative_to(files.cache_folder("compiled"))
    if jax.default_backend() == "cpu" or (is_ours and jax.process_count() > 1):
        jax.config.update("jax_enable_compilation_cache", False)


@contextlib.contextmanager
def clean_stdout() -> Iterator[None]:
    """Redirects standard output to standard error, since JAX's collectives print into the JSON."""
    if not hosts.are_several():
        yield
        return
    usual = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(usual, 1)
        os.close(usual)


def _gpus_of_task() -> list[int] | None:
    """This Slurm task's share of the visible GPUs, or `None` to leave the choice to JAX.

    Left to itself, JAX takes only the GPU with the number `SLURM_LOCALID`.
    """
    env = os.environ
    visible = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES")
    # As in "2(x3),1": two tasks on each of three nodes, and one on the fourth.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if not visible or not groups or env.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks_by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    num_tasks = tasks_by_node[int(env["SLURM_NODEID"])]
    num_gpus = len(visible.split(","))
    asked = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # As in "2" or "a100:2".
    share = int(asked) if asked.isdecimal() else max(1, num_gpus // num_tasks)
    if share * num_tasks > num_gpus:  # Slurm shows each task only its own GPUs.
        return list(range(num_gpus))
    first = share * int(env["SLURM_LOCALID"])
    return list(range(first, first + share))


def _on_tpu() -> bool:
    if os.environ.get("JAX_PLATFORMS") == "cpu" or importlib.util.find_spec("libtpu") is None:
        return False
    return any(Path("/dev").glob("accel*")) or any(Path("/dev/vfio").glob("[0-9]*"))


def _is_loopback(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"--coordinator_address is {address}; it must be HOST:PORT.")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
