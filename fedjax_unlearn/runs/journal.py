"""What training writes as it goes: history, and metrics for each round and group."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_unlearn import hosts
from fedjax_unlearn.audit.metrics import finite_or_none
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import Clients
from fedjax_unlearn.runs import history_files, ledger
from fedjax_unlearn.runs.evaluation import Evaluator
from fedjax_unlearn.runs.manifest import Manifest
from fedjax_unlearn.runs.stepping import Step
from fedjax_unlearn.runs.store import Store, delete
from fedjax_unlearn.unlearning import records

_GROUPS = ("retained", "unknown", "held_out", "backdoor")
# An evaluation costs about a third of training on as many examples, and may take 3% of the time.
_ROUNDS_PER_EPOCH_EVALUATED = 1 / 3 / 0.03


class Journal:
    """Adds rounds to a manifest's history and metrics. Nothing counts until that is committed."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._config, self._metrics = store, manifest.config, manifest.metrics
        self._history = history_files.HistoryWriter(store, manifest.history)
        self._lines: list[dict[str, Any]] = []
        self._unplotted: list[dict[str, Any]] = []
        self._fresh = manifest.metrics is None
        if self._config.job.tensorboard:
            _tensorboard_writer()

    def evaluation_interval(self, evaluator: Evaluator, sizes: np.ndarray) -> int:
        """Rounds between evaluations, or 0 for none. It is from counts, so a resumed run agrees."""
        if self._config.job.eval_every is not None:
            return self._config.job.eval_every
        train, num_clients = self._config.train, np.count_nonzero(sizes)
        share = min(1, (train.clients_per_round or num_clients) / num_clients)
        per_round = share * sizes.sum() * train.local_epochs
        return math.ceil(_ROUNDS_PER_EPOCH_EVALUATED * evaluator.num_examples(_GROUPS) / per_round)

    def add_round(self, step: Step, clients: Clients, left_out: list[str]) -> None:
        """Records a round of these clients."""
        if self._config.train.history != "none":
            self._history.append(records.record_round(step.before, step.info, clients))
        weights, losses = jax.device_get((step.info.seats.weights, step.info.seats.losses))
        used = weights > 0
        loss = np.average(losses[used], weights=weights[used]) if used.any() else math.nan
        measures = {"loss": finite_or_none(loss), "clients": int(used.sum()), "left_out": left_out}
        self._lines.append({"round": int(step.after.round), "group": "cohort", **measures})

    def add_scores(self, step: Step, evaluator: Evaluator) -> None:
        """Records an evaluation of the model after a round."""
        for group, measures in evaluator.scores(step.after, _GROUPS).items():
            self._lines.append({"round": int(step.after.round), "group": group, **measures})

    def written(self, manifest: Manifest) -> Manifest:
        """Writes what is pending, and returns the manifest that names it."""
        if self._lines:
            earlier = self._store.read(self._metrics).decode() if self._metrics else ""
            text = earlier + "".join(json.dumps(line) + "\n" for line in self._lines)
            self._metrics = self._store.write(
                "metrics", "lines.jsonl", lambda path: path.write_text(text)
            )
            self._unplotted, self._lines = self._lines, []
        return manifest.replace(history=self._history.flush(), metrics=self._metrics)

    def committed(self) -> None:
        """Passes the lines that now count on to TensorBoard, if it was asked for."""
        folder = self._store.folder / ledger.TENSORBOARD
        if self._fresh and hosts.is_writer():
            delete(folder)
        if self._config.job.tensorboard and hosts.is_writer():
            _write_events(folder, self._unplotted)
        self._unplotted, self._fresh = [], False


def _tensorboard_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise InputError('--tensorboard needs an extra: pip install ".[tensorboard]".') from error
    return SummaryWriter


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
