"""What training reports as it goes: metrics for each round and group, and clients left out."""

import contextlib
import hashlib
import json
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn._internal import hosts, imports
from fedjax_unlearn._internal.errors import name_some
from fedjax_unlearn.audit.metrics import finite_or_none
from fedjax_unlearn.federated.federation import Federation, Step
from fedjax_unlearn.runs.storage.manifest import File, Manifest
from fedjax_unlearn.runs.storage.store import METRICS, TENSORBOARD, Store, delete

log = logging.getLogger(__name__)

_GROUPS = ("retained", "unknown", "held_out", "backdoor")
# An evaluation costs about a third of training on as many examples, and may take 3% of the time.
_ROUNDS_PER_EPOCH_EVALUATED = 1 / 3 / 0.03


class Journal:
    """Adds rounds to a manifest's metrics. Nothing counts until that is committed.

    Args:
        store: The run's folder.
        manifest: The run so far.
        until: The last round, which is always evaluated.
        afresh: Whether the rounds replace the stored ones, as a retraining's do.
    """

    def __init__(self, store: Store, manifest: Manifest, until: int, afresh: bool = False) -> None:
        self._store = store
        self._config = manifest.config
        self._until = until
        self._metrics = None if afresh else manifest.metrics
        self._replaced = manifest.metrics if afresh else None
        self._lines: list[dict[str, Any]] = []
        self._fresh = self._metrics is None
        self._named = set[str]()
        if self._config.job.tensorboard:
            _tensorboard_writer()

    def add(self, step: Step) -> None:
        """Records a round, and evaluates the model if that is due.

        Args:
            step: The round that has just been trained.
        """
        done = int(step.after.round)
        slots = step.info.slots
        left_out = step.left_out
        if self._replaced:
            # A retraining may skip rounds that no leaver was in, but their evaluations had them.
            stored = _read_lines(self._store, self._replaced)
            self._lines = [x for x in stored if x["round"] < done and x["group"] == "cohort"]
            self._replaced = None
        new = [name for name in left_out if name not in self._named]
        if new:
            self._named.update(new)
            log.warning(
                f"Client {name_some(new)} sent an update that is not finite in round {done}, "
                "and is left out of each round in which it does so."
            )
        used = slots.weights > 0
        loss = (
            np.average(slots.losses[used], weights=slots.weights[used]) if used.any() else math.nan
        )
        scores = {
            "cohort": {
                "loss": finite_or_none(loss),
                "clients": int(used.sum()),
                "left_out": left_out,
            }
        }
        federation = step.federation
        interval = self._interval(federation)
        if interval and (done % interval == 0 or done == self._until):
            scores |= federation.backend.scoreboard.scores((federation, step.after), _GROUPS)
        self._lines += [{"round": done, "group": group, **one} for group, one in scores.items()]

    def take_over(self, file: File) -> None:
        """Records the rounds of a training that another journal has written.

        Args:
            file: The other journal's log.
        """
        self._lines = _read_lines(self._store, file)

    def written(self, manifest: Manifest) -> Manifest:
        """Writes the pending lines, and returns a manifest that names the new log.

        Args:
            manifest: The run as it is stored.
        """
        if self._lines:
            if self._metrics and self._store.is_sound(self._metrics):
                earlier = self._store.read(self._metrics).decode()
            else:
                earlier = _as_text(_read_lines(self._store, self._metrics) if self._metrics else [])
            text = earlier + _as_text(self._lines)
            self._metrics = self._store.write(
                "metrics", "lines.jsonl", lambda path: path.write_text(text)
            )
            self._lines = []
        return manifest.replace(metrics=self._metrics)

    def commit(self, manifest: Manifest) -> None:
        """Commits a manifest with the pending lines, and passes those on to TensorBoard.

        Args:
            manifest: The run after the step.
        """
        folder = self._store.folder / TENSORBOARD
        lines = self._lines
        manifest = self.written(manifest)
        # Events that a retraining outdates go first, so that no kill leaves them behind.
        if self._fresh and hosts.is_writer():
            delete(folder)
        self._store.commit(manifest)
        if self._config.job.tensorboard and hosts.is_writer() and self._metrics:
            is_whole = folder.exists()
            _write_events(folder, lines if is_whole else _read_lines(self._store, self._metrics))
        self._fresh = False

    def _interval(self, federation: Federation) -> int:
        """Rounds between evaluations, or 0 for none. It is from counts, so a resumed run agrees."""
        if self._config.job.eval_every is not None:
            return self._config.job.eval_every
        train = self._config.train
        count = len(federation.ids)
        share = min(1, (train.clients_per_round or count) / count)
        per_round = share * federation.clients.sizes.sum() * train.local_epochs
        evaluated = federation.backend.scoreboard.num_examples(federation, _GROUPS)
        return math.ceil(_ROUNDS_PER_EPOCH_EVALUATED * evaluated / per_round)


def latest(store: Store, manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Gives each group's measures in the last round, or none if a request has come since.

    Args:
        store: The run's folder.
        manifest: The run as it is stored.
    """
    if manifest.metrics is None or any(
        entry["round"] == manifest.round and not entry["exact"] for entry in manifest.ledger[-1:]
    ):
        return {}
    lines = _read_lines(store, manifest.metrics)
    return {line.pop("group"): line for line in lines if line.pop("round") == manifest.round}


def _read_lines(store: Store, file: File) -> list[dict[str, Any]]:
    """Reads a log of metrics. A log is only for people to read, so damage is no error."""
    path = store.folder / file.path
    if not store.is_sound(file):
        path = store.folder / METRICS if store.is_sound(file._replace(path=METRICS)) else path
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != file.sha256:
        log.warning(f"The log of metrics, {path}, is damaged. Only its whole lines are kept.")
    lines = []
    for text in content.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            line = json.loads(text)
            if isinstance(line, dict) and {"round", "group"} <= line.keys():
                lines.append(line)
    return lines


def _as_text(lines: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _tensorboard_writer() -> Any:
    return imports.optional("tensorboardX", "tensorboard", "--tensorboard").SummaryWriter


def _write_events(folder: Path, lines: Iterable[dict[str, Any]]) -> None:
    lines = list(lines)
    if not lines:
        return
    # Files are named by the second, so two commits in one second need a suffix to differ.
    with _tensorboard_writer()(str(folder), filename_suffix=f".{lines[0]['round']}") as writer:
        for line in lines:
            for measure, value in line.items():
                if isinstance(value, float):
                    writer.add_scalar(f"{line['group']}/{measure}", value, line["round"])
