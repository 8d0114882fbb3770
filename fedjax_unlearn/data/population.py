"""A data set as a federation sees it: each client's rows, their fingerprint, and their uses."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import in_order
from fedjax_unlearn.data import noise, partitions
from fedjax_unlearn.data.dataset import Dataset, Encoding, Examples, Rows
from fedjax_unlearn.data.noise import Backdoor
from fedjax_unlearn.federated import Clients
from fedjax_unlearn.federated.clients import lay_out
from fedjax_unlearn.tables.table import FIRST_READING


class Sample(NamedTuple):
    """Some clients' encoded examples, one client after another.

    Attributes:
        clients: Their ids.
        examples: The examples.
        rows: `[n]`, each one's row in the data set.
        owners: `[n]`, its client's position in `clients`.
        clean: `[n]`, false where noise was planted.
    """

    clients: Sequence[str]
    examples: Examples
    rows: np.ndarray
    owners: np.ndarray
    clean: np.ndarray

    def slices(self) -> dict[str, slice]:
        """Each client's examples."""
        ends = np.searchsorted(self.owners, np.arange(len(self.clients) + 1)).tolist()
        return dict(zip(self.clients, map(slice, ends[:-1], ends[1:]), strict=True))

    def where(self, chosen: np.ndarray) -> "Sample":
        """The examples that a mask chooses."""
        return Sample(self.clients, self.examples.take(chosen), *(x[chosen] for x in self[2:]))  # type: ignore[index]

    def pack(self) -> Clients:
        """The examples for a federation, with their inputs left where they are."""
        return lay_out(
            self.clients, np.bincount(self.owners, minlength=len(self.clients)), *self.examples
        )


class Splits(NamedTuple):
    """What each client's rows are used for, and what is planted in them. These are flags."""

    seed: int
    test_fraction: float
    validation_fraction: float
    backdoor_clients: tuple[str, ...]
    backdoor_label: int
    backdoor_fraction: float
    label_noise: str | None


