"""One pass over a run's history: the leavers' residuals, and the history without the leavers."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import Clients
from fedjax_unlearn.runs import history_files, ledger
from fedjax_unlearn.runs.engine import server_gain
from fedjax_unlearn.runs.loaded import LoadedRun
from fedjax_unlearn.runs.manifest import Chunk
from fedjax_unlearn.unlearning.history import Replayer, Residual


def require_history(run: LoadedRun, name: str, needs: str, leavers: Sequence[str]) -> None:
    """Refuses a method whose residuals this run cannot give in full. See `Method.history`."""
    manifest, config = run.manifest, run.config.train
    if needs == "none":
        return
    joined = min(manifest.roster.intakes[manifest.roster.members[one]] for one in leavers)
    first = joined if needs == "joined" else 0
    if config.history == "none":
        cause = "needs history, and this run was trained with --history=none"
    elif first < manifest.history_start:
        cause = (
            f"needs the history of rounds {first + 1} to {manifest.history_start}, which was purged"
        )
    elif server_gain(config, 1) is None:
        cause = (
            f"cannot undo rounds of --server_optimizer={config.server_optimizer}, whose steps are "
            "not linear in the clients' updates"
        )
    else:
        return
    raise InputError(f"--method={name} {cause}. Use --method=retrain.")


class Replay:
    """Streams residuals, one chunk in memory at a time.

    Attributes:
        residuals: One for each stored round.
        example_gradients: What recomputing the leavers' updates has cost so far.
    """

    def __init__(
        self, run: LoadedRun, ids: Sequence[str], leavers: Clients | None, *, amend: bool
    ) -> None:
        self._run, self._amend = run, amend
        self._chunks: list[Chunk] = []
        engine, ids = run.engine, tuple(sorted(ids))
        self._sizes = (
            {}
            if leavers is None
            else dict(zip(map(hashing.hash_of, ids), leavers.sizes.tolist(), strict=False))
        )
        placed = None if leavers is None else engine.place(leavers)
        self._replayer = Replayer(engine.algorithm, engine.model.tables, run.state, ids, placed)
        self.residuals = self._read()
        self.example_gradients = 0

    def amended_history(self) -> tuple[Chunk, ...]:
        """The history with the leavers' share taken out, whatever the method has read of it.

        Later requests need this: they must not count these leavers among the retained clients,
        and the leavers' rows may be erased by then.
        """
        for _ in self.residuals:
            pass
        return tuple(self._chunks)

    def _read(self) -> Iterator[Residual]:
        run, manifest, config = self._run, self._run.manifest, self._run.config.train
        resets = [*ledger.optimizer_resets(manifest), manifest.round]
        for chunk in manifest.history:
            records, changed = history_files.read_chunk(run.store, chunk, run.initial), False
            for index, record in enumerate(records):
                # An aggregate acts through the server's momentum until that is next reset.
                end = next(reset for reset in resets if reset > record.round)
                gain = server_gain(config, end - record.round) or 0.0
                records[index], residual = self._replayer.without_leavers(record, gain)
                if residual.effect is not None:
                    changed = True
                    if record.updates is None:
                        gone = np.setdiff1d(record.cohort, records[index].cohort).tolist()
                        self.example_gradients += config.local_epochs * sum(
                            map(self._sizes.__getitem__, gone)
                        )
                run.progress("Replaying", record.round + 1, manifest.round)
                yield residual
            rewrite = changed and self._amend
            self._chunks.append(history_files.write_chunk(run.store, records) if rewrite else chunk)
