"""One person's receipt: its facts from a ledger, its wording and its page. It loads no JAX."""

import datetime
import json
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_unlearn import __version__
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.audit import columns
from fedjax_unlearn.audit.result import MEASURED_ON, VERDICTS

SCOPE = "This covers the run's folder, not the data set, exported models or backups."
UNREPEATABLE = "on devices that do not repeat their bits, so a fresh run cannot confirm it"

# Near the start of each file that holds no more than the ledger does.
_RECORD = "fedjax_unlearn record"
_MEANINGS = {
    "forgotten": "the model is like one that never met them",
    "not_forgotten": "the model still holds their data",
    "over_forgotten": "the model is oddly bad at their data, which marks them out",
    "damaged": "the removal has hurt the model",
    "inconclusive": "the measurements could not tell",
}


def now() -> str:
    """The time for a ledger's entry."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def repeats(entry: Mapping[str, Any]) -> bool:
    """Whether a request ran where the same work gives the same bits. Older entries do not say.

    Args:
        entry: A request's entry in the ledger.
    """
    return entry.get("machine", {}).get("repeats", True)


def personal(
    everyone: Sequence[Mapping[str, Any]], client: str, members: Container[str], round: int
) -> dict[str, Any]:
    """Gives what a ledger says of one client, and names no other client.

    Args:
        everyone: The `requests` of a receipt.
        client: A client's id.
        members: The clients that are in training.
        round: The number of rounds done.
    """
    requests = [one for one in everyone if client in (*one["clients"], *one["trimmed"])]
    if not requests:
        cause = "is still in training" if client in members else "is in no request"
        raise InputError(f'Client {client!r} {cause}. "receipt" alone lists the requests.')
    last = requests[-1]
    exact_by = last["request"] if last["exact"] else last["made_exact_by"]
    retraining = exact_by and everyone[exact_by - 1]
    audit = last["audits"].get(client)
    if audit is not None:
        audit = dict(audit)
        is_latest = (audit.pop("requests"), audit["round"]) == (len(everyone), round)
        audit["is_current"] = audit.get("is_current", is_latest)
    # A later request's list of a kind holds an earlier one's.
    left = {item["kind"]: item for one in requests for item in one["remains"]}
    times = [one["cleared"] for one in requests]
    keys = ("request", "time", "round", "method", "exact", "hash_before", "hash_after")
    return {
        "client": client,
        "time": now(),
        "version": __version__,
        "requests": [
            {key: one[key] for key in keys} | {"whole": client in one["clients"]}
            for one in requests
        ],
        "model_hash": (retraining or last)["hash_after"],
        "exact_since": retraining and retraining["time"],
        "repeats": bool(retraining) and repeats(retraining),
        "verdict": audit["verdict"] if audit else "not audited",
        "audit": audit,
        "remains": [{key: item[key] for key in ("kind", "what")} for item in left.values()],
        "cleared": max(times) if all(times) else None,
    }


def lines(receipt: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Words a receipt, as a title and a text for each fact.

    Args:
        receipt: One client's receipt, as in `receipt --client --json`.
    """
    requests = [
        (
            "Request",
            f"{date(one['time'])}: to forget {'all' if one['whole'] else 'some'} of their data, "
            f"by the method {one['method']} (request {one['request']}, after round {one['round']})",
        )
        for one in receipt["requests"]
    ]
    removal = "approximate: the model was not retrained, and may still hold some of their data"
    if receipt["exact_since"]:
        since = date(receipt["exact_since"])
        removal = f"{_kind(receipt)} since {since}: the model was retrained without it"
        removal += "" if receipt["repeats"] else f", {UNREPEATABLE}"
    remains = "\n".join(f"{one['kind']}: {one['what']}" for one in receipt["remains"])
    cleared = "not yet" if remains else 'the date is not recorded; "purge" records one'
    return [
        ("Client", receipt["client"]),
        *requests,
        ("Removal", removal),
        ("Model after it", f"SHA-256 {receipt['model_hash']}"),
        *_audit(receipt["audit"]),
        *training(receipt),
        ("Still derived from their data", remains or "nothing but this record"),
        ("The last of it went", date(receipt["cleared"]) if receipt["cleared"] else cleared),
        ("Issued", f"{date(receipt['time'])}, by fedjax_unlearn {receipt['version']}"),
    ]


