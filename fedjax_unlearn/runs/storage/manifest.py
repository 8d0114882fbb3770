"""`run.json`: the one file that says what a run is, and which other files belong to it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from fedjax_unlearn.runs.config import Config

FORMAT = 3
NAME = "run.json"


class File(NamedTuple):
    """A file or folder of the run, by its relative path, with the SHA-256 of its content."""

    path: str
    sha256: str


class Chunk(NamedTuple):
    """A file of history or of shares, which holds rounds `start` up to but not including `stop`."""

    file: File
    start: int
    stop: int


class Erasure(NamedTuple):
    """The classes that a request took away, and for each client the hashes of rows that it took."""

    request: int
    classes: list[str]
    rows: dict[str, list[str]]


@dataclasses.dataclass(frozen=True)
class Membership:
    """Who is in the run: the stored form of its `Timeline`, with what identifies their rows.

    Attributes:
        enrolments: The round from which each group of clients trains: 0, and one for each update.
        members: For each client in training now, the index of its enrolment.
        fingerprints: For each client in training, a hash of its rows.
        unknown: Clients that never train, as a control.
        passed_over: Clients in the data that were not sampled, or were excluded.
        erasures: Rows and classes that no longer count, whether or not the data still has them.
        growth: For each client that was given more rows, pairs of an enrolment and of how many rows
            the client had before it.
        left: Clients that have been forgotten. The ledger stores them.
    """

    enrolments: list[int]
    members: dict[str, int]
    fingerprints: dict[str, str]
    unknown: list[str]
    passed_over: list[str]
    erasures: list[Erasure] = dataclasses.field(default_factory=list)
    growth: dict[str, list[list[int]]] = dataclasses.field(default_factory=dict)
    left: frozenset[str] = frozenset()

    @property
    def joined(self) -> dict[str, int]:
        """`Timeline.joined`: each member's first round, in the text order of the ids."""
        return {name: self.enrolments[self.members[name]] for name in sorted(self.members)}

    @property
    def known(self) -> set[str]:
        """Every client that the run has met, whether or not it trains."""
        return {*self.members, *self.unknown, *self.passed_over, *self.left}

    def admitting(self, fingerprints: dict[str, str], round: int) -> "Membership":
        """Adds an enrolment.

        Args:
            fingerprints: For each client that joins, the hash of its rows.
            round: The first round in which those clients may train.
        """
        return dataclasses.replace(
            self,
            enrolments=[*self.enrolments, round],
            members=self.members | dict.fromkeys(fingerprints, len(self.enrolments)),
            fingerprints=self.fingerprints | fingerprints,
        )

    def to_json(self) -> dict[str, Any]:
        """The membership under its stored keys."""
        stored = {
            "intakes": self.enrolments,
            "members": self.members,
            "fingerprints": self.fingerprints,
            "unknown": self.unknown,
            "passed_over": self.passed_over,
            "strikes": self.erasures,
        }
        return stored | ({"growth": self.growth} if self.growth else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any], left: frozenset[str]) -> "Membership":
        """Undoes `to_json`.

        Args:
            stored: The manifest's `roster`.
            left: The clients that the ledger has forgotten.
        """
        keys = ("intakes", "members", "fingerprints", "unknown", "passed_over")
        fields: list[Any] = [stored[key] for key in keys]
        fields += [[Erasure(*one) for one in stored["strikes"]], stored.get("growth", {}), left]
        return cls(*fields)

    def without(self, leavers: list[str]) -> "Membership":
        """Gives the membership after some clients have left.

        Args:
            leavers: Their ids.
        """
        gone = set(leavers)
        return dataclasses.replace(
            self,
            members={name: at for name, at in self.members.items() if name not in gone},
            fingerprints={name: one for name, one in self.fingerprints.items() if name not in gone},
            left=self.left | gone,
        )


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A run at one moment. A step writes new files, and then a new manifest in one rename.

    Attributes:
        config: The options of training.
        membership: Who is in the run.
        checkpoint: The training state, with the encoder that it was trained under.
        round: The number of rounds done.
        partition: The rows of synthetic clients.
        history: The stored rounds, oldest first.
        history_start: The first round that no purge has taken.
        shares: The spans of the clients' shares, oldest first.
        lacking_shares: The hashes of the ids of retained clients whose shares were deleted.
        guards: Each guard, by the number of its request as text.
        snapshots: The checkpoint from just before each request, by the same keys.
        references: The models that the last audit trained, by a hash of what they trained on.
        metrics: The JSON Lines of which `metrics.jsonl` is a copy.
        ledger: One entry for each request.
        reading: The number of the rules by which its data is read, split and encoded.
        fits_task: Whether the labels decide the task, so that a retraining may change it.
        start: The run's copy of the arrays of `init_from`.
        machines: Each kind of machine that has trained some of the present model's rounds.
        encoder_as_of: How many requests had been made when the encoder was last fitted.
        partition_as_of: Likewise, when the partition last lost forgotten classes.
        encoder_is_public: Whether the encoder owes nothing to the clients, and so stays as it is.
        extra_delta: What earlier releases' privacy noise, whose tails were cut, adds to δ.
    """

    config: Config
    membership: Membership
    checkpoint: File
    round: int = 0
    partition: File | None = None
    history: tuple[Chunk, ...] = ()
    history_start: int = 0
    shares: tuple[Chunk, ...] = ()
    lacking_shares: list[int] = dataclasses.field(default_factory=list)
    guards: dict[str, File] = dataclasses.field(default_factory=dict)
    snapshots: dict[str, File] = dataclasses.field(default_factory=dict)
    references: dict[str, File] = dataclasses.field(default_factory=dict)
    metrics: File | None = None
    ledger: tuple[dict[str, Any], ...] = ()
    reading: int = 1
    fits_task: bool = False
    start: File | None = None
    machines: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    encoder_as_of: int = 0
    partition_as_of: int = 0
    encoder_is_public: bool = False
    extra_delta: float = 0.0

    def replace(self, **changes: Any) -> "Manifest":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def with_erasures(self, erasures: list[Erasure]) -> "Manifest":
        """Gives a copy whose membership has other erasures.

        Args:
            erasures: All the erasures, oldest first.
        """
        return self.replace(membership=dataclasses.replace(self.membership, erasures=erasures))

    @property
    def format(self) -> int:
        """The oldest format that holds this run, so that older releases open all that they can."""
        is_masked = any(entry.get("masked") for entry in self.ledger)
        if self.shares or self.encoder_is_public or is_masked or self.reading > 2:
            return 3
        return 2 if self.reading > 1 or self.membership.growth else 1

    @property
    def forgotten(self) -> list[str]:
        """Every client forgotten so far, in the order of the requests."""
        return [name for entry in self.ledger for name in entry["clients"]]

    def guard_expiry(self, request: str) -> int | None:
        """Gives the round from which a guard no longer acts, or `None` if it always will.

        Args:
            request: The number of the guard's request, as text.
        """
        return self.ledger[int(request) - 1]["guard"].get("until")

    def without_expired_guards(self) -> "Manifest":
        """Gives a copy that no longer names expired guards, so that a commit deletes them."""
        ends = {number: self.guard_expiry(number) or self.round + 1 for number in self.guards}
        return self.replace(guards={n: f for n, f in self.guards.items() if self.round < ends[n]})

    def files(self) -> Iterator[File]:
        """Every file that belongs to the run at this moment."""
        yield from filter(None, (self.checkpoint, self.partition, self.metrics, self.start))
        yield from (chunk.file for chunk in (*self.history, *self.shares))
        yield from (*self.guards.values(), *self.snapshots.values(), *self.references.values())

    def to_json(self) -> str:
        """The content of `run.json`."""
        fields = vars(self) | {"config": self.config.options(), "roster": self.membership.to_json()}
        del fields["membership"]
        sealed = {"format": self.format, "checksum": checksum(fields)} | fields
        return json.dumps(sealed, indent=1, allow_nan=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Manifest":
        """Parses a manifest of this release. `migrations.upgraded` takes older manifests too.

        Args:
            stored: The content of `run.json`, without its format and its checksum.
        """
        names = {field.name for field in dataclasses.fields(cls)} - {"membership"}
        fields = {name: stored[name] for name in names}
        for key in ("checkpoint", "partition", "metrics", "start"):
            fields[key] = stored[key] and File(*stored[key])
        for key in ("guards", "snapshots", "references"):
            fields[key] = {name: File(*file) for name, file in stored[key].items()}
        for key in ("history", "shares"):
            fields[key] = tuple(Chunk(File(*file), *span) for file, *span in stored[key])
        fields["ledger"] = tuple(stored["ledger"])
        fields["config"] = Config.from_options(stored["config"])
        left = frozenset(name for entry in stored["ledger"] for name in entry["clients"])
        fields["membership"] = Membership.from_json(stored["roster"], left)
        return cls(**fields)


def checksum(fields: dict[str, Any]) -> str:
    """Hashes a manifest, so that damage shows.

    Args:
        fields: The content of `run.json`, without its format and its checksum.
    """
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
