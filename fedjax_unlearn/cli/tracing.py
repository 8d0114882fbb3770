"""The `trace` command, which finds the clients behind some mistakes."""

from pathlib import Path

from absl import flags

from fedjax_unlearn.cli import console, options
from fedjax_unlearn.cli.commands import Result, command
from fedjax_unlearn.cli.options import MOVED_DATA, WORKDIR, Flag
from fedjax_unlearn.runs import Run

_MOST_OTHERS_SHOWN = 8


def _show_ranking(result: Result) -> None:
    shown = result["clients"][: len(result["suspects"]) + _MOST_OTHERS_SHOWN]
    rows = [(one["client"], "suspect" * one["suspect"], f"{one['score']:z.4f}") for one in shown]
    console.table(("Client", "", "Score"), rows, text_columns=2)
    if len(shown) < len(result["clients"]):
        print(f"These are the highest {len(shown)} scores of {len(result['clients']):,}.")
    if result["suspects"]:
        print(f"\nRemoval is the final test of a suspect:\n\n  {result['command']}\n")
    else:
        print("\nNo client stands out. These look like ordinary mistakes, and accuse nobody.")
    if result["plot"]:
        print(f"The plot of the blame is in {result['plot']}.")


@command(
    [
        WORKDIR,
        Flag("input", str, None, "Inputs that the model gets wrong, with their right labels."),
        Flag("plot", str, "trace.png", "The plot's file; --plot= makes none."),
        *MOVED_DATA,
    ],
    _show_ranking,
)
def trace(values: flags.FlagValues) -> Result:
    """Ranks the clients by their blame for some mistakes, and marks any suspects.

    A few inputs are enough, in a file laid out as for training. If the history has shares, no
    client's data is read. The run stays as it is.
    """
    inputs, plot = options.required(values, "input"), values.plot or None
    run = Run.open(options.path(values))
    found = run.trace(inputs, plot and Path(plot), **options.given(values, ["input", "plot"]))
    return found | {"plot": plot}