def training(facts: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Words the facts on private training and on starting weights, where a run has those.

    Args:
        facts: A receipt or an audit, of which `privacy` and `pretrained` are read.
    """
    found = []
    spent = facts.get("privacy")
    if spent:
        if spent["epsilon"] is None:
            found.append(("Privacy", f"no finite ε holds: {'; '.join(spent['unbounded_by'])}"))
        else:
            bound = f"ε = {spent['epsilon']:.3g} at δ = {spent['delta']:.3g}, for each client"
            found += [("Privacy", bound), ("Not covered by ε", "\n".join(spent["not_covered"]))]
    if facts.get("pretrained"):
        found.append(("Starting weights", "given; no removal reaches what they had already learnt"))
    return found


def page(receipt: Mapping[str, Any]) -> str:
    """Renders a receipt as one self-contained HTML file.

    Args:
        receipt: One client's receipt, as in `receipt --client --json`.
    """
    verdict = receipt["verdict"]
    if not receipt["exact_since"]:
        tone = "inconclusive" if verdict == "not audited" else verdict
        summary = f"The removal is approximate. Its verdict: {verdict.replace('_', ' ')}."
    elif receipt["remains"]:
        tone = "inconclusive"
        summary = f"The removal is {_kind(receipt)}. Some stored files derive from them."
    else:
        tone = "forgotten"
        summary = f"The removal is {_kind(receipt)}, and only this record is left."
    values = {"client": receipt["client"], "tone": tone, "summary": summary, "scope": SCOPE}
    return render("receipt.html", record=_RECORD, lines=lines(receipt)[1:], **values)


def purged_report(ledger: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the files that replace an audit's report after a purge, by name.

    They give each client's last verdict. If nobody was audited, there are no files.

    Args:
        ledger: The run's requests, oldest first.
    """
    per_client = {name: own for entry in ledger for name, own in entry.get("audits", {}).items()}
    if not per_client:
        return {}
    worst = min((own["verdict"] for own in per_client.values()), key=VERDICTS.index)
    keys = ("request", "time", "round", "method", "exact", "hash_after")
    requests = [{key: entry[key] for key in keys} for entry in ledger]
    report = {
        "generator": _RECORD,
        "verdict": worst,
        "per_client": per_client,
        "requests": requests,
    }
    values = {"leavers": columns.worst_first(per_client), "figures": columns.PER_CLIENT}
    values |= {"meanings": _MEANINGS, "measured_on": MEASURED_ON}  # type: ignore[dict-item]
    return {
        "report.json": json.dumps(report, indent=1),
        "report.html": render("purged.html", record=_RECORD, **report, **values),
    }


def is_record(path: Path) -> bool:
    """Whether a file is a receipt's page or a purged report, which hold nobody's data.

    Args:
        path: Any file. One that cannot be read is not a record.
    """
    try:
        with path.open("rb") as stream:
            return f'"{_RECORD}"'.encode() in stream.read(200)
    except OSError:
        return False


def _kind(receipt: Mapping[str, Any]) -> str:
    return "exact" if receipt["repeats"] else "a retraining"


def _audit(audit: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    if audit is None:
        return [("Verdict", "not audited")]
    which = "the present model" if audit["is_current"] else "a model that has changed since"
    return [
        ("Verdict", f"{audit['verdict'].replace('_', ' ')}: {_MEANINGS[audit['verdict']]}"),
        ("Audited", f"{date(audit['time'])}, after round {audit['round']}, on {which}"),
        ("Measured on", MEASURED_ON[audit.get("measured_on", "forgotten")]),
        ("Audited model", f"SHA-256 {audit['model_hash']}"),
    ]


def date(time: str) -> str:
    """Formats a time for people.

    Args:
        time: In ISO 8601, as the ledger holds it.

    Examples:
        >>> date("2026-03-01T09:30:12+00:00")
        '2026-03-01 09:30 UTC'
    """
    return datetime.datetime.fromisoformat(time).strftime("%Y-%m-%d %H:%M %Z")


def render(template: str, **values: Any) -> str:
    """Fills in a self-contained page. Users' text is escaped, and the page fetches nothing.

    Args:
        template: The name of an HTML file of this package.
        **values: The template's variables.
    """
    import jinja2  # A receipt on the terminal does without it.

    loader = jinja2.PackageLoader(__package__, ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["date"] = date
    return pages.get_template(template).render(**values)
