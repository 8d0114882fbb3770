"""Removes clients from the model and from all later rounds, and enters that in the ledger."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.cli import audit, console, methods, options, receipt, results
from fedjax_unlearn.runs import Run

define_late_flags = methods.define_flags


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define(values, "clients", tuple, None, "The ids of the clients that leave.")
    options.define_parts(values)
    text = f"{', '.join(methods.listed())}, or package.module:factory. Only retrain is exact."
    options.define(values, "method", str, "auto", text)
    options.define(
        values, "dry_run", bool, False, "Show the effect and the cost, and change nothing."
    )
    options.define(values, "audit", bool, False, "Audit at once, while the rows are still there.")
    options.define_config(values, RemovalConfig)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    with console.progress() as progress:
        run = Run.open(options.workdir(values), progress=progress)
        entry = run.forget(**options.given(values))
    if entry.get("audit"):
        entry["audit"]["report"] = str(run.workdir / "report.html")
    return entry


def show(entry: dict[str, Any]) -> None:
    console.table(None, receipt.describe(entry))
    print()
    results.metrics_table(
        [([when.capitalize()], entry["metrics"][when]) for when in ("before", "after")]
    )
    if entry.get("audit"):
        print()
        audit.show(entry["audit"])
    if entry["dry_run"]:
        print("\nThis was a dry run: nothing has changed.")
    else:
        print(
            '\nAfter any "audit", the rows may be erased. "purge" deletes what derives from them.'
        )
