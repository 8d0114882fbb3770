"""The command's cache of compiled programs repairs itself."""

import os
import subprocess
import sys

import pytest

from fedjax_unlearn._internal import files

PROGRAM = """
import sys
from fedjax_unlearn.cli import process

with process.configured():
    import jax, numpy as np

    jax.monitoring.register_event_listener(lambda event, **_: print(event.split("/")[-1]))
    for name in sys.argv[1:]:
        jax.jit(getattr(jax.numpy, name))(np.ones(3))
"""


@pytest.fixture
def command(tmp_path):
    """Runs JAX's functions by name as a command would, and returns how many it found cached."""
    environ = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    environ[files.CACHE_VARIABLE] = str(tmp_path)

    def command(*names):
        line = [sys.executable, "-c", PROGRAM, *names]
        done = subprocess.run(line, env=environ, capture_output=True, text=True, check=True)
        assert "Warning" not in done.stderr
        return done.stdout.split().count("cache_hits")

    return command


def test_damaged_entries_are_replaced_and_the_others_kept(command, tmp_path):
    assert command("sin", "cos", "tan", "exp") == 0
    entries = {path.name.split("-")[0]: path for path in tmp_path.rglob("*-cache")}
    entries["jit_sin"].write_bytes(b"")
    entries["jit_cos"].write_bytes(entries["jit_cos"].read_bytes()[:-20])
    # A kill between the two files of an entry.
    next(tmp_path.rglob("jit_exp-*-atime")).unlink()

    assert command("sin", "cos", "tan") == 1
    assert command("sin", "cos", "tan", "exp") == 4


def test_entries_of_releases_that_compiled_data_in_are_deleted(command, tmp_path):
    (tmp_path / "compiled").mkdir()
    for name in ("jit__init-0a-cache", "jit__init-0a-atime"):
        (tmp_path / "compiled" / name).write_text("mean")
    command()
    assert not list(tmp_path.rglob("jit__init*"))
