"""The commands that serve a request to forget: `forget`, `audit`, `verify`, `receipt`, `purge`."""

from collections.abc import Iterable, Mapping
from typing import Any

from absl import flags
from rich import filesize

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.audit import columns, receipts
from fedjax_unlearn.cli import console, methods, options
from fedjax_unlearn.cli.commands import Result, command
from fedjax_unlearn.cli.options import MOVED_DATA, WORKDIR, Flag
from fedjax_unlearn.runs import Run, config

_MAX_CLIENTS_SHOWN = 20


def _forget_flags(args: list[str]) -> list[Flag]:
    choices = f"{', '.join(methods.built_in())}, or package.module:factory"
    return [
        WORKDIR,
        options.LEAVERS,
        *options.ROWS_AND_CLASSES,
        Flag("method", str, "auto", f"The removal method: {choices}. Only retrain is exact."),
        Flag("dry_run", bool, False, "Show the effect and the cost, and change nothing."),
        Flag("audit", bool, False, "Audit at once, while the leavers' rows are still there."),
        *options.from_configs(RemovalConfig),
        *MOVED_DATA,
        *methods.flags_for(args),
    ]


def _show_removal(entry: Result) -> None:
    console.table(None, _describe_request(entry))
    print()
    metrics = entry["metrics"]
    console.metrics_table([(["Before"], metrics["before"]), (["After"], metrics["after"])])
    print()
    if entry.get("audit"):
        _show_audit(entry["audit"])
        print()
    if entry["dry_run"]:
        print("This was a dry run: nothing has changed.")
    else:
        print('After any "audit", the rows may be erased. "purge" deletes what derives from them.')


@command(_forget_flags, _show_removal, distributed=True)
def forget(values: flags.FlagValues) -> Result:
    """Removes clients, rows or classes from a run.

    They are removed from the model and from all later rounds. The run's ledger records the request.
    """
    with console.progress() as progress:
        run = Run.open(options.path(values), progress=progress)
        entry = run.forget(**options.given(values))
    if entry.get("audit"):
        entry["audit"]["report"] = str(run.workdir / "report.html")
    return entry


def _show_audit(result: Result) -> None:
    print(f"Verdict: {result['verdict']}. {result['reason']}")
    if result["exact"]:
        print("The removal is exact, and so done: this model was retrained without the leavers.")
    else:
        print('"forget --method=retrain" now adopts the retraining, which is exact, at no cost.')
    print()
    worst_first = columns.worst_first(result["per_client"])
    cells = [
        [client, own["verdict"], *(column.show(own) for column in columns.PER_CLIENT)]
        for client, own in worst_first[:_MAX_CLIENTS_SHOWN]
    ]
    header = ["Client", "Verdict", *(column.title for column in columns.PER_CLIENT)]
    console.table(header, cells, text_columns=2)
    num_hidden = len(worst_first) - _MAX_CLIENTS_SHOWN
    if num_hidden > 0:
        print(f"The report has the other {num_hidden:,}, of which none fares worse.")
    print()
    metrics = result["metrics"]
    rows = [([title], metrics[name]) for name, title in columns.MODELS.items() if name in metrics]
    console.metrics_table(rows, *columns.details("distance_ratio", "attack_auc", "relearnt_loss"))
    strong = result["strong"]
    if strong:
        print()
        cells = [
            [columns.MODELS[name], *(column.show(strong[name]) for column in columns.STRONG)]
            for name in ("model", "retrained")
        ]
        console.table(["", *(column.title for column in columns.STRONG)], cells)
    print(f"\nThe report is in {result['report']}, with JSON, CSV and LaTeX beside it.")


@command(
    [WORKDIR, *options.from_configs(config.AuditConfig), *MOVED_DATA], _show_audit, distributed=True
)
def audit(values: flags.FlagValues) -> Result:
    """Judges the forgetting so far, and writes report.html into the run's folder.

    Each leaver is judged against a retraining without the leavers. A leaver whose rows are gone is
    judged on the inputs that remain. To adopt that retraining as the run's model, follow the audit
    with "forget --method=retrain", which then has nothing to train.
    """
    with console.progress() as progress:
        run = Run.open(options.path(values), progress=progress)
        result = run.audit(**options.given(values))
    return result.to_json() | {"report": str(run.workdir / "report.html")}


def _show_verification(result: Result) -> None:
    print(f"{'Verified' if result['verified'] else 'Not verified'}. {result['reason']}")
    rows = [("Files checked", f"{result['files']:,}")]
    if result["damaged"]:
        rows.append(("Damaged", "\n".join(result["damaged"])))
    else:
        rows.append(("Model", f"SHA-256 {result['model_hash']}"))
    console.table(None, rows)


@command(
    [WORKDIR, *MOVED_DATA],
    _show_verification,
    distributed=True,
    passed_fn=lambda result: result["verified"],
)
def verify(values: flags.FlagValues) -> Result:
    """Checks the stored files, and checks a retraining against a fresh training.

    Files are checked against the run's manifest. After a retraining, this command also trains
    again from scratch, which must give the run's model bit for bit. The exit status is 1 if a
    check fails.
    """
    with console.progress() as progress:
        return Run.open(options.path(values), progress=progress).verify(**options.given(values))


