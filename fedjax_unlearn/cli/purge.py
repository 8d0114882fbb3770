"""Deletes all that derives from forgotten clients, except the model and the requests' record."""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import console, options, receipt
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    text = "Delete the guard too, from which the leavers' rows can be rebuilt."
    options.define(values, "drop_guard", bool, True, text)
    options.define(values, "dry_run", bool, False, "Only say what would be deleted and ruled out.")
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    return Run.open(options.workdir(values)).purge(**options.given(values))


def show(result: dict[str, Any]) -> None:
    deleted, rules_out = (
        ("Would delete", "Would rule out") if result["dry_run"] else ("Deleted", "Rules out")
    )
    rows = [
        (deleted, receipt.describe_files(result["deleted"]) or "nothing"),
        ("Remains", f"{receipt.describe_files(result['remains'])}\nledger: the requests".strip()),
        (rules_out, "\n".join(result["rules_out"]) or "nothing"),
    ]
    console.table(None, rows)
