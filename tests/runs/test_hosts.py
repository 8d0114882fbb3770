"""Two real processes on loopback, with one device each."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from fedjax_unlearn.runs import Run
from tests.runs import faults


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def start():
    started = []

    def start(*args):
        address = free_address()
        command = [sys.executable, "-m", "fedjax_unlearn", *args, "--json", "--num_processes=2"]
        command += [f"--coordinator_address={address}", "--heartbeat_seconds=30"]
        env = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()}
        options = {
            "env": env | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"},
            "stdout": subprocess.PIPE,
        }
        started.extend(subprocess.Popen([*command, f"--process_id={i}"], **options) for i in (0, 1))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def result_of(processes):
    first, second = (process.communicate(timeout=300)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and second == b""
    return json.loads(first)


@pytest.mark.slow
def test_two_processes_match_one_through_a_kill_a_removal_and_an_audit(run, tmp_path, start):
    folder = tmp_path / "two"
    workdir, manifest = f"--workdir={folder}", folder / "run.json"
    flags = [
        f"--dataset={tmp_path / 'data.npz'}",
        "--hidden=16",
        "--batch_size=8",
        "--client_lr=0.1",
    ]
    writer, other = start("train", workdir, *flags, "--rounds=100000", "--checkpoint_every=5")
    faults.wait_until(lambda: manifest.exists() and json.loads(manifest.read_text())["round"], 300)
    other.kill()
    assert writer.wait(timeout=120) != 0

    two = Run.open(folder)
    rounds = two.status()["round"] + 2
    assert result_of(start("train", workdir, f"--rounds={rounds}"))["round"] == rounds
    result_of(start("forget", workdir, "--clients=a", "--method=fedrecovery", "--guard=direction"))
    audit = result_of(start("audit", workdir, "--num_references=2"))
    run.train(rounds)
    run.forget(["a"], "fedrecovery", guard="direction")
    assert audit["verdict"] == run.audit(num_references=2).verdict
    # A run goes on with another number of processes.
    for one in (run, two):
        one.train(rounds + 2)
    for path, leaf in run.export().items():
        np.testing.assert_allclose(two.export()[path], leaf, atol=1e-5)


AGREEING = """
import sys, jax, numpy as np
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate",
    coordinator_bind_address=sys.argv[1],
)
from fedjax_unlearn.federated import placement
own = {"w": np.float32([-0.0, 1 + 1e-7 * jax.process_index()]), "on": np.array(True)}
found = placement.agreed(own, placement.client_mesh())
assert found["w"].tobytes() == np.float32([-0.0, 1]).tobytes() and found["on"].dtype == bool
"""


def test_hosts_that_differ_in_a_last_bit_take_the_first_ones():
    env = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    command = [sys.executable, "-c", AGREEING, free_address()]
    processes = [subprocess.Popen([*command, str(n)], env=env) for n in (0, 1)]
    try:
        assert [one.wait(timeout=300) for one in processes] == [0, 0]
    finally:
        for one in processes:
            one.kill()
