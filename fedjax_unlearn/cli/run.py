"""The whole study: train, forget, train on with and without the guard, and compare with retraining.

No flag is required. A named data set brings its own defaults, in place of those shown here.
"""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn.cli import compare, console, methods, options, results
from fedjax_unlearn.runs import InputError, config

show = results.show_study
define_late_flags = methods.define_flags


def define_flags(values: flags.FlagValues) -> None:
    options.define(
        values, "workdir", str, None, "Keeps the trained run; nothing is kept without it."
    )
    options.define(values, "num_leavers", int, None, "How many clients leave, if none are named.")
    options.define(values, "plot", str, None, "By default stages.png, in --workdir or else here.")
    compare.define_comparison(values, continue_rounds=None)
    options.define_config(values, *config.PARTS)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    from fedjax_unlearn._internal import outputs
    from fedjax_unlearn.audit import plots
    from fedjax_unlearn.runs.study import study

    kept = options.workdir(values) if values.workdir else None
    plot = Path(values.plot) if values.plot else (kept or Path()) / "stages.png"
    outputs.require_suffix(plot, ".png", ".pdf", ".svg", flag="plot")
    if not kept and hosts.are_several():
        raise InputError("Several processes need a --workdir that all of them can see.")
    folder = contextlib.nullcontext(str(kept)) if kept else tempfile.TemporaryDirectory()
    with folder as workdir, console.progress() as progress:
        result = study(Path(workdir), progress=progress, **options.given(values, ["plot"]))
    try:
        with outputs.replacing(plot) as stream:
            plots.three_stages(result["results"]).savefig(stream, format=plot.suffix[1:], dpi=110)
    except OSError as error:  # The table is still worth having.
        console.error(f"Could not write the plot ({error}). Choose another place with --plot.")
        return result | {"plot": None}
    return result | {"plot": str(plot)}
