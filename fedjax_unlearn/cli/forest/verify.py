"""Refits a forest from scratch to the rows that it has now, and compares the two hashes."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import console
from fedjax_unlearn.cli.forest import shared


def define_flags(values: flags.FlagValues) -> None:
    shared.define_forest(values)
    shared.define_dataset(values, "Take the rows from this table, not from the forest's own copy")


def execute(values: flags.FlagValues) -> dict[str, Any]:
    forest, tabular = shared.load(values), shared.tabular()
    if values.dataset is None:
        fresh = forest.refit()
    else:
        table, _, roles = shared.read_dataset(values, forest)
        fresh = tabular.refit_to(forest, tabular.examples_for(forest, table, roles))
    saved, refitted = forest.fingerprint(), fresh.fingerprint()
    if saved != refitted:
        raise InputError(
            f"The hashes differ: {values.forest} has {saved}, and a fresh fit has {refitted}. "
            "The file or the data has been changed. Fit the forest again to the rows that remain."
        )
    hashes = {"hash": saved, "refit_hash": refitted, "identical": True}
    return shared.summary(values, forest) | hashes


def show(result: dict[str, Any]) -> None:
    console.table(None, [("Saved", result["hash"]), ("Refitted", result["refit_hash"])])
    print(f"The hashes agree: this is the forest of exactly these {result['rows']:,} rows.")
