"""An audit as files: one self-contained page, and its figures as JSON, CSV and LaTeX."""

import base64
import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fedjax_unlearn.audit import columns, plots, receipts, verdict
from fedjax_unlearn.audit.columns import MODELS, Column, text_cell
from fedjax_unlearn.audit.paired import Finding
from fedjax_unlearn.audit.result import Audit


def files(audit: Audit) -> dict[str, str]:
    """Returns the content of `report.html`, `.json`, `.csv` and `.tex`, by file name.

    Args:
        audit: The audit of a run.
    """
    attack = audit.attack or {}
    measures = {name: own | attack.get(name, {}) for name, own in audit.metrics.items()}
    table = _table(columns.main_columns(measures.values(), *columns.DETAILS), measures)
    return {
        "report.html": _page(audit, table),
        "report.json": json.dumps(audit.to_json(), indent=1, allow_nan=False),
        "report.csv": _csv(audit, measures),
        "report.tex": _latex(table),
    }


def _table(shown: Sequence[Column], models: Mapping[str, Any]) -> list[list[str]]:
    """A row of headings, and then one row for each measure, with a column for each model."""
    names = [name for name in MODELS if name in models]
    rows = [
        [one.title.replace("\n", " "), *(one.show(models[name]) for name in names)] for one in shown
    ]
    return [["", *(MODELS[name] for name in names)], *rows]


def _relearning(losses: Mapping[str, Sequence[float]] | None) -> list[list[str]] | None:
    if not losses:
        return None
    steps = range(len(losses["model"]))
    shown = [Column(str(step), f"Step {step}", "{:.3f}".format) for step in steps]
    return _table(
        shown, {name: dict(zip(map(str, steps), own, strict=True)) for name, own in losses.items()}
    )


def _page(audit: Audit, table: list[list[str]]) -> str:
    figures = {
        "stages": plots.timeline(audit),
        "attack": plots.roc_curves(audit.attack) if audit.attack else None,
        "cost": plots.quality_against_cost(audit),
        "strong": plots.roc_curves(audit.strong) if audit.strong else None,
    }
    return receipts.render(
        "report.html",
        audit=audit,
        rules=verdict,
        training=receipts.training(vars(audit)),
        findings=[Finding(**one) for one in audit.findings],
        leavers=columns.worst_first(audit.per_client),
        per_client=columns.PER_CLIENT,
        measures=table,
        relearning=_relearning((audit.text or {}).get("relearning")),
        cost=_table(columns.COST, audit.cost),
        strong=audit.strong and _table(columns.STRONG, audit.strong),
        images={name: figure and _data_url(figure) for name, figure in figures.items()},
    )


def _data_url(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=130, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _csv(audit: Audit, measures: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [
        {"model": name, "clients": text_cell(", ".join(audit.clients))}
        | {
            key: value
            for key, value in (dict(own) | audit.cost.get(name, {})).items()
            if key != "curve"
        }
        for name, own in measures.items()
    ]
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(dict.fromkeys(k for row in rows for k in row)))
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def _latex(table: list[list[str]]) -> str:
    head, *rows = table
    style = pd.DataFrame(rows, columns=head).style.hide(axis="index").format(escape="latex")
    # Plain rules, so that the user's document needs no package.
    rules = [
        {"selector": rule, "props": ":hline;"} for rule in ("toprule", "midrule", "bottomrule")
    ]
    latex = style.set_table_styles(rules).to_latex(column_format="l" + "r" * (len(head) - 1))
    return latex.replace("|", "$|$")
