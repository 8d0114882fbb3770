"""Reads ratings, from MovieLens (Harper and Konstan) or any table. Each user is a client."""

import dataclasses
import functools
import logging
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples, group_rows, hash_values
from fedjax_unlearn.tables import TextTable, files, people, read_table
from fedjax_unlearn.tables.table import READING

log = logging.getLogger(__name__)

# They are compared without letter case, spaces and punctuation, in this order.
_USUAL_NAMES = {
    "client_column": ("user", "userid", "customerid", "reviewerid"),
    "item_column": (
        *("item", "itemid", "movie", "movieid"),
        *(
            noun + end
            for noun in ("book", "product", "artist", "song", "track")
            for end in ("", "id")
        ),
        *("isbn", "asin", "animeid"),
    ),
    "label_column": ("rating", "bookrating", "stars", "overall"),
}
_NOT_FEATURES = ("time", "timestamp", "date", "zip")
_ITEM_COLUMNS = ("title", "genres")
# RecBole writes each column's type after its name.
_TYPE = re.compile(r":(token|float)(_seq)?$")
# Among this many users or more, a column that differs for nearly all of them identifies them.
_ENOUGH_USERS = 10
_ITEM_FILES = ("movies.csv", "items.csv", "books.csv", "products.csv")
_RATING = ("user", "item", "rating", "time")
_FEATURES = ("gender", "age", "job")
_GENRES_100K = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)


class Item(NamedTuple):
    """What is known of an item apart from its ratings."""

    title: str = ""
    genres: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """The side tables of a ratings data set, whose inputs are positions in `users` and `items`.

    Attributes:
        users: For each user's id, its categorical features by name.
        items: For each item's id, its title and genres.
    """

    users: Mapping[str, Mapping[str, str]]
    items: Mapping[str, Item]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ratings(Dataset):
    """A data set whose inputs are a `user` and an `item`, as positions in its `catalogue`."""

    kind = "ratings"
    catalogue: Catalogue

    @functools.cached_property
    def row_hashes(self) -> np.ndarray:
        hashes = hash_values(self.train.labels)
        for field, table in ("user", self.catalogue.users), ("item", self.catalogue.items):
            entries = np.array([hashing.hash_of(*entry) for entry in table.items()], np.uint64)
            hashes = hashing.mix(hashes + entries[self.train.inputs[field]])
        return hashes

    def with_held_out(self, use: str, other: Dataset) -> Dataset:
        assert isinstance(other, Ratings)
        inputs = {}
        for side in ("user", "item"):
            ours, theirs = (getattr(one.catalogue, f"{side}s") for one in (self, other))
            index = {name: at for at, name in enumerate(ours)}
            moved = np.array([index.get(name, -1) for name in theirs], np.int32)
            inputs[side] = moved[other.train.inputs[side]]
        is_known = (inputs["user"] >= 0) & (inputs["item"] >= 0)
        if not is_known.all():
            log.info(
                f"{np.sum(~is_known):,} ratings of the {use} set are not scored: their user or "
                "item is not in the training data."
            )
        examples = Examples(inputs, other.train.labels).take(is_known)
        owners = group_rows(examples.inputs["user"], list(self.catalogue.users))
        return super().with_held_out(use, Dataset(examples, owners))


def ratings_file(path: Path) -> str | None:
    """Names the file of ratings, or gives `None` if there is none.

    Args:
        path: Any path. Only a folder or a zip can hold such a file.
    """
    names = _names_in(path)
    if not path.is_dir() and len([one for one in names if _is_table(one)]) < 2:
        names -= {"ratings.csv"}  # One zipped table, whose columns flags may name.
        return next((name for name in ("ratings.dat", "u.data") if name in names), None)
    usual = [name for name in ("ratings.dat", "u.data", "ratings.csv") if name in names]
    others = [name for name in names if _is_table(name) and "rating" in name.lower()]
    return usual[0] if usual else others[0] if len(others) == 1 else None


