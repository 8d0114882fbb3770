"""Takes a newer copy of the data, whose new clients and rows count from the next round on."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal.errors import name_some
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    text = "Take the data though clients have lost or changed rows. That loss is a request."
    options.define(values, "accept_changes", bool, False, text)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    with console.progress() as progress:
        return Run.open(options.workdir(values), progress=progress).update(**options.given(values))


def show(result: dict[str, Any]) -> None:
    joined = name_some(result["joined"]) or "none"
    print(
        f"New from round {result['round'] + 1}: {joined}. Clients now: {len(result['clients']):,}."
    )
    if result["grown"]:
        print(f"With more rows: {name_some(result['grown'])}.")
    if result["changed"]:
        print(f"With lost or changed rows: {name_some(result['changed'])}.")
    if result["left"]:
        print(f"No longer in the data, and forgotten: {name_some(result['left'])}.")
    if result["request"]:
        print(f"Request {result['request']} has retrained the model without the lost rows.")
