"""Checks the promises on the devices that it finds. Run it first on a new cluster.

It exits with status 1 if a check fails.
"""

from typing import Any

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn.cli import console, options


def define_flags(values: flags.FlagValues) -> None:
    text = "A folder on the file system that runs will use; a temporary one if not given."
    options.define(values, "workdir", str, None, text)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    from fedjax_unlearn.runs.commands import verify

    return verify.selftest(options.workdir(values) if values.workdir else None)


def exit_status(result: dict[str, Any]) -> int:
    return int(not all(result["checks"].values()))


def show(result: dict[str, Any]) -> None:
    rows = [(name, "holds" if holds else "FAILS") for name, holds in result["checks"].items()]
    speed = f"{1000 * result['seconds_per_round']:.1f} ms for 8 clients of LeNet on the digits"
    console.table(
        None, [("Devices", hosts.machine_in_words(result["machine"])), *rows, ("A round", speed)]
    )
