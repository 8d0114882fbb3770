"""The commands that set removal methods side by side, `run` and `compare`, and their table."""

import contextlib
import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.audit import columns
from fedjax_unlearn.cli import console, dispatch, methods, options
from fedjax_unlearn.cli.commands import Result, command
from fedjax_unlearn.cli.options import MOVED_DATA, WORKDIR, Flag
from fedjax_unlearn.runs import Run, config

# The settings that a row's label shows, each under the symbol that its paper uses.
_SYMBOLS = {"fedrecovery_scale": "K"}
# How to read the table, by the measure that each note explains.
_NOTES = {
    "backdoor_success": (
        "A backdoor was planted as evidence: while it succeeds, its client is not gone."
    ),
    "retained_rate_loss": (
        "UC stay, UF leave and UN never trained; UC and UF are scored on training ratings.\n"
        "RateLoss sums true minus predicted over ten ratings of a user, so errors cancel."
    ),
    "gap_closed": (
        "Gap closed is on the leavers' loss: 0% is doing nothing, and 100% is retraining.\n"
        "The distance ratio is on their predictions: 1 is doing nothing, and 0 is retraining."
    ),
}


def _show_study(study: Result) -> None:
    if study.get("story"):
        console.table(None, _story(study))
        print()
    print(_heading(study), end="\n\n")
    titles = {
        "trained": "Trained",
        "forgotten": "Removed",
        "continued": f"+{study['continue_rounds']} rounds",
    }
    rows: list[console.MetricsRow | None] = []
    stage = None
    spreads = study.get("spread", itertools.repeat(None))
    for result, spread in zip(study["results"], spreads, strict=False):
        starts_stage = result["stage"] != stage
        if starts_stage and rows:
            rows.append(None)
        stage = result["stage"]
        metrics = spread["mean"] | {"std": spread["std"]} if spread else result["metrics"]
        rows.append(((titles[stage] if starts_stage else "", _label(result)), metrics))
    details = ["distance_ratio", "attack_auc"]
    if study["classes"]:
        details.append("forgotten_accuracy")
    console.metrics_table(rows, *columns.details(*details))
    print()
    removals = [result for result in study["results"] if "cost" in result]
    cells = [[_label(one), *(c.show(one["cost"]) for c in columns.COST)] for one in removals]
    console.table(["Cost", *(column.title for column in columns.COST)], cells)
    print("", *_notes(study), sep="\n")


def _comparison_flags(continue_rounds: int | None) -> list[Flag]:
    return [
        options.LEAVERS,
        Flag(
            "methods",
            tuple,
            None,
            "The methods to compare. By default retrain, the controls, fedrecovery, residual and "
            "auto.",
        ),
        Flag("continue_rounds", int, continue_rounds, "Rounds to train after each removal."),
        Flag("seeds", tuple, None, "Repeat the comparison with each seed, and show the spread."),
        *options.from_configs(RemovalConfig),
    ]


def _run_flags(args: list[str]) -> list[Flag]:
    return [
        WORKDIR._replace(help="A folder that keeps the trained run. Without it, nothing is kept."),
        Flag("num_leavers", int, None, "How many clients leave, if --clients is not given."),
        Flag("plot", str, None, "The plot's file. By default stages.png, in --workdir or here."),
        *_comparison_flags(continue_rounds=None),
        *options.from_configs(*config.PARTS),
        *methods.flags_for(args),
    ]


@command(_run_flags, _show_study, distributed=True)
def run(values: flags.FlagValues) -> Result:
    """Runs the whole study: trains, forgets, trains on, and compares with retraining.

    Training goes on both with and without each method's guard. No flag is required. A named data
    set brings its own defaults, which replace the defaults shown here. On the digits it also traces
    the backdoor to its client, forgets that client and audits the result.
    """
    from fedjax_unlearn._internal import outputs
    from fedjax_unlearn.audit import plots
    from fedjax_unlearn.runs.study import study

    kept = options.path(values) if values.workdir else None
    plot = Path(values.plot) if values.plot else (kept or Path()) / "stages.png"
    outputs.require_suffix(plot, ".png", ".pdf", ".svg", flag="plot")
    if not kept and hosts.are_several():
        raise InputError("Several processes need a --workdir that all of them can see.")
    folder = contextlib.nullcontext(str(kept)) if kept else tempfile.TemporaryDirectory()
    with folder as workdir, console.progress() as progress:
        result = study(Path(workdir), progress=progress, **options.given(values, ["plot"]))
    try:
        with outputs.replacing(plot) as stream:
            others = [one["results"] for one in result.get("studies", [])[1:]]
            plots.three_stages(result["results"], *others).savefig(
                stream, format=plot.suffix[1:], dpi=110
            )
    except OSError as error:  # The table is still worth having.
        dispatch.fail(f"Could not write the plot ({error}). Choose another place with --plot.")
        return result | {"plot": None}
    return result | {"plot": str(plot)}


