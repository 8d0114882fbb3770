"""Shows the record of each request, with what on disk still derives from its clients.

With --client it is one person's receipt, which names nobody else, and --output makes it a page.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from absl import flags
from rich import filesize

from fedjax_unlearn._internal import hosts
from fedjax_unlearn.audit import receipts
from fedjax_unlearn.cli import console, options
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.storage import ledger


def define_flags(values: flags.FlagValues) -> None:
    options.define_workdir(values)
    options.define(values, "client", str, None, "The id of the one client whose receipt it is.")
    options.define(values, "output", str, None, "With --client, an .html file to write it to.")


def execute(values: flags.FlagValues) -> dict[str, Any]:
    return Run.open(options.workdir(values)).receipt(**options.given(values))


def show(receipt: dict[str, Any]) -> None:
    if "client" in receipt:
        console.table(None, receipts.lines(receipt))
        print(f"\n{receipts.SCOPE}")
        return
    for entry in receipt["requests"]:
        remains = describe_files(entry["remains"]) or "nothing but this record"
        verdicts = ", ".join(f"{name}: {one['verdict']}" for name, one in entry["audits"].items())
        rows = [
            ("Audit", verdicts or "not audited"),
            ("Purged", entry["purged"] or "not yet"),
            ("Still on disk", remains),
        ]
        console.table(None, [*describe(entry), *rows])
        print()
    if facts := receipts.training(receipt):
        console.table(None, facts)
        print()
    if receipt["requests"]:
        print(receipts.SCOPE)
    else:
        print("Nobody has been forgotten in this run.")


def describe(entry: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A ledger entry in words."""
    kind = "approximate: the model may still hold some of these clients"
    if entry["exact"] and not ledger.repeats(entry):
        kind = f"a retraining without any client forgotten so far, {receipts.UNREPEATABLE}"
    elif entry["exact"]:
        kind = "exact: the model is that of a run without any client forgotten so far"
    elif entry.get("made_exact_by"):
        kind = f"approximate then; retrained since, by request {entry['made_exact_by']}"
    keys = ("clients", "rows", "classes")
    named = [(key.capitalize(), ", ".join(map(str, entry[key]))) for key in keys if entry[key]]
    guard, cost = dict(entry["guard"]), entry["cost"]
    error = f"{entry.get('estimated_error') or 0:.2f}, where 0 is retraining and 1 is doing nothing"
    return [
        (f"Request {entry['request']}", f"{entry['time']}, after round {entry['round']}"),
        *(named or [("Clients", "those of earlier requests")]),
        ("Method", f"{entry['method']} {_pairs(entry['settings'])}"),
        *([("Adopted", "the last audit's retraining")] if entry["info"].get("adopted") else []),
        *([("Why", entry["why"])] if entry.get("why") else []),
        ("Removal", kind),
        *([("Fitted again", "; ".join(entry["refitted"]))] if entry.get("refitted") else []),
        *([("Estimated error", error)] if entry.get("estimated_error") else []),
        ("Noise", _pairs(entry["noise"]) if entry["noise"] else "none"),
        ("Guard", f"{guard.pop('kind')} {_pairs(guard)}"),
        ("Cost", f"{cost['seconds']:.1f} s, {cost['example_gradients']:,} example gradients"),
        *([("Devices", hosts.machine_in_words(entry["machine"]))] if "machine" in entry else []),
        ("Model before", f"SHA-256 {entry['hash_before']}"),
        ("Model after", f"SHA-256 {entry['hash_after']}"),
    ]


def describe_files(items: Iterable[Mapping[str, Any]]) -> str:
    """One line for each kind of file."""
    return "\n".join(f"{i['kind']}: {i['what']} ({filesize.decimal(i['bytes'])})" for i in items)


def _pairs(values: Mapping[str, Any]) -> str:
    text = ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)
    return text and f"({text})"
