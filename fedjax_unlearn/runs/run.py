"""`Run`: every command that works on a run, from Python.

The methods import what they need when called, so that `status` and `receipt` load no JAX.
"""

import contextlib
import numbers
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_unlearn.audit import Audit
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.progress import Progress, silent
from fedjax_unlearn.runs import ledger, purging
from fedjax_unlearn.runs.config import AuditConfig, take_options
from fedjax_unlearn.runs.store import Store

if TYPE_CHECKING:
    import numpy as np

    from fedjax_unlearn.runs.loaded import LoadedRun

PathLike = str | os.PathLike[str]

_LOCATIONS = ("dataset", "data_dir")


class Run:
    """A run on disk. Each call reads it afresh, and changes it wholly or not at all.

    Keyword options are the flags of the command with the same name. Every call that reads the data
    also takes `dataset=` or `data_dir=`, for a copy that has moved. Bad input raises `InputError`.
    """

    def __init__(self, workdir: PathLike, progress: Progress | None = None) -> None:
        self.workdir = Path(workdir)
        self._store = Store(self.workdir)
        self._progress: Progress = progress or silent

    @classmethod
    def create(
        cls, workdir: PathLike, *, progress: Progress | None = None, **options: Any
    ) -> "Run":
        """Starts a run at round 0, in a new or empty folder. `options` are the flags of `train`."""
        from fedjax_unlearn.runs import enrolment, training

        run = cls(workdir, progress)
        run._store.holds_run()
        training.start(run._store, *enrolment.enrol(options))
        return run

    @classmethod
    def open(cls, workdir: PathLike, *, progress: Progress | None = None) -> "Run":
        """Opens a stored run."""
        run = cls(workdir, progress)
        run._store.manifest()
        return run

    def train(self, rounds: int | None = None, **options: Any) -> dict[str, Any]:
        """Trains until the run has `rounds` in all, by default the last number asked for.

        SIGTERM and Ctrl-C save the run and raise `KeyboardInterrupt`.

        Returns:
            `status()`, with `metrics`: the measures of each group in the last round.
        """
        with self._writing(options if rounds is None else options | {"rounds": rounds}) as run:
            from fedjax_unlearn.runs import training

            training.train(run)
        manifest = self._store.manifest()
        return manifest.status() | {"metrics": self._store.latest_metrics(manifest)}

    def forget(
        self,
        clients: Sequence[object] = (),
        method: str = "residual",
        *,
        rows: Sequence[int] = (),
        classes: Sequence[object] = (),
        dry_run: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Removes clients, rows or classes from the model and from all later rounds.

        Args:
            clients: The leavers' ids. `retrain` may have none: it also removes all earlier ones.
            method: A value of `--method`.
            rows: Positions from 0 in the data as it is now. A client's exact copies go too.
            classes: Labels, all of whose examples go, now and from later clients.
            dry_run: Only work out the effect and the cost.
            **options: The noise, the guard and the method's settings.

        Returns:
            The ledger's entry, with `metrics` before and after.
        """
        moved = _take_locations(options)
        with contextlib.nullcontext(self._load(moved)) if dry_run else self._writing(moved) as run:
            from fedjax_unlearn.runs import departure, forgetting, plans

            target = departure.Target(*map(_as_list, (clients, rows, classes)))
            return forgetting.forget(run, target, plans.make_plan(method, options), dry_run)

    def compare(
        self,
        clients: Sequence[object] = (),
        methods: Sequence[str] | None = None,
        *,
        rows: Sequence[int] = (),
        classes: Sequence[object] = (),
        continue_rounds: int = 0,
        **options: Any,
    ) -> dict[str, Any]:
        """Tries methods side by side, with more rounds after each, and leaves the run as it was."""
        from fedjax_unlearn.runs import comparison, departure

        run = self._load(_take_locations(options))
        target = departure.Target(*map(_as_list, (clients, rows, classes)))
        names = methods and [str(name) for name in _as_list(methods)]
        return comparison.compare(run, target, names, continue_rounds, options)

    def audit(self, **options: Any) -> Audit:
        """Judges the forgetting so far against retrainings, and writes `report.html`."""
        moved = _take_locations(options)
        config = take_options(AuditConfig, options)
        if options:
            raise InputError(f"An audit has no option {name_some(options)}.")
        with self._writing(moved) as run:
            from fedjax_unlearn.runs import auditing

            return auditing.audit(run, config)

    def update(
        self, dataset: PathLike | None = None, data_dir: PathLike | None = None
    ) -> dict[str, Any]:
        """Takes a newer copy of the data, whose new clients join from the next round on."""
        with self._writing(_take_locations({"dataset": dataset, "data_dir": data_dir})) as run:
            from fedjax_unlearn.runs import training

            return dict(training.update(run))

    def status(self) -> dict[str, Any]:
        """The `round`, and the ids of `clients` in training, `unknown` and `forgotten`."""
        return self._store.manifest().status()

    def receipt(self) -> dict[str, Any]:
        """The record of each request, with what on disk still derives from its clients."""
        return ledger.receipt(self._store, self._store.manifest())

    def purge(self, *, drop_guard: bool = False, dry_run: bool = False) -> dict[str, Any]:
        """Deletes what derives from forgotten clients, but for the model and the ledger."""
        with contextlib.nullcontext() if dry_run else self._store.writing():
            return purging.purge(self._store, drop_guard=drop_guard, dry_run=dry_run)

    def export(
        self, output: PathLike | None = None, *, at: int | str | None = None
    ) -> dict[str, "np.ndarray"]:
        """The parameters, keyed by path, which are also written if `output` names an `.npz` file.

        `at` is a round, or `before:N` for the moment before request N.
        """
        from fedjax_unlearn import outputs
        from fedjax_unlearn.runs import serving

        arrays = serving.parameters(self._load({}), at)
        if output is not None:
            outputs.write_parameters(self._output(output), arrays)
        return arrays

    def predict(
        self,
        inputs: Any,
        output: PathLike | None = None,
        *,
        at: int | str | None = None,
        **moved: Any,
    ) -> "np.ndarray":
        """Class probabilities `[n, classes]`, with the classes in sorted order, or values `[n]`.

        Args:
            inputs: An array, an `.npz` file with `x`, or the file of a table. For a
                recommender, a table or a mapping with `user` and `item`.
            output: An `.npy` or `.csv` file to write as well.
            at: As for `export`.
            **moved: `dataset` or `data_dir`; a recommender reads titles and features from there.
        """
        from fedjax_unlearn import outputs
        from fedjax_unlearn.data import sources
        from fedjax_unlearn.runs import serving

        read = list(moved.values())
        if isinstance(inputs, str | os.PathLike):
            read.append(inputs)
            inputs = sources.load_inputs(Path(inputs))
        predictions, classes = serving.predict(self._load(moved), inputs, at)
        if output is not None:
            outputs.write_predictions(self._output(output, *read), predictions, classes)
        return predictions

    def recommend(
        self, user: object, top: int = 10, *, at: int | str | None = None, **moved: Any
    ) -> list[dict[str, Any]]:
        """The `item`, `title` and predicted `rating` of a user's best unrated items."""
        from fedjax_unlearn.runs import serving

        return serving.recommend(self._load(moved), str(user), top, at)

    def scores(self, output: PathLike | None = None, **moved: Any) -> dict[str, "np.ndarray"]:
        """Each training example's `row` in the data, its `client`, and its selector's `score`."""
        from fedjax_unlearn import outputs
        from fedjax_unlearn.runs import serving

        columns = serving.scores(self._load(moved))
        if output is not None:
            outputs.write_columns(self._output(output, *moved.values()), columns)
        return columns

    def _output(self, output: PathLike, *read: PathLike | None) -> Path:
        """The file to write, unless it is the run's data or another file that was read."""
        from fedjax_unlearn import outputs

        return outputs.apart_from(output, self._store.manifest().config.data.dataset, *read)

    def _load(self, options: dict[str, Any]) -> "LoadedRun":
        from fedjax_unlearn.runs.loaded import LoadedRun

        return LoadedRun(self._store, self._progress, options)

    @contextlib.contextmanager
    def _writing(self, options: dict[str, Any]) -> Iterator["LoadedRun"]:
        with self._store.writing():
            yield self._load(options)


def _take_locations(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that say where the data is, and returns those that are set."""
    locations = {key: options.pop(key, None) for key in _LOCATIONS}
    return {key: value for key, value in locations.items() if value is not None}


def _as_list(clients: Any) -> list[object]:
    """One id as a list of one, so that `"17"` is not the clients 1 and 7."""
    return [clients] if isinstance(clients, str | numbers.Integral) else list(clients)