def read_movielens(path: Path, columns: Columns | None = None, reading: int = READING) -> Dataset:
    """Reads ratings with their side tables: MovieLens in any of its layouts, or data like it.

    Args:
        path: A folder or a zip.
        columns: What the table's columns mean.
        reading: The number of the rules to read by. A run keeps the rules that it started with.
    """
    main = ratings_file(path)
    present = _names_in(path)
    used = set()

    def read(
        member: str, names: Sequence[str] | None = None, delimiter: str | None = None
    ) -> TextTable:
        used.add(member)
        return read_table(path, member=member, names=names, delimiter=delimiter, reading=reading)

    def read_dat(member: str, *layouts: Sequence[str]) -> TextTable | None:
        """A file without a header, if it is there and its rows have one of these lengths."""
        line = (
            files.read_bytes(path, member)[1].lstrip().partition(b"\n")[0]
            if member in present
            else b""
        )
        names = next((one for one in layouts if len(one) == line.count(b"::") + 1), None)
        return read(member, names, "::") if names else None

    columns = columns or Columns()
    users = None
    items = None
    if main is None:
        raise InputError(
            f"{path} has no ratings.dat, u.data or ratings.csv. Point at a folder or zip of "
            "MovieLens, or at one file."
        )
    if main == "u.data":
        ratings = read(main, _RATING, "\t")
        genres = _GENRES_100K.split()
        users = _users(
            read("u.user", ("user", "age", "gender", "job", "zip"), "|"), "user", _FEATURES
        )
        films = read("u.item", ("item", "title", "release", "video", "url", *genres), "|")
        marks = np.stack([films.numbers(genre) == 1 for genre in genres], 1)
        listed = [tuple(np.array(genres)[row].tolist()) for row in marks]
        items = dict(zip(films.text("item"), map(Item, films.text("title"), listed), strict=True))
    else:
        ratings = read_dat(main, _RATING, _RATING[:3]) or read(main)
        listed_users = read_dat("users.dat", ("user", *_FEATURES, "zip"))
        if listed_users:
            users = _users(listed_users, "user", _FEATURES)
        name = next((one for one in _ITEM_FILES if one in present), None)
        movies = read_dat("movies.dat", ("item", "title", "genres"), ("item", "title"))
        if movies:
            items = _items(movies, "item")
        elif name:
            items = _listed_items(read(name), ratings, columns)
    user, item = (
        find_column(ratings, flag, getattr(columns, flag)) for flag in [*_USUAL_NAMES][:2]
    )
    unused = sorted(filter(_is_table, present - used))
    if main != "u.data" and unused:
        log.info(f"{path}: {name_some(unused)} is not used.")
    if not items:
        texts = [one for one in _ITEM_COLUMNS if one in ratings]
        items = _items(ratings, item, [one for one in texts if _is_about(ratings, one, item)])
    catalogue = Catalogue(users or _users(ratings, user, ()), items)
    return _dataset(ratings, catalogue, columns)


def holds_ratings(table: TextTable, columns: Columns) -> bool:
    """Whether a table holds ratings, by `--item_column` or by its columns' usual names.

    Args:
        table: The table as it was read.
        columns: What the table's columns mean.
    """
    if columns.item_column is not None or columns.label_column is not None:
        return columns.item_column is not None
    found = [getattr(columns, flag) or _usual_column(table, flag) for flag in _USUAL_NAMES]
    # With more columns and no rating, it is more likely a table whose --label_column is missing.
    return all(found[:2]) and bool(found[2] or len(table.names) <= 4)


def from_table(table: TextTable, columns: Columns) -> Dataset:
    """Reads user, item and rating, and `title`, `genres` and users' features if they are there.

    Unless `user_columns` names them, the features are the columns with one value for each user,
    apart from those that identify the user.

    Args:
        table: The table as it was read.
        columns: What the table's columns mean.
    """
    names = {flag: find_column(table, flag, getattr(columns, flag)) for flag in _USUAL_NAMES}
    user = names["client_column"]
    item = names["item_column"]
    ignored = [table.find(name, "ignore_columns") for name in columns.ignore_columns]
    texts = [table.find(name) for name in _ITEM_COLUMNS if name in table]
    described = columns.item_columns
    if described is None:
        described = tuple(
            one for one in texts if one not in ignored and _is_about(table, one, item)
        )
    described = tuple(table.find(name, "item_columns") for name in described)
    if not set(described) <= set(texts):
        raise InputError("--item_columns takes only the columns title and genres.")
    others = table.names_without(*names.values(), *texts, *ignored)
    features = columns.user_columns
    if features is None:
        owners = table.ids(user)[1]
        candidates = [name for name in others if _plain(name) not in _NOT_FEATURES]
        features = tuple(name for name in candidates if _is_a_feature(table, name, owners))
        unused = [name for name in (*others, *texts) if name not in (*features, *described)]
        log.info(
            f"Users' features: {name_some(features) or 'none'}. Unused columns: "
            f"{name_some(unused) or 'none'}. --user_columns chooses otherwise."
        )
    features = tuple(table.find(name, "user_columns") for name in features)
    catalogue = Catalogue(_users(table, user, features), _items(table, item, described))
    return _dataset(
        table, catalogue, columns, names | {"user_columns": features, "item_columns": described}
    )


