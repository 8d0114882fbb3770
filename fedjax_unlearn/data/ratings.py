"""Ratings, with one client per user: MovieLens (Harper and Konstan, GroupLens), or any table."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_unlearn.data.dataset import Catalogue, Dataset, Examples, Item, group_rows
from fedjax_unlearn.data.tabular import Columns
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.tables import Table, read_table

log = logging.getLogger(__name__)

_USUAL_NAMES = {
    "client_column": ("user", "userId", "user_id"),
    "item_column": ("item", "itemId", "item_id", "movie", "movieId", "movie_id"),
    "label_column": ("rating",),
}
_NOT_FEATURES = ("time", "timestamp", "date", "zip")
_RATING = ("user", "item", "rating", "time")
_FEATURES = ("gender", "age", "job")
_GENRES_100K = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)


def movielens_layout(path: Path) -> str | None:
    """The name of the ratings file, if this folder or zip is laid out as MovieLens is."""
    if path.is_dir():
        names = {one.name for one in path.iterdir()}
    elif zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                names = {one.rpartition("/")[2] for one in archive.namelist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return None
    else:
        return None
    if "movies.csv" not in names and not path.is_dir():
        names.discard("ratings.csv")  # One zipped table, whose columns flags may name.
    return next((name for name in ("ratings.dat", "u.data", "ratings.csv") if name in names), None)


def read_movielens(path: Path) -> Dataset:
    """Reads MovieLens 1M, 100K or the newer CSV layout, from a folder or a zip."""

    def read(member: str, names: Sequence[str], delimiter: str) -> Table:
        return read_table(path, member=member, names=names, delimiter=delimiter)

    layout = movielens_layout(path)
    if layout == "ratings.dat":
        users = read("users.dat", ("user", *_FEATURES, "zip"), "::")
        items = read("movies.dat", ("item", "title", "genres"), "::")
        ratings = read(layout, _RATING, "::")
        catalogue = Catalogue(_users(users, "user", _FEATURES), _items(items, "item"))
    elif layout == "u.data":
        users = read("u.user", ("user", "age", "gender", "job", "zip"), "|")
        genres = _GENRES_100K.split()
        items = read("u.item", ("item", "title", "release", "video", "url", *genres), "|")
        ratings = read(layout, _RATING, "\t")
        marks = np.stack([items.numbers(genre) == 1 for genre in genres], 1)
        listed = [tuple(np.array(genres)[row].tolist()) for row in marks]
        by_id = dict(zip(items.text("item"), map(Item, items.text("title"), listed), strict=True))
        catalogue = Catalogue(_users(users, "user", _FEATURES), by_id)
    elif layout == "ratings.csv":
        ratings, items = read_table(path, member=layout), read_table(path, member="movies.csv")
        user = find_column(ratings, "client_column")
        by_id = _items(items, find_column(items, "item_column"))
        catalogue = Catalogue(_users(ratings, user, ()), by_id)
    else:
        raise InputError(
            f"{path} has no ratings.dat, u.data or ratings.csv. Point at a folder or zip of "
            "MovieLens, or at one file."
        )
    return _dataset(ratings, catalogue, Columns())


def holds_ratings(table: Table, columns: Columns) -> bool:
    """Whether a table is one of ratings, by `--item_column` or by its columns' usual names."""
    if columns.item_column is not None or columns.label_column is not None:
        return columns.item_column is not None
    return all(any(name in table for name in names) for names in _USUAL_NAMES.values())


