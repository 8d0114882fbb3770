"""What the processes of `test_faults` do. They fork from a server that has loaded the code."""

import math
import os
import re
import resource
import signal
import sys
import threading
import time

import jax

from fedjax_unlearn import cli

_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


def killed_at(point, workdir, args, counter):
    """Runs a command, and is killed just before its change number `point` to the folder."""
    lock = threading.Lock()  # Orbax writes from several threads.

    def count(event, details):
        # TensorStore spreads a checkpoint over a number of such files that varies from run to run.
        if event == "os.remove" and re.fullmatch("[0-9a-f]{32}", str(details[0])):
            return
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        # A tree is deleted by names relative to its folders.
        relative = event in ("os.remove", "os.rmdir") and details[1] not in (None, -1)
        if relative or ((writes or event in _CHANGES) and str(workdir) in str(details[0])):
            with lock:
                if counter.value == point:
                    os.kill(os.getpid(), signal.SIGKILL)
                counter.value += 1

    sys.addaudithook(count)
    sys.exit(cli.main(args))


def short_of_space(limit, args):
    """Runs a command whose writes fail once a file has `limit` bytes."""
    # Otherwise the limit would leave truncated programs in the cache that other tests share.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    sys.exit(cli.main(args))


def command(args):
    sys.exit(cli.main(args))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
