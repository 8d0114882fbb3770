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
        """Gives the slice of each client's examples."""
        ends = np.searchsorted(self.owners, np.arange(len(self.clients) + 1)).tolist()
        return dict(zip(self.clients, map(slice, ends[:-1], ends[1:]), strict=True))

    def where(self, chosen: np.ndarray) -> "Sample":
        """Picks some examples.

        Args:
            chosen: An `[n]` mask.
        """
        return Sample(self.clients, self.examples.take(chosen), *(x[chosen] for x in self[2:]))  # type: ignore[index]

    def pack(self) -> Clients:
        """The examples for a federation, with their inputs left where they are."""
        return lay_out(
            self.clients, np.bincount(self.owners, minlength=len(self.clients)), *self.examples
        )


class Splits(NamedTuple):
    """What each client's rows are used for, and what is planted in them. Each field is a flag."""

    seed: int
    test_fraction: float
    validation_fraction: float
    backdoor_clients: tuple[str, ...]
    backdoor_label: int
    backdoor_fraction: float
    label_noise: str | None


class Population:
    """A data set, and the rows that each client owns, less the rows that requests have erased.

    Args:
        dataset: The data.
        owners: Each client's rows of the data.
        splits: What the rows are used for.
        erasures: Each has the `classes` that go and, under `rows`, each client's hashes of rows
            that go.
        growth: For each client that gained rows, pairs of an enrolment's index and of how many rows
            the client had before that enrolment.
    """

    def __init__(
        self,
        dataset: Dataset,
        owners: Mapping[str, np.ndarray],
        splits: Splits,
        erasures: Sequence[Any] = (),
        growth: Mapping[str, Sequence[Sequence[int]]] | None = None,
    ) -> None:
        self.dataset = dataset
        self.splits = splits
        self._all_rows = owners
        self.backdoor = Backdoor(splits.backdoor_label, splits.backdoor_fraction)
        self.noise = None if splits.label_noise is None else noise.parse_noise(splits.label_noise)
        self.has_own_ids = owners is dataset.owners
        self._absent: frozenset[str] = frozenset()
        self._erase(erasures)
        self._grow(growth or {})

    def grown(self, growth: Mapping[str, Sequence[Sequence[int]]]) -> "Population":
        """Gives the same data with another record of the clients' growth.

        Args:
            growth: Replaces this population's `growth`.
        """
        other = copy.copy(self)
        other._grow(growth)
        return other

    def after(self, erasures: Sequence[Any]) -> "Population":
        """Gives the same data with other rows erased.

        Args:
            erasures: Replace this population's erasures.
        """
        other = copy.copy(self)
        other._erase(erasures)
        return other

    def as_of(self, enrolment: int) -> "Population":
        """Gives the same data without the rows that clients gained after an enrolment.

        Args:
            enrolment: The index of the last enrolment that counts.
        """
        other = copy.copy(self)
        other.owners = dict(self.owners) | {
            name: self.owners[name][self._enrolments[self.owners[name]] <= enrolment]
            for name in self._grown & self.owners.keys()
        }
        return other

    def enrolments_of(self, rows: np.ndarray) -> np.ndarray:
        """Gives the enrolment that added each row to its client, or 0 if the client came with it.

        Args:
            rows: `[n]` positions among the data's training examples.
        """
        return self._enrolments[rows]

    def growth(self, client: str) -> list[list[int]]:
        """Gives a client's entry in `growth`, counted under this population's erasures.

        Args:
            client: A client's id.
        """
        enrolments = self._enrolments[self.rows(client, "all")]
        return [[at, int(np.sum(enrolments < at))] for at in np.unique(enrolments).tolist() if at]

    def fingerprint(self, client: str) -> str | None:
        """Hashes a client's rows in their order, or gives `None` if the data has none.

        Args:
            client: A client's id.
        """
        if client not in self.owners:
            return None
        return hashlib.sha256(self._hashes(client).tobytes()).hexdigest()[:32]

    def fingerprints(self, clients: Iterable[str]) -> dict[str, str]:
        """Gives each client's `fingerprint`, as a run stores them.

        Args:
            clients: The clients' ids.
        """
        return {name: str(self.fingerprint(name)) for name in clients}

    def starts_with(self, client: str, fingerprint: str, without: Iterable[Sequence[int]]) -> bool:
        """Whether a client's first rows have a fingerprint, once some rows are taken out.

        Args:
            client: A client's id.
            fingerprint: The hash to look for.
            without: For each of some requests in turn, the positions of the rows to take out.
        """
        hashes = self._hashes(client)
        digest = hashlib.sha256()
        for places in without:
            hashes = np.delete(hashes, [place for place in places if place < len(hashes)])
        for word in hashes:
            digest.update(word.tobytes())
            if digest.hexdigest().startswith(fingerprint):
                return True
        return False

    def rows_before_growth(self, client: str, fingerprint: str) -> int | None:
        """Counts a client's earlier rows, or gives `None` unless it has those and then more.

        Args:
            client: A client's id.
            fingerprint: The hash of the earlier rows.
        """
        digest = hashlib.sha256()
        for count, word in enumerate(self._hashes(client)[:-1], 1):
            digest.update(word.tobytes())
            if digest.hexdigest().startswith(fingerprint):
                return count
        return None

    def altered(self, fingerprints: Mapping[str, str], but: Collection[str] = ()) -> list[str]:
        """Lists the clients whose rows are missing or have changed.

        Args:
            fingerprints: Each client's stored fingerprint.
            but: Clients that are not checked.
        """
        return in_order(
            c for c, one in fingerprints.items() if c not in but and self.fingerprint(c) != one
        )

    def rows(self, client: str, use: str) -> np.ndarray:
        """Gives the positions of a client's rows in the data.

        Args:
            client: A client's id.
            use: `train`, `test` or `validation`, or `all` for the three together.
        """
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
        """Encodes some clients' examples, in text order of their ids. No other client affects them.

        Args:
            clients: The clients' ids.
            use: `train`, `test` or `validation`, or `all` for the three together.
            encoder: What was fitted to the data.
            as_trained: Whether held-out examples get any planted noise and backdoor too, as
                training examples do, so that an attack cannot tell the two apart by that.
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
        """Gives the same data, less some clients' rows in its own test and validation sets.

        Args:
            clients: The clients' ids.
        """
        other = copy.copy(self)
        other._absent = frozenset(clients)
        return other

    def held_out(self, use: str, clients: Iterable[str], encoder: Encoding) -> Examples:
        """Encodes the data's own held-out set or, without one, some clients' held-out rows.

        Args:
            use: `test` or `validation`.
            clients: The clients' ids.
            encoder: What was fitted to the data.
        """
        examples = getattr(self.dataset, use)
        if examples is not None:
            stays = ~self._is_erased(examples)
            owners = self.dataset.held_out_owners.get(use, {})
            for name in self._absent.intersection(owners):
                stays[owners[name]] = False
            if stays.any():
                return encoder.encode(examples.take(stays), self.dataset)
        return self.sample(clients, use, encoder).examples

    def rows_of(self, clients: Iterable[str], use: str) -> np.ndarray:
        """Gives the `rows` of one client after another, in text order of their ids.

        Args:
            clients: The clients' ids.
            use: `train`, `test` or `validation`, or `all` for the three together.
        """
        return np.concatenate(
            [np.empty(0, np.int64), *(self.rows(c, use) for c in sorted(clients))]
        )

    def added_by(self, enrolment: int, members: Mapping[str, int], use: str) -> np.ndarray:
        """Gives the rows that an enrolment brought: new clients' rows, and rows that others gained.

        Args:
            enrolment: Its index.
            members: For each client in training, the index of its enrolment.
            use: `train`, `test` or `validation`, or `all` for the three together.
        """
        joining = self.rows_of((name for name, at in members.items() if at == enrolment), use)
        more = self.rows_of(self._grown & members.keys(), use)
        first = joining[self._enrolments[joining] == 0]
        return (
            np.concatenate([first, more[self._enrolments[more] == enrolment]])
            if enrolment
            else first
        )

    def _erase(self, erasures: Sequence[Any]) -> None:
        self._erased_classes = [label for erasure in erasures for label in erasure.classes]
        self.owners = self._without(self._all_rows, erasures) if erasures else self._all_rows

    def _grow(self, growth: Mapping[str, Sequence[Sequence[int]]]) -> None:
        # For each row that came after its client, the enrolment that brought it; otherwise 0.
        self._enrolments = np.zeros(len(self.dataset.train.labels), np.int32)
        self._grown = set(growth)
        for name in self._grown & self.owners.keys():
            for enrolment, count in growth[name]:
                own = self._all_rows[name]
                last = self.owners[name][:count].max(initial=-1)
                self._enrolments[own[own > last]] = enrolment

    def _hashes(self, client: str) -> np.ndarray:
        return self.dataset.row_hashes[self.rows(client, "all")].astype("<u8")

    def _split(self, client: str, rows: np.ndarray, came_later: bool) -> partitions.Split:
        fractions = self.splits.test_fraction, self.splits.validation_fraction
        words = self._words(client, rows, "held out")
        draw = None
        if self.dataset.reading > FIRST_READING:
            key = words.min() if came_later else ""
            draw = (hashing.hash_of("rounding", self.splits.seed, client, key) + 0.5) / 2**64
        return partitions.split_rows(rows, words, *fractions, draw)

    def _words(self, client: str, rows: np.ndarray, purpose: str) -> np.ndarray:
        """Random words keyed by what the rows hold, so erasing a row changes no other row's word.

        Equal rows draw apart, by their client and by which copy each is.
        """
        hashes = self.dataset.draw_hashes[rows]
        key = (purpose, self.splits.seed)
        if self.dataset.reading == FIRST_READING:
            return hashing.mix(hashes ^ np.uint64(hashing.hash_of(*key)))
        order = np.argsort(hashes, kind="stable")
        copies = np.empty(len(rows), np.uint64)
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
    """The examples that requests take away: the rows in `before` that are not in `after`.

    Attributes:
        before: The data as it was trained on.
        after: The data under the requests' erasures.
        clients: The clients that lose all or some of their examples.
        leavers: The clients that lose all their examples.
    """

    before: Population
    after: Population
    clients: Sequence[str]
    leavers: Sequence[str]

    def sample(self, use: str, encoder: Encoding) -> Sample:
        """Encodes the forgotten examples.

        Args:
            use: `train` or `test`.
            encoder: What was fitted to the data.
        """
        sample = self.before.sample(self.clients, use, encoder, as_trained=True)
        staying = set(self.clients) - set(self.leavers)
        stays = [self.after.rows(client, "all") for client in staying]
        return (
            sample.where(~np.isin(sample.rows, np.concatenate([[], *stays]))) if stays else sample
        )
