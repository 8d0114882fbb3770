"""One pass over a run's history: the leavers' residuals, and the history without the leavers."""

import functools
from collections.abc import Iterator

from fedjax_unlearn.runs import history_files, ledger
from fedjax_unlearn.runs.departure import Departure
from fedjax_unlearn.runs.engine import server_gain
from fedjax_unlearn.runs.manifest import Chunk
from fedjax_unlearn.unlearning.group import Group
from fedjax_unlearn.unlearning.history import Replayer, Residual
from fedjax_unlearn.unlearning.records import RoundRecord


class Replay:
    """A request's way to the history, which streams from disk.

    Args:
        departure: What the request takes away.
        amend: Whether to write the history that follows the request.

    Attributes:
        residuals: One for each stored round.
        groups: The clients that replay has had train so far.
    """

    def __init__(self, departure: Departure, *, amend: bool) -> None:
        self._departure, self._run, self._amend = departure, departure.run, amend
        self._chunks: list[Chunk] = []
        self._log = history_files.HistoryWriter(self._run.store)
        self.residuals = self._read()
        self.groups: list[Group] = []

    def records(self) -> Iterator[RoundRecord]:
        """The stored rounds as they are."""
        for record in self._run.records(lambda rounds: True):
            self._run.progress("Reading the history", record.round + 1, self._run.manifest.round)
            yield record

    def log(self, record: RoundRecord) -> None:
        """Adds a round to the history of a method that rebuilds the model."""
        if self._amend:
            self._log.append(record)

    def amended_history(self, rebuilt: bool) -> tuple[Chunk, ...]:
        """The history without the leavers' share, whatever the method has read of it.

        Later requests need this: they must not count these leavers among the retained clients,
        and the leavers' rows may be erased by then.
        """
        if rebuilt:
            return self._log.flush()
        for _ in self.residuals:
            pass
        return tuple(self._chunks)

    @functools.cached_property
    def _replayer(self) -> Replayer:
        replayer = self._departure.replayer()
        self.groups += filter(
            None, [replayer.group, replayer.remainder and replayer.remainder.group]
        )
        return replayer

    def _read(self) -> Iterator[Residual]:
        run, manifest = self._run, self._run.manifest
        resets = [*ledger.optimizer_resets(manifest), manifest.round]
        stored = history_files.read_chunks(run.store, manifest.history, run.initial)
        for chunk, records in zip(manifest.history, stored, strict=True):
            changed = False
            for index, record in enumerate(records):
                # An aggregate acts through the server's momentum until that is next reset.
                end = next(reset for reset in resets if reset > record.round)
                gain = server_gain(run.config.train, end - record.round) or 0.0
                residual = self._replayer.without_leavers(record, gain)
                records[index], changed = residual.record, changed or residual.effect is not None
                run.progress("Replaying", record.round + 1, manifest.round)
                yield residual
            rewrite = changed and self._amend
            self._chunks.append(history_files.write_chunk(run.store, records) if rewrite else chunk)
