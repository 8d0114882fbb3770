"""What a process asks of `jax.distributed`, which is a stand-in here."""

import sys
from types import SimpleNamespace

import pytest
from absl import flags

from fedjax_unlearn._internal import files
from fedjax_unlearn.cli import cluster, options


@pytest.fixture
def join(monkeypatch):
    """Joins as the last task of a Slurm step, and returns all that was set."""

    def join(environ, backend="gpu", cache_dir=None):
        settings = {}
        jax = SimpleNamespace(
            config=SimpleNamespace(
                update=settings.__setitem__, values={"jax_compilation_cache_dir": cache_dir}
            ),
            distributed=SimpleNamespace(initialize=settings.update),
            default_backend=lambda: backend,
            process_count=lambda: 4,
        )
        values = flags.FlagValues()
        options.define(values, options.CLUSTER)
        values(["train"])
        step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NODEID": "2", "SLURM_LOCALID": "1"}
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "jax", jax)
            patch.setattr(cluster, "os", SimpleNamespace(environ=step | environ))
            cluster.join(values)
        return settings

    return join


@pytest.mark.parametrize(
    ("tasks", "visible", "more", "expected"),
    [
        ("1(x4)", "0,1,2,3", {"SLURM_LOCALID": "0"}, [0, 1, 2, 3]),
        ("1(x2),2", "4,5,6,7", {}, [2, 3]),
        ("1(x2),2", "0,1", {}, [1]),
        ("1(x2),2", "3", {}, [0]),
        ("1(x2),2", "2,3", {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("1(x2),2", "0,1,2,3", {"SLURM_GPUS_PER_TASK": "2"}, [2, 3]),
        ("1(x2),2", "0,1", {"JAX_LOCAL_DEVICE_IDS": "0"}, None),
        ("1(x2),2", "", {}, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus_that_it_sees(
    join, tasks, visible, more, expected
):
    environ = {"SLURM_STEP_TASKS_PER_NODE": tasks, "CUDA_VISIBLE_DEVICES": visible}
    assert join(environ | more)["local_device_ids"] == expected


def test_several_hosts_use_only_a_cache_that_the_user_has_named_and_never_on_cpus(join):
    def is_on(*args):
        return join({}, *args).get("jax_enable_compilation_cache", True)

    assert is_on("gpu", "/shared/cache")
    assert not is_on("gpu", str(files.cache_folder("compiled")))
    assert not is_on("cpu", "/shared/cache")
