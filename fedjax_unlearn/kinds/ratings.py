"""Ratings: each user is a client, and a two-tower recommender predicts a user's rating of an item.

Every field becomes ids into a vocabulary, as in He's study. The fields are `user`, `item`,
`genres`, `title`, and `user_NAME` for each feature of a user. Id 0 stands for padding, and for a
value that training never saw. Genres and title words are padded lists.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.data import ratings, sources
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.data.ratings import Catalogue, Item, Ratings
from fedjax_unlearn.federated import Model
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.kinds import exporting
from fedjax_unlearn.kinds.arrays import moments
from fedjax_unlearn.kinds.encoder import Encoder, Fitting, ModelOptions, Served
from fedjax_unlearn.models import recommender
from fedjax_unlearn.models.refitting import Picks, Shapes, positions
from fedjax_unlearn.tables import TextTable, labels, spelling
from fedjax_unlearn.tables.table import SECOND_READING

log = logging.getLogger(__name__)

_TITLE_LENGTH = 15


@dataclasses.dataclass(frozen=True)
class RatingsEncoder(Encoder):
    """Numbers the users, the items and their features.

    Attributes:
        vocabularies: Pairs of a field and its values. `None` holds a row that a request emptied.
        num_genres: The length of an item's padded list of genres.
        mean: The mean rating, from which the model starts.
        scale: The power of two nearest to the ratings' spread; 1 for five stars.
        limits: The lowest and the highest rating, which predictions stay within, or else empty.
    """

    kind: ClassVar[str] = "ratings"
    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "recommender",
        "batch_size": 32,
        "client_lr": 0.03,
        "table_lr": 0.15,
        "weighting": "uniform",
    }
    own_options: ClassVar[tuple[str, ...]] = ("user_columns", "item_columns")
    has_rate_loss: ClassVar[bool] = True
    refits_exactly: ClassVar[bool] = True
    vocabularies: tuple[tuple[str, tuple[Any, ...]], ...]
    num_genres: int
    mean: float
    scale: float
    limits: tuple[float, ...] = ()

    @classmethod
    def read(cls, source: sources.Source) -> Dataset | None:
        columns = source.columns
        is_asked_for = source.model == "recommender"
        # A label without an item is for a plain table, whatever its file is called.
        may_be_meant = is_asked_for or columns.item_column or not columns.label_column
        if source.path and may_be_meant and ratings.ratings_file(source.path):
            return ratings.read_movielens(source.path, columns, source.reading)
        table = source.content
        if not isinstance(table, TextTable) or columns.text_column or columns.prompt_column:
            return None
        if is_asked_for or ratings.holds_ratings(table, columns):
            return ratings.from_table(table, columns)
        return None

    @classmethod
    def require_options(cls, options: Mapping[str, Any]) -> None:
        super().require_options(options)
        if options["partition"] not in (None, "natural"):
            raise InputError("Ratings have one client per user. Use --partition=natural.")
        if options["public_dataset"] is not None:
            raise InputError("--public_dataset is not for ratings, whose users are the clients.")

    @classmethod
    def fit(cls, dataset: Dataset, rows: np.ndarray, fitting: Fitting) -> "RatingsEncoder":
        if fitting.is_strict and dataset.reading > SECOND_READING:
            remedy = "If it is a rating, add the same number to every rating."
            labels.require_values(dataset.train.labels[rows], "The column of ratings", remedy)
        mean, spread = moments(dataset.train.labels[rows])
        return cls((), 1, mean, 2.0 ** round(math.log2(spread))).extended(dataset, rows)

    @classmethod
    def fit_public(
        cls, dataset_fn: Callable[[], Dataset], fitting: Fitting, columns: Columns
    ) -> None:
        return None  # Private training goes on to refuse the embedding tables.

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "RatingsEncoder":
        # New values are appended in text order, so earlier ids stay.
        known = dict(self.vocabularies)
        num_genres = self.num_genres
        for side, fields in _fields(_catalogue(dataset)).items():
            used = np.unique(dataset.train.inputs[side][rows])
            for field, entries in fields.items():
                old = known.get(field, ())
                new = {value for at in used for value in entries[at]} - set(old)
                # The network has a part for each feature of the first users, and cannot grow.
                has_part = field in known or not field.startswith("user_")
                if has_part or (new and not self.vocabularies):
                    known[field] = (*old, *sorted(new))
                if field == "genres":
                    num_genres = max([num_genres, *(len(entries[at]) for at in used)])
        limits = self.limits
        if dataset.reading > SECOND_READING:
            seen = np.concatenate([limits, dataset.train.labels[rows]])
            limits = (float(seen.min()), float(seen.max())) if len(seen) else ()
        vocabularies = tuple(sorted(known.items()))
        return RatingsEncoder(vocabularies, num_genres, self.mean, self.scale, limits)

    def encode(self, examples: Examples, dataset: Any = None) -> Examples:
        return Examples(self._joined(examples.inputs, _catalogue(dataset)), examples.labels)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"vocabularies": dict(self.vocabularies)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        pairs = sorted((field, tuple(values)) for field, values in stored["vocabularies"].items())
        return super().from_json({**stored, "vocabularies": pairs})

    def network(self, options: ModelOptions) -> Model:
        if options.model != "recommender":
            raise InputError("That --model does not take ratings. Use --model=recommender.")
        return recommender.recommender(dict(self.vocabularies))

    def transferable(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # Another run's embedding rows stand for other ids.
        return {path: one for path, one in arrays.items() if not path.startswith("embeddings/")}

    def describe(self, population: Population, clients: Sequence[str]) -> list[str]:
        num_ratings = len(population.dataset.train.labels)
        log.info(f"Read {num_ratings:,} ratings of {len(population.owners):,} users.")
        return []

    def padded_like(self, before: Self) -> Self:
        sizes = {field: len(values) for field, values in before.vocabularies}
        padded = tuple(
            (field, values + (None,) * (sizes.get(field, 0) - len(values)))
            for field, values in self.vocabularies
        )
        return dataclasses.replace(self, vocabularies=padded)

    def kept_entries(self, before: Self, old: Shapes, new: Shapes) -> Picks:
        known = dict(before.vocabularies)
        picks = {}
        for field, values in self.vocabularies:
            found = positions(known[field], values)
            is_kept = (found >= 0) & np.array([value is not None for value in values], bool)
            # Row 0 stands for every value that is not in the vocabulary.
            picks[f"embeddings/{field}"] = (0, np.append(0, np.where(is_kept, found + 1, -1)))
        return picks

    @property
    def items(self) -> list[str]:
        """The items that the model has a row for."""
        return [item for item in dict(self.vocabularies)["item"] if item is not None]

    def predict(self, served: Served, inputs: Any) -> np.ndarray:
        inputs = sources.read_inputs(inputs, served.reading)
        pairs = _pairs(inputs, _column_names(served.columns), served.reading)
        return _within(self._ratings(served, *pairs), self.limits)

    def recommend(self, served: Served, user: str, count: int) -> list[dict[str, Any]]:
        population = served.population_fn()
        catalogue = _catalogue(population.dataset)
        if user not in catalogue.users and user not in served.forgotten:
            raise InputError(
                f"User '{user}' is not in the data (ids: {name_some(catalogue.users, 3)})."
            )
        own = population.dataset.train.inputs["item"][population.rows(user, "all")]
        rated = set(np.array(list(catalogue.items))[own].tolist())
        unrated = [item for item in self.items if item not in rated]
        titles = {item: catalogue.items.get(item, Item()).title for item in unrated}
        return _best(user, titles, count, self.limits, lambda *ids: self._ratings(served, *ids))

    def export(self, served: Served, folder: Path) -> None:
        # The export takes no user or item that is in the data only for someone who does not train.
        population = served.population_fn()
        known = _catalogue(population.dataset)
        rated = population.dataset.train.inputs["item"]
        by_others = np.setdiff1d(rated, rated[population.rows_of(served.clients, "all")])
        trained = self.items
        foreign = set(np.array(list(known.items))[by_others].tolist()).difference(trained)
        users = {user: known.users.get(user, {}) for user in served.clients}
        items = dict.fromkeys(trained, Item())
        items |= {item: one for item, one in known.items.items() if item not in foreign}

        # The program takes positions among those. The last, -1, is a stranger; no id is empty.
        padded = Catalogue(users | {"": {}}, items | {"": Item()})
        everyone = {"user": np.arange(len(padded.users)), "item": np.arange(len(padded.items))}
        fields = self._joined(everyone, padded)

        def joined(pair: Mapping[str, jax.Array]) -> PyTree:
            return {field: jnp.asarray(ids)[pair[_side(field)]] for field, ids in fields.items()}

        about = {
            "columns": _column_names(served.columns),
            "classes": None,
            "limits": self.limits,
            "users": list(users),
            "items": list(items),
            "titles": [items[name].title for name in trained],
        }
        example = dict.fromkeys(everyone, jax.ShapeDtypeStruct((), jnp.int32))
        exporting.write(folder, served, joined, example, about)

    @classmethod
    def predict_exported(
        cls, about: Mapping[str, Any], call_fn: Callable[[Any], np.ndarray], inputs: Any
    ) -> np.ndarray:
        inputs = sources.read_inputs(inputs, about["reading"])
        pairs = _pairs(inputs, about["columns"], about["reading"])
        return _within(call_fn(_exported_positions(about, *pairs)), about.get("limits", ()))

    @classmethod
    def recommend_exported(
        cls,
        about: Mapping[str, Any],
        call_fn: Callable[[Any], np.ndarray],
        user: str,
        count: int,
        seen: Collection[str],
    ) -> list[dict[str, Any]]:
        # Only the items that the model has trained on have a title, and those come first.
        pairs = zip(about["items"], about["titles"], strict=False)
        titles = {item: title for item, title in pairs if item not in seen}
        limits = about.get("limits", ())
        return _best(
            user, titles, count, limits, lambda *ids: call_fn(_exported_positions(about, *ids))
        )

    def _joined(self, pairs: Mapping[str, np.ndarray], catalogue: Catalogue) -> PyTree:
        """Every field's ids, for `[n]` positions of users and of items in a catalogue."""
        fields = _fields(catalogue)
        widths = {"genres": self.num_genres, "title": _TITLE_LENGTH}
        inputs = {}
        for field, values in self.vocabularies:
            side = _side(field)
            entries = fields[side].get(field, [()] * len(fields[side][side]))
            inputs[field] = _ids(entries, values, widths.get(field))[pairs[side]]
        return inputs

    def _ratings(self, served: Served, users: Sequence[str], items: Sequence[str]) -> np.ndarray:
        """Predicts ratings. An id that the model has not trained on is known by its features."""
        known = _catalogue(served.population_fn().dataset)
        catalogue = Catalogue(
            {user: {} for user in users} | dict(known.users),
            dict.fromkeys(items, Item()) | dict(known.items),
        )
        pairs = {}
        for side, ids, table in ("user", users, catalogue.users), ("item", items, catalogue.items):
            strangers = sorted(set(ids) - set(dict(self.vocabularies)[side]))
            if strangers:
                log.warning(
                    f"The model has no row for {side} {name_some(strangers)}; it goes by features."
                )
            pairs[side] = positions(list(table), ids)
        examples = self._joined(pairs, catalogue), np.zeros(len(users), np.float32)
        return evaluate(served.model, served.state.params, served.state.stats, *examples)[0]