class Population:
    """A data set, and which of its rows each client owns, less those that requests have erased.

    An erasure has the `classes` that go and, under `rows`, each client's hashes of rows that go.
    `growth` has, for each client that was given more rows, pairs of an intake and how many rows the
    client had before it.
    """

    def __init__(
        self,
        dataset: Dataset,
        owners: Mapping[str, np.ndarray],
        splits: Splits,
        erasures: Sequence[Any] = (),
        growth: Mapping[str, Sequence[Sequence[int]]] | None = None,
    ) -> None:
        self.dataset, self.splits, self._all_rows = dataset, splits, owners
        self.backdoor = Backdoor(splits.backdoor_label, splits.backdoor_fraction)
        self.noise = None if splits.label_noise is None else noise.parse_noise(splits.label_noise)
        self.has_own_ids = owners is dataset.owners
        self._absent: frozenset[str] = frozenset()
        self._erase(erasures)
        self._grow(growth or {})

    def grown(self, growth: Mapping[str, Sequence[Sequence[int]]]) -> "Population":
        """The same data under this `growth`, in place of this one's."""
        other = copy.copy(self)
        other._grow(growth)
        return other

    def after(self, erasures: Sequence[Any]) -> "Population":
        """The same data under these erasures, in place of this one's."""
        other = copy.copy(self)
        other._erase(erasures)
        return other

    def as_of(self, intake: int) -> "Population":
        """The same data without the rows that later intakes added to its clients."""
        other = copy.copy(self)
        other.owners = dict(self.owners) | {
            name: self.owners[name][self._intakes[self.owners[name]] <= intake]
            for name in self._grown & self.owners.keys()
        }
        return other

    def intakes_of(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the intake that added it to its client, or 0 if it came with the client."""
        return self._intakes[rows]

    def growth(self, client: str) -> list[list[int]]:
        """A client's entry in `growth`, under this population's erasures."""
        intakes = self._intakes[self.rows(client, "all")]
        return [[at, int(np.sum(intakes < at))] for at in np.unique(intakes).tolist() if at]

    def fingerprint(self, client: str) -> str | None:
        """A hash of the client's rows in their order, or `None` if the data has none."""
        if client not in self.owners:
            return None
        return hashlib.sha256(self._hashes(client).tobytes()).hexdigest()[:32]

    def fingerprints(self, clients: Iterable[str]) -> dict[str, str]:
        """Gives each client's `fingerprint`, as a run stores them."""
        return {name: str(self.fingerprint(name)) for name in clients}

    def starts_with(self, client: str, fingerprint: str, without: Iterable[Sequence[int]]) -> bool:
        """Whether the client's first rows have this fingerprint, once some have gone in turn."""
        hashes, digest = self._hashes(client), hashlib.sha256()
        for places in without:
            hashes = np.delete(hashes, [place for place in places if place < len(hashes)])
        for word in hashes:
            digest.update(word.tobytes())
            if digest.hexdigest().startswith(fingerprint):
                return True
        return False

    def rows_before_growth(self, client: str, fingerprint: str) -> int | None:
        """If the client has the rows of this fingerprint and then more, how many the first are."""
        digest = hashlib.sha256()
        for count, word in enumerate(self._hashes(client)[:-1], 1):
            digest.update(word.tobytes())
            if digest.hexdigest().startswith(fingerprint):
                return count
        return None

    def altered(self, fingerprints: Mapping[str, str], but: Collection[str] = ()) -> list[str]:
        """The clients whose rows are missing, or no longer have these fingerprints."""
        return in_order(
            c for c, one in fingerprints.items() if c not in but and self.fingerprint(c) != one
        )

    def rows(self, client: str, use: str) -> np.ndarray:
        """A client's `train`, `test` or `validation` rows, or `all` of them."""
        rows = self.owners.get(client, np.empty(0, np.int64))
        fractions = self.splits.test_fraction, self.splits.validation_fraction
        if use == "all" or not any(fractions):
            return rows if use in ("all", "train") else rows[:0]
        # Rows that come later are split among themselves, so that no earlier one changes sides.
        starts = (
            [count for _, count in self.growth(client) if count] if client in self._grown else []
        )
        parts = [self._split(client, own, at > 0) for at, own in enumerate(np.split(rows, starts))]
        return np.concatenate([getattr(part, use) for part in parts])

    def sample(
        self, clients: Iterable[str], use: str, encoder: Encoding, *, as_trained: bool = False
    ) -> Sample:
        """These clients' examples, in text order of their ids. No other client affects them.

        Training examples carry the noise and the backdoor, where those are planted. With
        `as_trained` the others do too, so that an attack cannot tell them apart by that.
        """
        ids = sorted(clients)
        own = [self.rows(client, use) for client in ids]
        rows = np.concatenate([np.empty(0, np.int64), *own])
        inputs, known = self.dataset.train
        plants = (use == "train" or as_trained) and (self.noise or self.splits.backdoor_clients)
        if isinstance(inputs, np.ndarray) and use in ("train", "all") and not plants:
            examples = encoder.encode(Examples(Rows(inputs, rows), known[rows]))
        else:
            examples = encoder.encode(self.dataset.train.take(rows), self.dataset)
        owners = np.repeat(np.arange(len(ids)), [len(one) for one in own])
        sample = Sample(ids, examples, rows, owners, np.ones(len(rows), bool))
        if plants:
            self._plant(sample, encoder)
        return sample

    def without_held_out_of(self, clients: Collection[str]) -> "Population":
        """The same data, less these clients' rows in its own test and validation sets."""
        other = copy.copy(self)
        other._absent = frozenset(clients)
        return other

    def held_out(self, use: str, clients: Iterable[str], encoder: Encoding) -> Examples:
        """The data's own `test` or `validation` set or, without one, these clients' such rows."""
        examples = getattr(self.dataset, use)
        if examples is not None:
            stays, owners = ~self._is_erased(examples), self.dataset.held_out_owners.get(use, {})
            for name in self._absent.intersection(owners):
                stays[owners[name]] = False
            if stays.any():
                return encoder.encode(examples.take(stays), self.dataset)
        return self.sample(clients, use, encoder).examples

    def rows_of(self, clients: Iterable[str], use: str) -> np.ndarray:
        """`rows`, for one client after another in text order."""
        return np.concatenate(
            [np.empty(0, np.int64), *(self.rows(c, use) for c in sorted(clients))]
        )

    def added_by(self, intake: int, members: Mapping[str, int], use: str) -> np.ndarray:
        """The rows that an intake brought: its newcomers', and those added to earlier members."""
        joining = self.rows_of((name for name, at in members.items() if at == intake), use)
        more = self.rows_of(self._grown & members.keys(), use)
        first = joining[self._intakes[joining] == 0]
        return np.concatenate([first, more[self._intakes[more] == intake]]) if intake else first

    def _erase(self, erasures: Sequence[Any]) -> None:
        self._erased_classes = [label for erasure in erasures for label in erasure.classes]
        self.owners = self._without(self._all_rows, erasures) if erasures else self._all_rows

    def _grow(self, growth: Mapping[str, Sequence[Sequence[int]]]) -> None:
        # For each row that came after its client, the intake that brought it; otherwise 0.
        self._intakes, self._grown = np.zeros(len(self.dataset.train.labels), np.int32), set(growth)
        for name in self._grown & self.owners.keys():
            for intake, count in growth[name]:
                own, last = self._all_rows[name], self.owners[name][:count].max(initial=-1)
                self._intakes[own[own > last]] = intake

    def _hashes(self, client: str) -> np.ndarray:
        return self.dataset.row_hashes[self.rows(client, "all")].astype("<u8")

    def _split(self, client: str, rows: np.ndarray, came_later: bool) -> partitions.Split:
        fractions = self.splits.test_fraction, self.splits.validation_fraction
        words, draw = self._words(client, rows, "held out"), None
        if self.dataset.reading > FIRST_READING:
            key = words.min() if came_later else ""
            draw = (hashing.hash_of("rounding", self.splits.seed, client, key) + 0.5) / 2**64
        return partitions.split_rows(rows, words, *fractions, draw)

    def _words(self, client: str, rows: np.ndarray, purpose: str) -> np.ndarray:
        """Random words keyed by what the rows hold, so that erasing one changes no other's.

        Equal rows draw apart, by their client and by which copy each is.
        """
        hashes, key = self.dataset.draw_hashes[rows], (purpose, self.splits.seed)
        if self.dataset.reading == FIRST_READING:
            return hashing.mix(hashes ^ np.uint64(hashing.hash_of(*key)))
        order, copies = np.argsort(hashes, kind="stable"), np.empty(len(rows), np.uint64)
        copies[order] = np.arange(len(rows)) - np.searchsorted(hashes[order], hashes[order])
        return hashing.mix(hashing.mix(hashes ^ np.uint64(hashing.hash_of(*key, client))) + copies)

    def _plant(self, sample: Sample, encoder: Encoding) -> None:
        planters = set(self.splits.backdoor_clients)
        classes = encoder.classes
        for client, own in sample.slices().items():
            if self.noise is None and client not in planters:
                continue
            planted = sample.examples.take(own)
            if self.noise is not None:
                seed = self.splits.seed
                planted, changed = self.noise.plant(planted, seed, client, classes and len(classes))
                sample.clean[own] = ~changed
            if client in planters:
                planted = self.backdoor.plant(
                    planted, self._words(client, sample.rows[own], "backdoor")
                )
            sample.examples.labels[own] = planted.labels
            if isinstance(planted.inputs, np.ndarray):
                sample.examples.inputs[own] = planted.inputs

    def _is_erased(self, examples: Examples) -> np.ndarray:
        if not self._erased_classes:
            return np.zeros(len(examples.labels), bool)
        names, codes = np.unique(self.dataset.class_names(examples), return_inverse=True)
        erased = set(self._erased_classes)
        return np.array([bool({one, hashing.masked(one)} & erased) for one in names.tolist()])[
            codes
        ]

    def _without(
        self, owners: Mapping[str, np.ndarray], erasures: Sequence[Any]
    ) -> dict[str, np.ndarray]:
        stays = ~self._is_erased(self.dataset.train)
        left = {name: rows[stays[rows]] for name, rows in owners.items()}
        for name, hashes in (pair for erasure in erasures for pair in erasure.rows.items()):
            if name in left:
                erased = np.array([int(one, 16) for one in hashes], np.uint64)
                left[name] = left[name][~np.isin(self.dataset.row_hashes[left[name]], erased)]
        return {name: rows for name, rows in left.items() if len(rows)}


class Forgotten(NamedTuple):
    """The examples that requests take away: those of `clients` in `before` and not in `after`.

    Attributes:
        before: The data as it was trained on.
        after: The data under the requests' erasures.
        clients: Those that lose all or some of their examples.
        leavers: Those of them that lose all.
    """

    before: Population
    after: Population
    clients: Sequence[str]
    leavers: Sequence[str]

    def sample(self, use: str, encoder: Encoding) -> Sample:
        """Those that were for `train` or `test`."""
        sample = self.before.sample(self.clients, use, encoder, as_trained=True)
        staying = set(self.clients) - set(self.leavers)
        stays = [self.after.rows(client, "all") for client in staying]
        return (
            sample.where(~np.isin(sample.rows, np.concatenate([[], *stays]))) if stays else sample
        )
