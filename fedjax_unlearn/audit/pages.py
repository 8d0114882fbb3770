"""Fills in templates of self-contained pages. Users' text is escaped, and nothing is fetched."""

import datetime
from typing import Any


def date(time: str) -> str:
    """A time of the ledger, for people.

    Examples:
        >>> date("2026-03-01T09:30:12+00:00")
        '2026-03-01 09:30 UTC'
    """
    return datetime.datetime.fromisoformat(time).strftime("%Y-%m-%d %H:%M %Z")


def render(template: str, **values: Any) -> str:
    """The page."""
    import jinja2  # A receipt on the terminal does without it.

    loader = jinja2.PackageLoader(__package__, ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["date"] = date
    return pages.get_template(template).render(**values)
