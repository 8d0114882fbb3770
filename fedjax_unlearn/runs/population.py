"""The data as a run sees it: each client's rows, their fingerprint, and what they are used for."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.data import encoders, noise, partitions
from fedjax_unlearn.data.backdoor import Backdoor
from fedjax_unlearn.data.dataset import Dataset, Examples, Rows
from fedjax_unlearn.data.encoders import Encoder
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import Clients
from fedjax_unlearn.federated.clients import lay_out
from fedjax_unlearn.runs.config import Config
from fedjax_unlearn.runs.manifest import Roster, Strike, in_order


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
        """The examples for the engine, with their inputs left where they are."""
        return lay_out(
            self.clients, np.bincount(self.owners, minlength=len(self.clients)), *self.examples
        )


class Population:
    """A data set, and which of its rows each client owns, less those that requests have struck."""

    def __init__(
        self,
        dataset: Dataset,
        owners: Mapping[str, np.ndarray],
        config: Config,
        strikes: Sequence[Strike] = (),
    ) -> None:
        self.dataset, self.config, self._all_rows = dataset, config, owners
        self._struck_classes = [label for strike in strikes for label in strike.classes]
        self.owners = self._without(owners, strikes) if strikes else owners
        self.backdoor = Backdoor(config.data.backdoor_label, config.data.backdoor_fraction)
        text = config.data.label_noise
        self.noise = None if text is None else noise.parse_noise(text)

    def after(self, strikes: Sequence[Strike]) -> "Population":
        """The same data under these strikes, in place of this one's."""
        return Population(self.dataset, self._all_rows, self.config, strikes)

    def fingerprint(self, client: str) -> str | None:
        """A hash of the client's rows in their order, or `None` if the data has none."""
        if client not in self.owners:
            return None
        words = self.dataset.row_hashes[self.owners[client]].astype("<u8")
        return hashlib.sha256(words.tobytes()).hexdigest()[:32]

    def altered(self, roster: Roster, clients: Iterable[str]) -> list[str]:
        """Those of these members whose rows are missing, or not as they were in training."""
        return in_order(c for c in clients if self.fingerprint(c) != roster.fingerprints[c])

    def require_unaltered(self, roster: Roster, clients: Iterable[str] | None = None) -> None:
        """Refuses data in which a member's rows differ from those that it trained on."""
        if altered := self.altered(roster, roster.members if clients is None else clients):
            missing = [name for name in altered if name not in self.owners]
            raise InputError(
                f"The data of client {name_some(missing or altered)} "
                f"{'is missing from' if missing else 'has changed in'} {self.config.data.dataset} "
                f"since training{'' if missing else ', in its values or in the order of its rows'}"
                ". Point --dataset or --data_dir at an unchanged copy, or remove the client with "
                '"forget --method=retrain", which does without its rows.'
            )

    def rows(self, client: str, use: str) -> np.ndarray:
        """A client's `train`, `test` or `validation` rows, or `all` of them."""
        rows = self.owners.get(client, np.empty(0, np.int64))
        fractions = self.config.data.test_fraction, self.config.data.validation_fraction
        if use == "all" or not any(fractions):
            return rows if use in ("all", "train") else rows[:0]
        return getattr(partitions.split_rows(rows, self._words(rows, "held out"), *fractions), use)

    def sample(
        self, clients: Iterable[str], use: str, encoder: Encoder, *, as_trained: bool = False
    ) -> Sample:
        """These clients' examples, in text order of their ids. No other client affects them.

        Training examples carry the noise and the backdoor, where those are planted. With
        `as_trained` the others do too, so that an attack cannot tell them apart by that.
        """
        ids = sorted(clients)
        own = [self.rows(client, use) for client in ids]
        rows = np.concatenate([np.empty(0, np.int64), *own])
        inputs, labels = self.dataset.train
        plants = (use == "train" or as_trained) and (
            self.noise or self.config.data.backdoor_clients
        )
        if isinstance(inputs, np.ndarray) and use in ("train", "all") and not plants:
            examples = encoder.encode(Examples(Rows(inputs, rows), labels[rows]))
        else:
            examples = encoder.encode(self.dataset.train.take(rows), self.dataset.catalogue)
        owners = np.repeat(np.arange(len(ids)), [len(one) for one in own])
        sample = Sample(ids, examples, rows, owners, np.ones(len(rows), bool))
        if plants:
            self._plant(sample, encoder)
        return sample

    def held_out(self, use: str, clients: Iterable[str], encoder: Encoder) -> Examples:
        """The data's own `test` or `validation` set or, without one, these clients' such rows."""
        if (examples := getattr(self.dataset, use)) is None:
            return self.sample(clients, use, encoder).examples
        return encoder.encode(examples.take(~self._is_struck(examples.labels)))

    def fit_encoder(self, founders: Iterable[str], members: Iterable[str]) -> Encoder:
        """Fits an encoder to the first clients to train, with outputs for all members' classes."""
        labels = self.dataset.train.labels[self._training_rows(members)]
        return encoders.fit_encoder(self.dataset, self._training_rows(founders), labels)

    def extend_encoder(self, encoder: Encoder, newcomers: Iterable[str]) -> Encoder:
        """The encoder after these clients have joined."""
        return encoder.extended(self.dataset, self._training_rows(newcomers))

    def _training_rows(self, clients: Iterable[str]) -> np.ndarray:
        return np.concatenate(list(map(functools.partial(self.rows, use="train"), clients)))

    def _words(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """Random words keyed by what the rows hold, so that striking one changes no other's."""
        key = np.uint64(hashing.hash_of(purpose, self.config.job.seed))
        return hashing.mix(self.dataset.row_hashes[rows] ^ key)

    def _plant(self, sample: Sample, encoder: Encoder) -> None:
        planters, classes = (
            set(self.config.data.backdoor_clients),
            getattr(encoder, "classes", None),
        )
        for client, own in sample.slices().items():
            if self.noise is None and client not in planters:
                continue
            planted = sample.examples.take(own)
            if self.noise is not None:
                seed = self.config.job.seed
                planted, changed = self.noise.plant(planted, seed, client, classes and len(classes))
                sample.clean[own] = ~changed
            if client in planters:
                planted = self.backdoor.plant(planted, self._words(sample.rows[own], "backdoor"))
            sample.examples.labels[own] = planted.labels
            if isinstance(planted.inputs, np.ndarray):
                sample.examples.inputs[own] = planted.inputs

    def _is_struck(self, labels: np.ndarray) -> np.ndarray:
        if not self._struck_classes:
            return np.zeros(len(labels), bool)
        return np.isin(labels.astype(str), self._struck_classes)

    def _without(
        self, owners: Mapping[str, np.ndarray], strikes: Sequence[Strike]
    ) -> dict[str, np.ndarray]:
        stays = ~self._is_struck(self.dataset.train.labels)
        left = {name: rows[stays[rows]] for name, rows in owners.items()}
        for name, hashes in (pair for strike in strikes for pair in strike.rows.items()):
            if name in left:
                struck = np.array([int(one, 16) for one in hashes], np.uint64)
                left[name] = left[name][~np.isin(self.dataset.row_hashes[left[name]], struck)]
        return {name: rows for name, rows in left.items() if len(rows)}


class Gone(NamedTuple):
    """The examples that requests take away: those of `clients` in `before` and not in `after`.

    Attributes:
        before: The data as it was trained on.
        after: The data under the requests' strikes.
        clients: Those that lose all or some of their examples.
        leavers: Those of them that lose all.
    """

    before: Population
    after: Population
    clients: Sequence[str]
    leavers: Sequence[str]

    def sample(self, use: str, encoder: Encoder) -> Sample:
        """Those that were for `train` or `test`."""
        sample = self.before.sample(self.clients, use, encoder, as_trained=True)
        staying = set(self.clients) - set(self.leavers)
        stays = [self.after.rows(client, "all") for client in staying]
        return (
            sample.where(~np.isin(sample.rows, np.concatenate([[], *stays]))) if stays else sample
        )