def _show_receipt(result: Result) -> None:
    if "client" in result:
        console.table(None, receipts.lines(result))
        print(f"\n{receipts.SCOPE}")
        return
    for entry in result["requests"]:
        verdicts = ", ".join(f"{name}: {own['verdict']}" for name, own in entry["audits"].items())
        rows = [
            ("Audit", verdicts or "not audited"),
            ("Purged", entry["purged"] or "not yet"),
            ("Still on disk", _describe_files(entry["remains"]) or "nothing but this record"),
        ]
        console.table(None, [*_describe_request(entry), *rows])
        print()
    training = receipts.training(result)
    if training:
        console.table(None, training)
        print()
    print(receipts.SCOPE if result["requests"] else "Nobody has been forgotten in this run.")


@command(
    [
        WORKDIR,
        Flag("client", str, None, "Give the receipt of this one client, which names no other."),
        Flag("output", str, None, "With --client, an .html file to write the receipt to."),
    ],
    _show_receipt,
)
def receipt(values: flags.FlagValues) -> Result:
    """Shows the record of each request.

    The record lists the files that still derive from the request's clients. --workdir may be a run
    or a recorder's folder.
    """
    folder = _recorded(values)
    if folder is None:
        return Run.open(options.path(values)).receipt(**options.given(values))
    from fedjax_unlearn.bridge import receipts as recorded

    return recorded.receipt(folder, **options.given(values))


def _show_purge(result: Result) -> None:
    deleted = _describe_files(result["deleted"]) or "nothing"
    rules_out = "\n".join(result["rules_out"]) or "nothing"
    rows = [
        ("Would delete" if result["dry_run"] else "Deleted", deleted),
        ("Remains", f"{_describe_files(result['remains'])}\nledger: the requests".strip()),
        ("Would rule out" if result["dry_run"] else "Rules out", rules_out),
    ]
    console.table(None, rows)


@command(
    [
        WORKDIR,
        Flag("drop_guard", bool, True, "Delete the guard too, which can reveal the leavers' rows."),
        Flag("keep_history", bool, False, "Keep the history, so that the next request is cheap."),
        Flag("dry_run", bool, False, "Only say what would be deleted and ruled out."),
        *MOVED_DATA,
    ],
    _show_purge,
)
def purge(values: flags.FlagValues) -> Result:
    """Deletes the files that still derive from forgotten clients.

    The model and the record of the requests are kept. --workdir may be a recorder's folder.
    """
    folder = _recorded(values)
    if folder is None:
        return Run.open(options.path(values)).purge(**options.given(values))
    from fedjax_unlearn.bridge import receipts as recorded

    return recorded.purge(folder, **options.given(values, [flag.name for flag in MOVED_DATA]))


def _recorded(values: flags.FlagValues) -> Any:
    """The recorder's folder that --workdir names, or `None` if it names none."""
    if not any(options.path(values).glob("recorder*.json")):
        return None
    from fedjax_unlearn.bridge.folder import Folder

    return Folder(options.path(values))


def _describe_request(entry: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A ledger entry as rows of a title and a text."""
    rows = [(f"Request {entry['request']}", f"{entry['time']}, after round {entry['round']}")]
    keys = [key for key in ("clients", "rows", "classes") if entry[key]]
    rows += [(key.capitalize(), ", ".join(map(str, entry[key]))) for key in keys]
    if not keys and entry.get("trimmed"):
        rows.append(("Lost rows of", ", ".join(entry["trimmed"])))
    elif not keys:
        rows.append(("Clients", "those of earlier requests"))
    rows.append(("Method", f"{entry['method']} {_in_brackets(entry['settings'])}"))
    if entry["info"].get("adopted"):
        rows.append(("Adopted", "the last audit's retraining"))
    if entry.get("why"):
        rows.append(("Why", entry["why"]))
    rows.append(("Removal", _describe_exactness(entry)))
    if entry.get("refitted"):
        rows.append(("Fitted again", "; ".join(entry["refitted"])))
    if entry.get("estimated_error"):
        scale = "where 0 is retraining and 1 is doing nothing"
        rows.append(("Estimated error", f"{entry['estimated_error']:.2f}, {scale}"))
    guard = dict(entry["guard"])
    cost = entry["cost"]
    rounds = f"{cost['rounds']:,} rounds, " if "rounds" in cost else ""
    rows += [
        ("Noise", _in_brackets(entry["noise"]) if entry["noise"] else "none"),
        ("Guard", f"{guard.pop('kind')} {_in_brackets(guard)}"),
        (
            "Cost",
            f"{cost['seconds']:.1f} s, {rounds}{cost['example_gradients']:,} example gradients",
        ),
    ]
    if "machine" in entry:
        rows.append(("Devices", hosts.machine_in_words(entry["machine"])))
    rows.append(("Model before", f"SHA-256 {entry['hash_before']}"))
    rows.append(("Model after", f"SHA-256 {entry['hash_after']}"))
    return rows


def _describe_exactness(entry: Mapping[str, Any]) -> str:
    if entry["exact"] and not receipts.repeats(entry):
        return f"a retraining without any client forgotten so far, {receipts.UNREPEATABLE}"
    if entry["exact"]:
        return "exact: the model is that of a run without any client forgotten so far"
    if entry.get("made_exact_by"):
        return f"approximate then; retrained since, by request {entry['made_exact_by']}"
    return "approximate: the model may still hold some of these clients"


def _describe_files(items: Iterable[Mapping[str, Any]]) -> str:
    """One line for each kind of file."""
    return "\n".join(
        f"{item['kind']}: {item['what']} ({filesize.decimal(item['bytes'])})" for item in items
    )


def _in_brackets(settings: Mapping[str, Any]) -> str:
    text = ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)
    return text and f"({text})"
