"""The commands that train a run and report on it: `train`, `update`, `status` and `selftest`."""

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.errors import name_some
from fedjax_unlearn.audit import receipts
from fedjax_unlearn.audit.columns import Column
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.cli.commands import Result, command
from fedjax_unlearn.cli.options import MOVED_DATA, WORKDIR, Flag
from fedjax_unlearn.runs import Run, config
from fedjax_unlearn.runs.run import start_or_resume

_MAX_IDS_SHOWN = 200
_GROUPS = {
    "retained": "Training rows",
    "held_out": "Held-out rows",
    "unknown": "Unknown clients",
    "backdoor": "With the trigger",
}
_MEASURES = (
    Column("loss", "Loss", "{:.3f}".format),
    Column("accuracy", "Accuracy", "{:.1%}".format),
    Column("trivial_accuracy", "Always the\ncommonest class", "{:.1%}".format),
    Column("perplexity", "Perplexity", "{:.4g}".format),
    Column("trivial_perplexity", "By tokens'\nfrequency", "{:.4g}".format),
    Column("extraction_strength", "Extraction\nstrength", "{:.2f}".format),
    Column("rmse", "RMSE", "{:.3f}".format),
    Column("trivial_rmse", "Always\nthe mean", "{:.3f}".format),
)


def _show_status(result: Result) -> None:
    settings = result["config"]
    rows = [
        ("Round", result["round"]),
        ("Data", settings["dataset"]),
        ("Model", settings["model"]),
        ("History", f"{settings['history']}, {result['stored_rounds']:,} rounds stored"),
        *(("Trained on", hosts.machine_in_words(machine)) for machine in result["machines"]),
        *receipts.training(result),
    ]
    for key in ("clients", "unknown", "forgotten"):
        ids = result[key]
        more = " … (--json lists all)" if len(ids) > _MAX_IDS_SHOWN else ""
        rows.append((f"{key.capitalize()} ({len(ids):,})", ", ".join(ids[:_MAX_IDS_SHOWN]) + more))
    console.table(None, rows)


@command([WORKDIR], _show_status)
def status(values: flags.FlagValues) -> Result:
    """Shows a run's round and its clients.

    Clients are listed as in training, unknown (held out of training) or forgotten.
    """
    return Run.open(options.path(values)).status()


def _show_training(result: Result) -> None:
    _show_status(result)
    metrics = result["metrics"]
    groups = {title: metrics[key] for key, title in _GROUPS.items() if key in metrics}
    if groups:
        shown = [column for column in _MEASURES if any(map(column.show, groups.values()))]
        rows = [(title, *(column.show(own) for column in shown)) for title, own in groups.items()]
        print()
        console.table(["", *(column.title for column in shown)], rows)


@command([WORKDIR, *options.from_configs(*config.PARTS)], _show_training, distributed=True)
def train(values: flags.FlagValues) -> Result:
    """Starts, resumes or continues a run, until the run has --rounds in all.

    A named data set brings its own defaults, which replace the defaults shown here. On an existing
    run, each flag defaults to its stored value.
    """
    from fedjax_unlearn.runs.clients import enrolment  # Loads JAX, which --help does without.

    workdir = options.path(values)
    with console.progress() as progress, enrolment.reading_once():
        return start_or_resume(workdir, progress, options.given(values))[1]


def _show_update(result: Result) -> None:
    joined = name_some(result["joined"]) or "none"
    num_clients = len(result["clients"])
    print(f"New from round {result['round'] + 1}: {joined}. Clients now: {num_clients:,}.")
    if result["grown"]:
        print(f"With more rows: {name_some(result['grown'])}.")
    if result["changed"]:
        print(f"With lost or changed rows: {name_some(result['changed'])}.")
    if result["left"]:
        print(f"No longer in the data, and forgotten: {name_some(result['left'])}.")
    if result["request"]:
        print(f"Request {result['request']} has retrained the model without the lost rows.")


_ACCEPT_CHANGES = Flag(
    "accept_changes",
    bool,
    False,
    "Accept data in which clients have lost or changed rows, as a request to forget the old rows.",
)


@command([WORKDIR, _ACCEPT_CHANGES, *MOVED_DATA], _show_update, distributed=True)
def update(values: flags.FlagValues) -> Result:
    """Adds the new clients and rows of a newer copy of the data.

    They take part in training from the next round on.
    """
    with console.progress() as progress:
        return Run.open(options.path(values), progress=progress).update(**options.given(values))


def _show_selftest(result: Result) -> None:
    devices = hosts.machine_in_words(result["machine"])
    checks = [(name, "holds" if holds else "FAILS") for name, holds in result["checks"].items()]
    speed = f"{1000 * result['seconds_per_round']:.1f} ms for 8 clients of LeNet on the digits"
    console.table(None, [("Devices", devices), *checks, ("A round", speed)])


@command(
    [WORKDIR._replace(help="A folder on the runs' file system; a temporary folder if not given.")],
    _show_selftest,
    distributed=True,
    passed_fn=lambda result: all(result["checks"].values()),
)
def selftest(values: flags.FlagValues) -> Result:
    """Checks the package's guarantees on these devices, and times a round.

    Run this command first on a new cluster. The exit status is 1 if a check fails.
    """
    from fedjax_unlearn.runs.commands import verify

    return verify.selftest(options.path(values) if values.workdir else None)
