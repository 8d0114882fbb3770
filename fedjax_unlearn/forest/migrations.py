"""What lets forests from earlier releases open: the defaults for whatever their files lack.

Pickles also name `fitted.Fitted`, `settings.Settings` and `store.Batch`, so those classes must stay
in their modules. The stored values are never filled in, since they enter a forest's fingerprint.
"""

from collections.abc import Mapping
from typing import Any

from fedjax_unlearn.tables.table import FIRST_READING, SECOND_READING


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Adds the attributes that a pickled estimator may lack.

    Args:
        state: The estimator's attributes, fitted or not.
    """
    return {"_layout": {}, "_unclear_ids": frozenset()} | state if "_fitted" in state else state


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that a saved forest's header may lack.

    Args:
        header: The content of `forest.json`.
    """
    return {"layout": {}} | header


def table_layout(layout: Mapping[str, Any], roles: Mapping[str, str]) -> dict[str, Any]:
    """Returns the `reading` and the `dates` by which tables are read for a forest.

    Args:
        layout: As stored. It is empty for a forest that was not fitted to a table, or that was
            fitted to one before there were several versions of the rules for reading.
        roles: As stored. They are empty unless the forest was fitted to a table.
    """
    return {"reading": FIRST_READING if roles else SECOND_READING, "dates": {}, **layout}
