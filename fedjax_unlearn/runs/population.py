"""The data as a run sees it: each client's rows, their fingerprint, and what they are used for."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedjax_unlearn.data import encoders, partitions
from fedjax_unlearn.data.backdoor import Backdoor
from fedjax_unlearn.data.dataset import Dataset, Examples
from fedjax_unlearn.data.encoders import Encoder
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import Clients, pack_clients
from fedjax_unlearn.runs.config import Config
from fedjax_unlearn.runs.manifest import Roster, in_order


class Population:
    """A data set, and which of its rows each client owns."""

    def __init__(self, dataset: Dataset, owners: Mapping[str, np.ndarray], config: Config) -> None:
        self.dataset, self.owners, self.config = dataset, owners, config
        self.backdoor = Backdoor(config.data.backdoor_label, config.data.backdoor_fraction)

    def fingerprint(self, client: str) -> str | None:
        """A hash of the client's rows in their order, or `None` if the data has none."""
        if client not in self.owners:
            return None
        words = self.dataset.row_hashes[self.owners[client]].astype("<u8")
        return hashlib.sha256(words.tobytes()).hexdigest()[:32]

    def altered(self, roster: Roster, clients: Iterable[str]) -> list[str]:
        """Those of these members whose rows are missing, or not as they were in training."""
        return in_order(c for c in clients if self.fingerprint(c) != roster.fingerprints[c])

    def require_unaltered(self, roster: Roster) -> None:
        """Refuses data in which any member's rows differ from those that it trained on."""
        if altered := self.altered(roster, roster.members):
            missing = [name for name in altered if name not in self.owners]
            raise InputError(
                f"The data of client {name_some(missing or altered)} "
                f"{'is missing from' if missing else 'has changed in'} {self.config.data.dataset} "
                "since training. Point --dataset or --data_dir at an unchanged copy, or remove "
                'the client with "forget --method=retrain", which does without its rows.'
            )

    def rows(self, client: str, use: str) -> np.ndarray:
        """A client's `train`, `test` or `validation` rows, or `all` of them."""
        if use == "all":
            return self.owners[client]
        fractions = self.config.data.test_fraction, self.config.data.validation_fraction
        split = partitions.split_rows(self.owners[client], *fractions, self.config.job.seed, client)
        return getattr(split, use)

    def examples(self, clients: Sequence[str], use: str) -> tuple[Examples, np.ndarray]:
        """These clients' examples, one client after another, and how many each has.

        Training examples carry the backdoor, where one is planted.
        """
        rows = [self.rows(client, use) for client in clients]
        sizes = np.array([len(one) for one in rows], np.int64)
        examples = self.dataset.train.take(np.concatenate([np.empty(0, np.int64), *rows]))
        planting = set(self.config.data.backdoor_clients) if use == "train" else set()
        for client, own in zip(clients, _slices(sizes), strict=True):
            if client in planting:
                planted = self.backdoor.plant(examples.take(own), self.config.job.seed, client)
                examples.inputs[own], examples.labels[own] = planted
        return examples, sizes

    def encode(self, examples: Examples, encoder: Encoder) -> Examples:
        """The examples as the model takes them."""
        return encoder.encode(examples, self.dataset.catalogue)

    def pack(self, clients: Iterable[str], encoder: Encoder) -> Clients:
        """These clients' training examples, for the engine. No other client affects the result."""
        ids = sorted(clients)
        examples, sizes = self.examples(ids, "train")
        encoded = self.encode(examples, encoder)
        return pack_clients(dict(zip(ids, map(encoded.take, _slices(sizes)), strict=True)))

    def fit_encoder(self, founders: Iterable[str], members: Iterable[str]) -> Encoder:
        """Fits an encoder to the first clients to train, with outputs for all members' classes."""
        members = list(members)
        labels = self.dataset.train.labels[self._training_rows(members)]
        if set(members) & set(self.config.data.backdoor_clients):
            labels = np.append(labels, self.backdoor.label)
        return encoders.fit_encoder(self.dataset, self._training_rows(founders), labels)

    def extend_encoder(self, encoder: Encoder, newcomers: Iterable[str]) -> Encoder:
        """The encoder after these clients have joined."""
        return encoder.extended(self.dataset, self._training_rows(newcomers))

    def _training_rows(self, clients: Iterable[str]) -> np.ndarray:
        return np.concatenate(list(map(functools.partial(self.rows, use="train"), clients)))


def _slices(sizes: np.ndarray) -> list[slice]:
    ends = np.cumsum(sizes).tolist()
    return list(map(slice, [0, *ends[:-1]], ends))[: len(sizes)]
