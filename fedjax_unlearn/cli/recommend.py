"""Lists the items with the highest predicted ratings, among those that a user has not rated."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_exported(values)
    options.define(values, "user", str, None, "The user's id.")
    options.define(values, "top", int, 10, "How many items to list.")
    options.define(values, "seen", tuple, None, "With --exported, the items to leave out.")
    options.define_at(values)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    user = options.required(values, "user")
    if values.seen and values.exported is None:
        raise InputError("--seen is for --exported. A run knows what the user has rated.")
    model = options.exported(values) or Run.open(options.workdir(values))
    return {"user": user, "items": model.recommend(**options.given(values, ["exported"]))}


def show(result: dict[str, Any]) -> None:
    rows = [(one["item"], one["title"], f"{one['rating']:.2f}") for one in result["items"]]
    console.table(("Item", "Title", "Predicted"), rows, text_columns=2)
