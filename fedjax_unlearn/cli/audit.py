"""Judges each leaver against the paired retraining, and writes report.html into the run's folder.

A leaver whose rows are gone is judged on the inputs that remain. To adopt the audit's retraining
as the run's model, follow it with "forget --method=retrain", which then trains nothing.
"""

from typing import Any

from absl import flags

from fedjax_unlearn.audit import columns
from fedjax_unlearn.cli import console, options, results
from fedjax_unlearn.runs import Run, config

_CLIENTS_SHOWN = 20


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define_config(values, config.AuditConfig)
    options.define_locations(values)


def execute(values: flags.FlagValues) -> dict[str, Any]:
    with console.progress() as progress:
        run = Run.open(options.workdir(values), progress=progress)
        audit = run.audit(**options.given(values))
    return audit.to_json() | {"report": str(run.workdir / "report.html")}


def show(audit: dict[str, Any]) -> None:
    print(f"Verdict: {audit['verdict']}. {audit['reason']}")
    if audit["exact"]:
        print("The removal is exact, and so done: this model was retrained without the leavers.")
    else:
        print('"forget --method=retrain" now adopts the retraining, which is exact, at no cost.')
    print()
    worst_first = columns.worst_first(audit["per_client"])
    cells = [
        [client, own["verdict"], *(one.show(own) for one in columns.PER_CLIENT)]
        for client, own in worst_first[:_CLIENTS_SHOWN]
    ]
    console.table(["Client", "Verdict", *(one.title for one in columns.PER_CLIENT)], cells, 2)
    if rest := worst_first[_CLIENTS_SHOWN:]:
        print(f"The report has the other {len(rest):,}, of which none fares worse.")
    print()
    metrics = audit["metrics"]
    rows = [([title], metrics[name]) for name, title in columns.MODELS.items() if name in metrics]
    results.metrics_table(rows, *columns.details("distance_ratio", "attack_auc", "relearnt_loss"))
    if strong := audit["strong"]:
        print()
        cells = [
            [columns.MODELS[name], *(one.show(strong[name]) for one in columns.STRONG)]
            for name in ("model", "retrained")
        ]
        console.table(["", *(one.title for one in columns.STRONG)], cells)
    print(f"\nThe report is in {audit['report']}, with JSON, CSV and LaTeX beside it.")
