"""Checks the stored files against the manifest and, after a retraining, trains again from scratch.

The fresh training must give the run's model bit for bit. It exits with status 1 if a check fails.
"""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import console, options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    with console.progress() as progress:
        return Run.open(options.workdir(values), progress=progress).verify(**options.given(values))


def exit_status(result: dict[str, Any]) -> int:
    return int(not result["verified"])


def show(result: dict[str, Any]) -> None:
    print(f"{'Verified' if result['verified'] else 'Not verified'}. {result['reason']}")
    rows = [("Files checked", f"{result['files']:,}")]
    if result["damaged"]:
        rows.append(("Damaged", "\n".join(result["damaged"])))
    else:
        rows.append(("Model", f"SHA-256 {result['model_hash']}"))
    console.table(None, rows)