def _catalogue(dataset: Dataset) -> Catalogue:
    if not isinstance(dataset, Ratings):
        raise InputError("This run was trained on ratings, and the data holds none.")
    return dataset.catalogue


def _side(field: str) -> str:
    return "user" if field.startswith("user") else "item"


def _column_names(columns: Columns) -> dict[str, str | None]:
    return {"user": columns.client_column, "item": columns.item_column}


def _within(predicted: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    return np.clip(predicted, limits[0], limits[1]) if limits else predicted


def _best(
    user: str,
    titles: Mapping[str, str],
    count: int,
    limits: Sequence[float],
    ratings_fn: Callable[..., np.ndarray],
) -> list[dict[str, Any]]:
    """The `count` items among the keys of `titles` that have the highest predicted ratings."""
    if count < 1:
        raise InputError(f"--top is {count}; it must be 1 or more.")
    items = list(titles)
    predicted = ratings_fn([user] * len(items), items) if items else np.empty(0)
    shown = _within(predicted, limits)  # Items beyond a limit keep their order.
    return [
        {"item": items[at], "title": titles[items[at]], "rating": float(shown[at])}
        for at in np.argsort(-predicted, kind="stable")[:count]
    ]


def _exported_positions(
    about: Mapping[str, Any], users: Sequence[str], items: Sequence[str]
) -> dict[str, np.ndarray]:
    """The inputs of an exported program, for pairs of ids."""
    found = {}
    for side, ids in ("user", users), ("item", items):
        found[side] = positions(about[f"{side}s"], ids).astype(np.int32)
        strangers = sorted(set(ids).difference(about[f"{side}s"]))
        if strangers:
            log.warning(f"The model knows nothing of {side} {name_some(strangers)}.")
    return found


def _pairs(inputs: Any, columns: Mapping[str, Any], reading: int) -> tuple[list[str], list[str]]:
    """The users and items to predict for. A table may use the run's own column names."""
    if isinstance(inputs, TextTable):
        table = inputs
        inputs = {}
        for side, flag in (("user", "client_column"), ("item", "item_column")):
            name = columns[side] if columns[side] and columns[side] in table else None
            ids, codes = table.ids(ratings.find_column(table, flag, name))
            inputs[side] = np.array(ids)[codes]
    if isinstance(inputs, np.ndarray) or not {"user", "item"} <= set(inputs):
        raise InputError("A recommender predicts for a table with the columns user and item.")
    spell_fn = spelling.plain_id if reading > SECOND_READING else str
    users, items = ([spell_fn(str(one)) for one in inputs[side]] for side in ("user", "item"))
    if not users or len(users) != len(items):
        raise InputError(
            f"There are {len(users)} users and {len(items)} items; give pairs of them."
        )
    return users, items


def _title_words(item: Item) -> list[str]:
    """The words of a title, without its year."""
    return re.sub(r"\(\d{4}\)\s*$", "", item.title).split()[:_TITLE_LENGTH]


def _fields(catalogue: Catalogue) -> dict[str, dict[str, list[Sequence[str]]]]:
    """For users and for items, each field's values by position in the catalogue."""
    users, items = catalogue.users, catalogue.items
    user_fields: dict[str, list[Sequence[str]]] = {"user": [[user] for user in users]}
    for name in sorted({name for features in users.values() for name in features}):
        user_fields[f"user_{name}"] = [[one[name]] if name in one else [] for one in users.values()]
    item_fields: dict[str, list[Sequence[str]]] = {
        "item": [[item] for item in items],
        "genres": [item.genres for item in items.values()],
        "title": [_title_words(item) for item in items.values()],
    }
    return {"user": user_fields, "item": item_fields}


def _ids(
    entries: Sequence[Sequence[str]], vocabulary: Sequence[str], width: int | None
) -> np.ndarray:
    """`[entries, width]` ids, or `[entries]` without a width. The vocabulary starts at 1."""
    index = {value: at + 1 for at, value in enumerate(vocabulary)}
    table = np.zeros((len(entries), width or 1), np.int32)
    for row, values in zip(table, entries, strict=True):
        row[: len(values)] = [index.get(value, 0) for value in values[: len(row)]]
    return table if width else table[:, 0]
