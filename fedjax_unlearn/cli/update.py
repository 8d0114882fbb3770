"""Takes a newer copy of the data, whose new clients and rows count from the next round on."""

from typing import Any

from absl import flags

from fedjax_unlearn.cli import options
from fedjax_unlearn.errors import name_some
from fedjax_unlearn.runs import Run


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    return Run.open(options.workdir(values)).update(**options.given(values))


def show(result: dict[str, Any]) -> None:
    joined = name_some(result["joined"]) or "none"
    print(
        f"New from round {result['round'] + 1}: {joined}. Clients now: {len(result['clients']):,}."
    )
    if result["grown"]:
        print(f"With more rows: {name_some(result['grown'])}.")
