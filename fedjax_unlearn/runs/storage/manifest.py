"""`run.json`: the one file that says what a run is, and which other files belong to it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_unlearn._internal.errors import InputError, in_order
from fedjax_unlearn.runs.config import Config
from fedjax_unlearn.runs.storage import spending

FORMAT = 3
NAME = "run.json"
# The keys that earlier releases did not write.
_OPTIONAL = (
    *("reading", "fits_task", "machines"),
    *("encoder_as_of", "partition_as_of", "encoder_is_public", "extra_delta"),
)


class File(NamedTuple):
    """A file or folder of the run, by its relative path, with the SHA-256 of its content."""

    path: str
    sha256: str


class Chunk(NamedTuple):
    """A file of history, which holds rounds `start` up to but not including `stop`."""

    file: File
    start: int
    stop: int


class Erasure(NamedTuple):
    """The classes that a request took away, and for each client the hashes of rows that it took."""

    request: int
    classes: list[str]
    rows: dict[str, list[str]]


@dataclasses.dataclass(frozen=True)
class Roster:
    """Who is in the run.

    Attributes:
        intakes: The round from which each group of clients trains: 0, and one for each update.
        members: For each client in training now, the index of its intake.
        fingerprints: For each of them, a hash of its rows.
        unknown: Clients that never train, as a control.
        passed_over: Clients in the data that were not sampled, or were excluded.
        erasures: Rows and classes that no longer count, whether or not the data still has them.
        growth: For each client that was given more rows, pairs of an intake and of how many rows
            the client had before it.
        left: Clients that have been forgotten. The ledger stores them.
    """

    intakes: list[int]
    members: dict[str, int]
    fingerprints: dict[str, str]
    unknown: list[str]
    passed_over: list[str]
    erasures: list[Erasure] = dataclasses.field(default_factory=list)
    growth: dict[str, list[list[int]]] = dataclasses.field(default_factory=dict)
    left: frozenset[str] = frozenset()

    def to_json(self) -> dict[str, Any]:
        """The roster under its stored keys."""
        fields = {key: one for key, one in vars(self).items() if one or key != "growth"}
        del fields["left"]
        return {"strikes" if key == "erasures" else key: one for key, one in fields.items()}

    def without(self, leavers: list[str]) -> "Roster":
        """The roster after these clients have left."""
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
        roster: Who is in the run.
        checkpoint: The training state, with the encoder that it was trained under.
        round: The number of rounds done.
        partition: The rows of synthetic clients.
        history: The stored rounds, oldest first.
        history_start: The first round that no purge has taken.
        guards: Each guard piece, by the number of its request as text.
        snapshots: The checkpoint from just before each request, likewise.
        references: The models that the last audit trained, by a hash of what they trained on.
        metrics: The JSON Lines of which `metrics.jsonl` is a copy.
        ledger: One entry for each request.
        reading: The number of the rules by which its data is read, split and encoded.
        fits_task: Whether the labels decide the task, so that a retraining may change it.
        start: The run's copy of the arrays of `init_from`.
        machines: Each kind of machine that has trained some of the present model's rounds.
        encoder_as_of: How many requests had been made when the encoder was last fitted.
        partition_as_of: How many had been made when the partition last lost forgotten classes.
        encoder_is_public: Whether the encoder owes nothing to the clients, and so stays as it is.
        extra_delta: What earlier releases' privacy noise, whose tails were cut, adds to δ.
    """

    config: Config
    roster: Roster
    checkpoint: File
    round: int = 0
    partition: File | None = None
    history: tuple[Chunk, ...] = ()
    history_start: int = 0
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
        """A copy whose roster has these erasures."""
        return self.replace(roster=dataclasses.replace(self.roster, erasures=erasures))

    @property
    def format(self) -> int:
        """The oldest format that holds this run. A release that reads data otherwise refuses it."""
        if self.encoder_is_public or any(entry.get("masked") for entry in self.ledger):
            return 3
        return 2 if self.reading > 1 or self.roster.growth else 1

    @property
    def forgotten(self) -> list[str]:
        """Every client forgotten so far, in the order of the requests."""
        return [name for entry in self.ledger for name in entry["clients"]]

    def guard_expiry(self, request: str) -> int | None:
        """The round from which a request's guard no longer acts, if there is one."""
        return self.ledger[int(request) - 1]["guard"].get("until")

    def without_expired_guards(self) -> "Manifest":
        """The manifest that no longer names them, so that they are deleted."""
        ends = {number: self.guard_expiry(number) or self.round + 1 for number in self.guards}
        return self.replace(guards={n: f for n, f in self.guards.items() if self.round < ends[n]})

    def files(self) -> Iterator[File]:
        """Every file that belongs to the run at this moment."""
        yield from filter(None, (self.checkpoint, self.partition, self.metrics, self.start))
        yield from (chunk.file for chunk in self.history)
        yield from (*self.guards.values(), *self.snapshots.values(), *self.references.values())

    def status(self) -> dict[str, Any]:
        """The JSON of the `status` command."""
        return {
            "round": self.round,
            "clients": in_order(self.roster.members),
            "unknown": in_order(self.roster.unknown),
            "forgotten": self.forgotten,
            "requests": len(self.ledger),
            "stored_rounds": sum(chunk.stop - chunk.start for chunk in self.history),
            "format": self.format,
            "machines": self.machines,
            "config": self.config.options(),
        } | spending.privacy(self)

    def to_json(self) -> str:
        """The content of `run.json`."""
        fields = vars(self) | {"config": self.config.options(), "roster": self.roster.to_json()}
        sealed = {"format": self.format, "checksum": _checksum(fields)} | fields
        return json.dumps(sealed, indent=1, allow_nan=False)


def read_manifest(folder: Path) -> Manifest:
    """Reads a run's manifest, or says why the folder is no run that this version can open."""
    path = folder / NAME
    if not path.is_file():
        raise InputError(f'{folder} is not a run: it has no {NAME}. Start one with "train".')
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("format")) > FORMAT:
            raise InputError(
                f"{folder} is in run format {version}, and this version of fedjax_unlearn reads "
                f"format {FORMAT} and older. Upgrade to a newer version."
            )
        # A writer deletes every file that the manifest does not name, so it must be sound.
        if stored.pop("checksum") != _checksum(stored):
            raise ValueError("its checksum has changed")
        return _from_json(stored, folder)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _from_json(stored: dict[str, Any], folder: Path) -> Manifest:
    single: dict[str, Any] = {
        key: stored.get(key) and File(*stored[key])
        for key in ("checkpoint", "partition", "metrics", "start")
    }
    by_request: dict[str, Any] = {
        key: {request: File(*file) for request, file in stored[key].items()}
        for key in ("guards", "snapshots", "references")
    }
    erasures = [Erasure(*one) for one in stored["roster"].pop("strikes")]
    left = frozenset(name for entry in stored["ledger"] for name in entry["clients"])
    stored.setdefault(
        "encoder_as_of", max([0, *(e["request"] for e in stored["ledger"] if e["exact"])])
    )
    manifest = Manifest(
        config=Config.from_options(stored["config"]),
        roster=Roster(erasures=erasures, left=left, **stored["roster"]),
        round=stored["round"],
        history=tuple(Chunk(File(*file), start, stop) for file, start, stop in stored["history"]),
        history_start=stored["history_start"],
        ledger=tuple(stored["ledger"]),
        **{key: stored[key] for key in _OPTIONAL if key in stored},
        **single,
        **by_request,
    )
    if "extra_delta" not in stored:
        return manifest.replace(extra_delta=spending.delta_of_cut_tails(manifest, folder))
    return manifest