def _compare_flags(args: list[str]) -> list[Flag]:
    return [
        WORKDIR,
        *_comparison_flags(continue_rounds=0),
        *options.ROWS_AND_CLASSES,
        *MOVED_DATA,
        *methods.flags_for(args),
    ]


@command(_compare_flags, _show_study, distributed=True)
def compare(values: flags.FlagValues) -> Result:
    """Tries removal methods side by side, and leaves the run as it was."""
    with console.progress() as progress:
        return Run.open(options.path(values), progress=progress).compare(**options.given(values))


def _story(study: Result) -> list[tuple[str, str]]:
    """What became of the backdoor, step by step."""
    story = study["story"]
    inputs = f"The model calls {story['inputs']} images with a trigger a {story['label']}."
    planted = f"Client {name_some(story['planters'])} planted it."
    named = (
        f"It names client {name_some(story['suspects'])}."
        if story["suspects"]
        else "It names nobody."
    )
    rows = [("The mistake", inputs), ("trace", f"{named} {planted}")]
    if not story["suspects"]:
        return rows
    success = story["backdoor_success"]
    removal = (
        f"{story['method']} takes {story['rounds']} rounds, where training took {study['rounds']}."
    )
    fall = f"The backdoor's success goes from {success['before']:.1%} to {success['after']:.1%}."
    later = f"After {study['continue_rounds']} more rounds, its success is {success['later']:.1%}."
    verdict = f"The verdict is {story['verdict']}."
    return [*rows, ("forget", f"{removal} {fall}"), ("audit", verdict), ("train", later)]


def _heading(study: Result) -> str:
    targets = {
        f"client {name_some(study['clients'], 3)}": study["clients"],
        f"{study['num_rows']:,} rows": study["num_rows"],
        f"class {name_some(study['classes'])}": study["classes"],
    }
    seeds = ", ".join(map(str, study.get("seeds", [study["seed"]])))
    return (
        f"{study['dataset']}, {'seeds' if ',' in seeds else 'seed'} {seeds}: "
        f"forgetting {' and '.join(text for text, given in targets.items() if given)} after "
        f"{study['rounds']} rounds; {study['num_retained']:,} clients stay, and "
        f"{study['num_unknown']:,} never trained."
    )


def _label(result: Mapping[str, Any]) -> str:
    """The name of a row's method, with what a reader needs to tell the row from the others."""
    from fedjax_unlearn.unlearning import Method
    from fedjax_unlearn.unlearning.methods import build

    name = result["method"]
    if result["stage"] == "trained":
        return ""
    if result.get("ran", name) != name:
        return f"{name} (chose {result['ran']})"
    if result["stage"] == "continued":
        return name if result["guard"] == "none" else f"{name} + {result['guard']} guard"
    settings = result.get("settings", {})
    for key, symbol in _SYMBOLS.items():
        if settings.get(key):
            return f"{name} ({symbol} = {settings[key]:g})"
    method = build(name, settings)
    if isinstance(method, Method) and (method.exact or method.is_control):
        return f"{name} ({'the goal' if method.exact else 'control'})"
    return name


def _notes(study: Result) -> list[str]:
    """The lines under the table, which say how to read it."""
    measures = study["results"][0]["metrics"]
    notes = ["A good removal looks like retrain."]
    notes += [note for measure, note in _NOTES.items() if measure in measures]
    if "spread" in study:
        notes.append(
            "Cells are means ± standard deviations; labels and costs are the first seed's."
        )
    notes += [
        f"{result['method']} adds noise of standard deviation {result['noise']['scale']:.2g}."
        for result in study["results"]
        if result.get("noise")
    ]
    if study.get("plot"):
        notes.append(f"The plot of the three stages is in {study['plot']}.")
    return notes
