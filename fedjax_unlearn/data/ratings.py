"""Ratings, with one client per user: MovieLens 1M as a folder or as its zip."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from fedjax_unlearn.data.dataset import Catalogue, Dataset, Examples, Item, group_rows
from fedjax_unlearn.errors import InputError


def read_movielens_1m(path: Path) -> Dataset:
    """Reads `ratings.dat`, `users.dat` and `movies.dat` (Harper and Konstan, GroupLens)."""
    users = _read_fields(path, "users.dat", ["user", "gender", "age", "job", "zip"], ["user"])
    movies = _read_fields(path, "movies.dat", ["item", "title", "genres"], ["item"])
    ratings = _read_fields(
        path, "ratings.dat", ["user", "item", "rating", "time"], ["user", "item", "rating"]
    )
    catalogue = Catalogue(
        users={
            user: {"gender": gender, "age": age, "job": job}
            for user, gender, age, job, _ in users.itertuples(index=False)
        },
        items={
            item: Item(title, tuple(genres.split("|")))
            for item, title, genres in movies.itertuples(index=False)
        },
    )
    inputs = {
        "user": _look_up(ratings["user"], list(catalogue.users), path, "users.dat"),
        "item": _look_up(ratings["item"], list(catalogue.items), path, "movies.dat"),
    }
    train = Examples(inputs, ratings["rating"].astype(np.float32).to_numpy())
    return Dataset(train, group_rows(inputs["user"], list(catalogue.users)), catalogue=catalogue)


def _look_up(column: pd.Series, ids: list[str], path: Path, table: str) -> np.ndarray:
    """Each rating's position in a side table."""
    positions = pd.Index(ids).get_indexer(column.cat.categories)[column.cat.codes]
    if (positions < 0).any():
        line = column.index[np.argmax(positions < 0)]
        raise InputError(
            f"{path / 'ratings.dat'}, line {line}: {column.name} '{column[line]}' "
            f"is not in {table}."
        )
    return positions.astype(np.int32)


def _read_fields(path: Path, name: str, columns: list[str], numbers: list[str]) -> pd.DataFrame:
    """Reads a file of `::`-separated fields as text, indexed by line number."""
    where, expected = path / name, "::".join(columns)
    # The fast parser takes a separator of one character only.
    content = _read_member(path, name).replace(b"::", b"\x1f")
    try:
        table = pd.read_csv(
            io.BytesIO(content),
            sep="\x1f",
            header=None,
            dtype=str,
            encoding="latin-1",
            quoting=3,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(f"{where} should have lines of {expected}: {error}".strip()) from error
    if table.shape[1] != len(columns):
        raise InputError(f"{where}, line 1: expected {expected}.")
    table = (
        table.set_axis(columns, axis=1)
        .set_axis(table.index + 1)
        .dropna(how="all")
        .astype("category")
    )
    if (short := table.isna().any(axis=1)).any():
        raise InputError(f"{where}, line {short.idxmax()}: a field is missing from {expected}.")
    for column in numbers:
        values = table[column].cat.categories
        if len(wrong := values[~values.str.fullmatch(r"\d+(\.\d+)?")]):
            line = table[column].isin(wrong).idxmax()
            raise InputError(
                f"{where}, line {line}: {column} {table[column][line]!r} is not a number."
            )
    return table


def _read_member(path: Path, name: str) -> bytes:
    """The bytes of a file in a folder or, at any depth, in a zip. Nothing is unpacked to disk."""
    try:
        if path.is_dir():
            return (path / name).read_bytes()
        with zipfile.ZipFile(path) as archive:
            found = [one for one in archive.namelist() if one.rpartition("/")[2] == name]
            return archive.read(found[0] if found else name)
    except (FileNotFoundError, KeyError) as error:
        raise InputError(f"{path} has no {name}. Point --data_dir at one that does.") from error
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is neither a folder nor a sound zip file: {error}.") from error