def from_table(table: Table, columns: Columns) -> Dataset:
    """Reads user, item and rating, and `title`, `genres` and users' features if they are there.

    Unless `user_columns` names them, the features are the columns with one value for each user.
    """
    names = {flag: find_column(table, flag, getattr(columns, flag)) for flag in _USUAL_NAMES}
    user, item = names["client_column"], names["item_column"]
    ignored = [table.find(name, "ignore_columns") for name in columns.ignore_columns]
    texts = [table.find(name) for name in ("title", "genres") if name in table]
    others = table.names_without(*names.values(), *texts, *ignored)
    features = columns.user_columns
    if features is None:
        owners = table.ids(user)[1]
        candidates = [name for name in others if name.lower() not in _NOT_FEATURES]
        features = tuple(name for name in candidates if _follows(table, name, owners))
        unused = [name for name in others if name not in features]
        log.info(
            f"Users' features: {name_some(features) or 'none'}. Unused columns: "
            f"{name_some(unused) or 'none'}. --user_columns chooses otherwise."
        )
    features = tuple(table.find(name, "user_columns") for name in features)
    catalogue = Catalogue(_users(table, user, features), _items(table, item, ignored))
    return _dataset(table, catalogue, columns, names | {"user_columns": features})


def find_column(table: Table, flag: str, given: str | None = None) -> str:
    """The column of users, items or ratings: the one given, or else the one with a usual name."""
    usual = _USUAL_NAMES[flag]
    return table.find(given or next((name for name in usual if name in table), usual[0]), flag)


def _dataset(
    table: Table, catalogue: Catalogue, columns: Columns, settled: dict[str, object] | None = None
) -> Dataset:
    user, item, rating = (find_column(table, flag, getattr(columns, flag)) for flag in _USUAL_NAMES)
    inputs = {
        "user": _look_up(table, user, list(catalogue.users)),
        "item": _look_up(table, item, list(catalogue.items)),
    }
    table.labels(rating)  # Refuses an empty cell, which `numbers` would take as missing.
    train = Examples(inputs, table.numbers(rating, "Correct it.").astype(np.float32))
    owners = group_rows(inputs["user"], list(catalogue.users))
    return Dataset(train, owners, catalogue=catalogue, settled=settled or {})


def _look_up(table: Table, column: str, known: list[str]) -> np.ndarray:
    """Each rating's position in a side table."""
    ids, codes = table.ids(column)
    position = {name: at for at, name in enumerate(known)}
    positions = np.array([position.get(name, -1) for name in ids], np.int32)[codes]
    if (positions < 0).any():
        row = int(np.argmax(positions < 0))
        raise InputError(
            f"{table.place(row)}: {column} '{ids[codes[row]]}' is not in its own file."
        )
    return positions


def _follows(table: Table, column: str, owners: np.ndarray) -> bool:
    """Whether a column has one value for each owner."""
    codes, one_each = table.categories(column)[1], np.zeros(owners.max() + 1, np.int64)
    one_each[owners] = codes
    return bool((one_each[owners] == codes).all())


def _by_id(table: Table, key: str, columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each id, its values in these columns, which must agree between its rows."""
    ids, owners = table.ids(key)
    first = np.unique(owners, return_index=True)[1]
    found: dict[str, dict[str, str]] = {name: {} for name in ids}
    for column in columns:
        values, codes = table.categories(column)
        if (differs := codes != codes[first][owners]).any():
            row = int(differs.argmax())
            raise InputError(
                f"{table.place(row)}: {key} '{ids[owners[row]]}' has another {column} than on "
                f"line {table.lines[first[owners[row]]]}. Make them agree."
            )
        for name, code in zip(ids, codes[first].tolist(), strict=True):
            if code >= 0:
                found[name][column.lower()] = values[code]
    return found


def _users(table: Table, key: str, features: Sequence[str]) -> dict[str, dict[str, str]]:
    return _by_id(table, key, sorted(features, key=str.lower))


def _items(table: Table, key: str, ignored: Sequence[str] = ()) -> dict[str, Item]:
    columns = [
        one for one in ("title", "genres") if one in table and table.find(one) not in ignored
    ]
    return {
        name: Item(own.get("title", ""), tuple(filter(None, own.get("genres", "").split("|"))))
        for name, own in _by_id(table, key, columns).items()
    }
