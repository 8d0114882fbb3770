"""The fields of users and items as ids into vocabularies.

The fields are `user`, `item`, `genres`, `title`, and `user_NAME` for each feature of a user. Id 0
is "NA": padding, or a value that training never saw. Genres and title words are padded lists.
"""

import re
from collections.abc import Sequence

import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Catalogue, Item

TITLE_LENGTH = 15


def title_words(item: Item) -> list[str]:
    """The words of a title, without its year.

    Examples:
        >>> title_words(Item("Toy Story (1995)"))
        ['Toy', 'Story']
    """
    return re.sub(r"\(\d{4}\)\s*$", "", item.title).split()[:TITLE_LENGTH]


def fields_of(catalogue: Catalogue | None) -> dict[str, dict[str, list[Sequence[str]]]]:
    """For users and for items, each field's values by position in the catalogue."""
    if catalogue is None:
        raise InputError("This run was trained on ratings, and the data holds none.")
    users, items = catalogue.users, catalogue.items
    user_fields: dict[str, list[Sequence[str]]] = {"user": [[user] for user in users]}
    for name in sorted({name for features in users.values() for name in features}):
        user_fields[f"user_{name}"] = [[one[name]] if name in one else [] for one in users.values()]
    item_fields: dict[str, list[Sequence[str]]] = {
        "item": [[item] for item in items],
        "genres": [item.genres for item in items.values()],
        "title": [title_words(item) for item in items.values()],
    }
    return {"user": user_fields, "item": item_fields}


def ids(
    entries: Sequence[Sequence[str]], vocabulary: Sequence[str], width: int | None
) -> np.ndarray:
    """`[entries, width]` ids, or `[entries]` without a width. The vocabulary starts at 1."""
    index = {value: at + 1 for at, value in enumerate(vocabulary)}
    table = np.zeros((len(entries), width or 1), np.int32)
    for row, values in zip(table, entries, strict=True):
        row[: len(values)] = [index.get(value, 0) for value in values[: len(row)]]
    return table if width else table[:, 0]
