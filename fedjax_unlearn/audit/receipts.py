"""One person's receipt in words, for the terminal and as a page. Loads no NumPy."""

from collections.abc import Mapping
from typing import Any

from fedjax_unlearn.audit.pages import date, render

SCOPE = "This covers the run's folder, not the data set, exported models or backups."
UNREPEATABLE = "on devices that do not repeat their bits, so a fresh run cannot confirm it"

_MEANINGS = {
    "forgotten": "on their data, the model is like one that never met them",
    "not_forgotten": "the model still holds their data",
    "over_forgotten": "the model is oddly bad at their data, which marks them out",
    "damaged": "the removal has hurt the model",
    "inconclusive": "the measurements could not tell",
}


def lines(receipt: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A title and a text for each fact."""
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
        *_audit(receipt["audit"]),
        *training(receipt),
        ("Still derived from their data", remains or "nothing but this record"),
        ("The last of it went", date(receipt["cleared"]) if receipt["cleared"] else cleared),
        ("Issued", f"{date(receipt['time'])}, by fedjax_unlearn {receipt['version']}"),
    ]


def training(facts: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The lines on private training and on starting weights, where a run has those."""
    found = []
    if spent := facts.get("privacy"):
        found += [
            ("Privacy", f"ε = {spent['epsilon']:.3g} at δ = {spent['delta']:g}, for each client"),
            ("Not covered by ε", "\n".join(spent["not_covered"])),
        ]
    if facts.get("pretrained"):
        found.append(("Starting weights", "given; no removal reaches what they had already learnt"))
    return found


def page(receipt: Mapping[str, Any]) -> str:
    """The receipt as one self-contained HTML file."""
    verdict = receipt["verdict"]
    if not receipt["exact_since"]:
        tone = "inconclusive" if verdict == "not audited" else verdict
        summary = f"The removal is approximate. Its verdict: {verdict.replace('_', ' ')}."
    elif receipt["remains"]:
        tone, summary = (
            "inconclusive",
            f"The removal is {_kind(receipt)}. Some stored files derive from them.",
        )
    else:
        tone, summary = (
            "forgotten",
            f"The removal is {_kind(receipt)}, and only this record is left.",
        )
    values = {"client": receipt["client"], "tone": tone, "summary": summary, "scope": SCOPE}
    return render("receipt.html", lines=lines(receipt)[1:], **values)


def _kind(receipt: Mapping[str, Any]) -> str:
    return "exact" if receipt["repeats"] else "a retraining"


def _audit(audit: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    if audit is None:
        return [("Verdict", "not audited")]
    which = "the present model" if audit["is_current"] else "a model that has changed since"
    return [
        ("Verdict", f"{audit['verdict'].replace('_', ' ')}: {_MEANINGS[audit['verdict']]}"),
        ("Audited", f"{date(audit['time'])}, after round {audit['round']}, on {which}"),
        ("Audited model", f"SHA-256 {audit['model_hash']}"),
    ]