def find_column(table: TextTable, flag: str, given: str | None = None) -> str:
    """Finds the column of users, items or ratings.

    Args:
        table: The table as it was read.
        flag: `client_column`, `item_column` or `label_column`.
        given: The flag's value. Without it, the column must have a usual name.
    """
    name = given or _usual_column(table, flag)
    if name is None and flag == "label_column":
        raise InputError(
            f"{table.source} has users and items, and no rating: its columns are "
            f"{name_some(table.names, 30)}. The recommender predicts a number for each pair, and "
            "cannot learn from plays or clicks alone. If a column holds a rating or a count, name "
            "it in --label_column, and the items' in --item_column. Otherwise add a column "
            "'rating', with 1 in these rows and 0 in rows of items that a user passed over."
        )
    return table.find(name or _USUAL_NAMES[flag][0], flag)


def _usual_column(table: TextTable, flag: str) -> str | None:
    plain = {_plain(name): name for name in reversed(table.names)}
    return next((plain[name] for name in _USUAL_NAMES[flag] if name in plain), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", _TYPE.sub("", name.lower()))


def _names_in(path: Path) -> set[str]:
    """The files of a folder, or of a zip at any depth."""
    if path.is_dir():
        return {one.name for one in path.iterdir()}
    try:
        with zipfile.ZipFile(path) as archive:
            return {one.rpartition("/")[2] for one in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return set()


def _is_table(name: str) -> bool:
    return not name.startswith((".", "~$")) and Path(name).suffix.lower() in files.TABLE_ENDINGS


def _listed_items(table: TextTable, ratings: TextTable, columns: Columns) -> dict[str, Item]:
    """A table of items, which may call their ids what the ratings do, or just `id`."""
    theirs = find_column(ratings, "item_column", columns.item_column)
    key = theirs if theirs in table else _usual_column(table, "item_column") or "id"
    return _items(table, table.find(key))


def _dataset(
    table: TextTable,
    catalogue: Catalogue,
    columns: Columns,
    settled: dict[str, object] | None = None,
) -> Dataset:
    user, item, rating = (find_column(table, flag, getattr(columns, flag)) for flag in _USUAL_NAMES)
    inputs = {
        "user": _look_up(table, user, list(catalogue.users)),
        "item": _look_up(table, item, list(catalogue.items)),
    }
    table.labels(rating)  # Refuses an empty cell, which `numbers` would take as missing.
    train = Examples(inputs, table.numbers(rating, "Correct it.").astype(np.float32))
    owners = group_rows(inputs["user"], list(catalogue.users))
    return Ratings(train, owners, catalogue=catalogue, settled=settled or {})


def _look_up(table: TextTable, column: str, known: list[str]) -> np.ndarray:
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


def _agrees(table: TextTable, column: str, owners: np.ndarray) -> np.ndarray:
    """For each owner, whether all its rows have one value in a column."""
    codes = table.categories(column)[1]
    one_each = np.zeros(owners.max() + 1, np.int64)
    one_each[owners] = codes
    return np.bincount(owners, one_each[owners] != codes) == 0


def _is_a_feature(table: TextTable, column: str, users: np.ndarray) -> bool:
    """Whether a column has one value for each user, and is not the user's name or number."""
    num_users = users.max() + 1
    if not _agrees(table, column, users).all() or people.identifies(table, column):
        return False
    is_age = people.words_of(column) == "age"
    return is_age or num_users < _ENOUGH_USERS or len(table.categories(column)[0]) < 0.9 * num_users


def _is_about(table: TextTable, column: str, item: str) -> bool:
    """Whether a column describes the items. A review's own title differs from row to row."""
    items = table.ids(item)[1]
    agrees = _agrees(table, column, items)[np.bincount(items) > 1]
    return 2 * agrees.sum() >= len(agrees) and (len(agrees) > 0 or "text" not in table)


def _by_id(table: TextTable, key: str, columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each id, its values in these columns, which must agree between its rows."""
    ids, owners = table.ids(key)
    first = np.unique(owners, return_index=True)[1]
    found: dict[str, dict[str, str]] = {name: {} for name in ids}
    for column in columns:
        values, codes = table.categories(column)
        differs = codes != codes[first][owners]
        if differs.any():
            row = int(differs.argmax())
            raise InputError(
                f"{table.place(row)}: {key} '{ids[owners[row]]}' has another {column} than on "
                f"line {table.lines[first[owners[row]]]}. Make them agree."
            )
        written = table.text(column)[first]
        for name, code, cell in zip(ids, codes[first].tolist(), written, strict=True):
            if code >= 0:
                is_title = column.lower() == "title"  # A film may be called `2.0`.
                found[name][column.lower()] = cell if is_title else values[code]
    return found


def _users(table: TextTable, key: str, features: Sequence[str]) -> dict[str, dict[str, str]]:
    return _by_id(table, key, sorted(features, key=str.lower))


def _items(table: TextTable, key: str, described: Sequence[str] = _ITEM_COLUMNS) -> dict[str, Item]:
    columns = [one.lower() for one in described if one in table]
    return {
        name: Item(own.get("title", ""), tuple(filter(None, own.get("genres", "").split("|"))))
        for name, own in _by_id(table, key, columns).items()
    }
