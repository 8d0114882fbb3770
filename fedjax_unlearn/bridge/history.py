"""A recorder's `History`. Under FedAvg it keeps only some rounds, and interpolates the others.

A removal follows the distance between two runs, and under FedAvg that distance moves by the shares
and the curvature alone. So it needs the stored model only where clients train again: at the marks,
and in the last rounds. Any other server optimizer must see every aggregate again.
"""

import bisect
import dataclasses
import functools
import weakref
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn.bridge.folder import File, Folder, Manifest, files_in
from fedjax_unlearn.bridge.layout import Layout
from fedjax_unlearn.federated import History, shares
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.history import Draft, PastRequest
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.shares import Deferred, Share, Shares, Span

_MOST_SEGMENTS = 24
# The models of so many last rounds are kept, within so many numbers.
_LAST_ROUNDS, _FEWEST_LAST_ROUNDS, _LAST_NUMBERS = 12, 4, 2**26
_ENTRY = np.dtype([("round", "<i4"), ("client", "<u8"), ("weight", "<f8")])


class Cohorts:
    """Who trained in each round, and with what weight. A cohort that repeats is stored once.

    Args:
        entries: The first `round` of each stretch of rounds, with each `client` and its `weight`.
    """

    def __init__(self, entries: np.ndarray | None = None) -> None:
        self.entries = np.zeros(0, _ENTRY) if entries is None else entries

    def of(self, round: int) -> dict[int, float]:
        """The weights of a round's clients, by the hashes of their ids.

        Args:
            round: The round's number.
        """
        rounds = self.entries["round"]
        stop = np.searchsorted(rounds, round, "right")
        own = self.entries[np.searchsorted(rounds, rounds[stop - 1]) if stop else 0 : stop]
        return {int(client): float(weight) for _, client, weight in own if weight}

    def extended(self, round: int, weights: Mapping[int, float]) -> "Cohorts":
        """Adds the round after the last.

        Args:
            round: The round's number.
            weights: Its clients' weights.
        """
        if round and weights == self.of(round - 1):
            return self
        rows = [(round, client, weight) for client, weight in weights.items()] or [(round, 0, 0)]
        return Cohorts(np.concatenate([self.entries, np.array(rows, _ENTRY)]))

    def without(self, leavers: Collection[int]) -> "Cohorts":
        """The same rounds without some clients.

        Args:
            leavers: The hashes of their ids.
        """
        entries = self.entries.copy()
        is_gone = np.isin(entries["client"], np.array(list(leavers), np.uint64))
        entries["client"][is_gone] = entries["weight"][is_gone] = 0
        # One blank entry marks a stretch that nobody is left in.
        is_blank = entries["weight"] == 0
        is_empty = ~np.isin(entries["round"], entries["round"][~is_blank])
        is_first = np.diff(entries["round"], prepend=-1) > 0
        return Cohorts(entries[~is_blank | (is_empty & is_first)])

    def first(self) -> dict[int, tuple[int, float]]:
        """Each client's first round, and its weight then."""
        return {int(c): (int(round), float(w)) for round, c, w in self.entries[::-1] if w}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RecordedHistory(History):
    """The history in a recorder's folder.

    Attributes:
        folder: The folder.
        layout: The model's layout.
        cohorts: Who trained in each round, from round 0.
        models: By round, the files of the models that the rounds started from.
        means: By round, the files of the aggregates.
        is_fed_avg: Whether the server adds the aggregate to the model.
        span_files: The entries of the spans of shares that are on disk.
    """

    folder: Folder
    layout: Layout
    cohorts: Cohorts
    models: Mapping[int, File]
    means: Mapping[int, File]
    is_fed_avg: bool
    span_files: weakref.WeakKeyDictionary[Span, File]

    @classmethod
    def of(cls, folder: Folder, manifest: Manifest, layout: Layout) -> "RecordedHistory":
        """Opens the history that a manifest names.

        Args:
            folder: The recorder's folder.
            manifest: The recording as it is stored.
            layout: The model's layout.
        """
        spans = {_span(folder, entry): entry for entry in manifest["shares"]}
        models, means = (
            {int(round): file for round, file in manifest["history"][key].items()}
            for key in ("models", "means")
        )
        cohorts = manifest["cohorts"] and folder.read(manifest["cohorts"], _ENTRY)
        return cls(
            "replay",
            manifest["start"],
            manifest["round"],
            tuple(PastRequest(*map(one.get, PastRequest._fields)) for one in manifest["ledger"]),
            is_foreign=True,
            shares=Shares(tuple(spans)),
            folder=folder,
            layout=layout,
            cohorts=Cohorts(cohorts),
            models=models | ({manifest["round"]: manifest["model"]} if manifest["model"] else {}),
            means=means,
            is_fed_avg=manifest["server"] is None,
            span_files=weakref.WeakKeyDictionary(spans),
        )

    def saved(self, model: File) -> Manifest:
        """Writes any new shares, and gives the manifest's keys that describe this history.

        Args:
            model: The file of the model after the last round.
        """
        kept_models, kept_means = self.kept(self.stop)
        spans = self.shares.spans if self.shares else ()
        return {
            "round": self.stop,
            "start": self.start,
            "model": model,
            "history": {
                "models": {str(at): one for at, one in self.models.items() if at in kept_models},
                "means": {str(at): one for at, one in self.means.items() if at in kept_means},
            },
            "shares": [self.span_files.get(span) or _write(self.folder, span) for span in spans],
        }

    @property
    def num_segments(self) -> int:
        """The most segments of shares."""
        count = len(self.cohorts.first()) or 1
        return min(_MOST_SEGMENTS, shares.num_segments(count, self.layout.size, is_demanded=True))

    def kept(self, stop: int) -> tuple[Collection[int], Collection[int]]:
        """The rounds whose models, and those whose aggregates, a history of this length keeps.

        Args:
            stop: The number of rounds done.
        """
        everything = range(self.start, stop)
        if not self.is_fed_avg or not everything:
            return everything, everything
        marks = set(shares.marks_of(self.start, stop, self.num_segments))
        last = np.clip(_LAST_NUMBERS // self.layout.size, _FEWEST_LAST_ROUNDS, _LAST_ROUNDS)
        return {self.start, *marks, *everything[-last:]}, marks

    @property
    def exact_starts(self) -> Sequence[int]:
        """The rounds, up to and with `stop`, whose starting model is stored or follows a mark."""
        return sorted({*self.models, *(round + 1 for round in self.means)})

    @property
    def nbytes(self) -> int:
        """The size of the rounds' files."""
        return sum(
            file["bytes"] for file in files_in([*self.models.values(), *self.means.values()])
        )

    @property
    def shares_nbytes(self) -> int:
        """The size of the shares' files."""
        return sum(file["bytes"] for file in self.span_files.values())

    def read(self, rounds: Container[int]) -> Iterator[RoundRecord]:
        """Yields stored rounds, oldest first.

        Args:
            rounds: The numbers of the rounds to read.
        """
        exact, model_fn = self.exact_starts, functools.lru_cache(maxsize=2)(self.model_at)
        for round in filter(rounds.__contains__, range(self.start, self.stop)):
            at = bisect.bisect_right(exact, round)
            low, high = exact[at - 1], exact[at]
            if round in self.means:
                model, mean = model_fn(round), self.folder.read(self.means[round], np.float32)
            else:
                mean = (model_fn(high) - model_fn(low)) / np.float32(high - low)
                model = model_fn(low) + np.float32(round - low) * mean
            cohort = self.cohorts.of(round)
            weights = np.array(list(cohort.values()), np.float32)
            yield RoundRecord(
                round,
                self.layout.tree(model),
                None,
                Totals(self.layout.tree(weights.sum() * mean), weights.sum(), {}),
                np.array(list(cohort), np.uint64),
                np.ceil(weights).astype(np.int64),
                weights,
                np.zeros_like(weights),
                interpolated=round not in self.means,
            )

    def model_at(self, round: int) -> np.ndarray:
        """`[parameters]`, the model that a round started from.

        Args:
            round: One of `exact_starts`.
        """
        if round in self.models:
            return self.folder.read(self.models[round], np.float32)
        return self.model_at(round - 1) + self.folder.read(self.means[round - 1], np.float32)

    def draft(self) -> "Draft[RecordedHistory]":
        """Starts the next history. Its files count only once a committed manifest names them."""
        return _RecordedDraft(self)


class _RecordedDraft(Draft[RecordedHistory]):
    """Writes what the history keeps of each round that a removal logs."""

    def __init__(self, base: RecordedHistory) -> None:
        super().__init__(base)
        # A history that is rebuilt has no shares to begin with, and keeps the rounds that it likes.
        is_rebuilt = base.shares is None
        self._wanted = base.kept(base.stop) if is_rebuilt else ({*base.models}, {*base.means})
        self._models: dict[int, File] = {} if is_rebuilt else dict(base.models)
        self._means: dict[int, File] = {} if is_rebuilt else dict(base.means)

    def num_segments(self, num_clients: int, size: int, obstacle: str | None) -> int:
        self.shares = self.shares or Shares()
        return self._base.num_segments

    def put(self, record: RoundRecord) -> None:
        folder, totals = self._base.folder, record.totals
        if record.round in self._wanted[0]:
            self._models[record.round] = write_vector(folder, "model", trees.ravel(record.params))
        if record.round in self._wanted[1]:
            mean = trees.ravel(totals.updates) / (totals.weight or np.float32(1))
            self._means[record.round] = write_vector(folder, "mean", mean)

    def done(self, stop: int, *requests: PastRequest) -> RecordedHistory:
        base = self._base
        return dataclasses.replace(
            base,
            requests=(*base.requests, *requests),
            shares=self.shares,
            models=self._models,
            means=self._means,
        )


def write_vector(folder: Folder, kind: str, vector: np.ndarray) -> File:
    """Writes one vector in float32.

    Args:
        folder: The recorder's folder.
        kind: The start of the file's name.
        vector: `[parameters]`.
    """
    return folder.write(kind, 1, lambda _: np.asarray(vector, np.float32))


def _span(folder: Folder, entry: File) -> Span:
    rows = {int(client): row for row, client in enumerate(entry["clients"])}

    def share_of(client: int) -> Share:
        row = rows[client]
        return Share(entry["weights"][row], folder.read(entry, jnp.bfloat16, row))

    return Span(entry["start"], entry["stop"], Deferred(rows, share_of))


def _write(folder: Folder, span: Span) -> File:
    own = span.shares
    clients = list(own)
    weights: list[Any] = [None] * len(clients)

    def row(index: int) -> np.ndarray:
        weights[index], mean = own[clients[index]]
        return mean.astype(jnp.bfloat16, copy=False)

    file = folder.write("shares", len(clients), row)
    facts = {"clients": list(map(str, clients)), "weights": list(map(float, weights))}
    return file | facts | {"start": span.start, "stop": span.stop}
