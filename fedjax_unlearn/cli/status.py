"""Shows a run's round, and its clients: in training, unknown and forgotten."""

from typing import Any

from absl import flags

from fedjax_unlearn._internal import hosts
from fedjax_unlearn.audit import receipts
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.runs import Run

_MOST_IDS = 200


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    return Run.open(options.workdir(values)).status()


def show(status: dict[str, Any]) -> None:
    config = status["config"]
    rows = [
        ("Round", status["round"]),
        ("Data", config["dataset"]),
        ("Model", config["model"]),
        ("History", f"{config['history']}, {status['stored_rounds']:,} rounds stored"),
        *(("Trained on", hosts.machine_in_words(one)) for one in status["machines"]),
        *receipts.training(status),
    ]
    for key in ("clients", "unknown", "forgotten"):
        ids = status[key]
        more = " … (--json lists all)" if len(ids) > _MOST_IDS else ""
        rows.append((f"{key.capitalize()} ({len(ids):,})", ", ".join(ids[:_MOST_IDS]) + more))
    console.table(None, rows)
