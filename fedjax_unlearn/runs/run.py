"""`Run`: every command that works on a run, from Python.

The methods import what they need when called, so that `status` and `receipt` load no JAX.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import take_options
from fedjax_unlearn._internal.progress import Progress, silent
from fedjax_unlearn.audit import Audit
from fedjax_unlearn.audit.receipts import page
from fedjax_unlearn.runs.arguments import (
    PathLike,
    checked_output,
    in_flags,
    take_locations,
    take_objects,
)
from fedjax_unlearn.runs.commands import purge
from fedjax_unlearn.runs.config import IN_MEMORY, AuditConfig
from fedjax_unlearn.runs.storage import receipts
from fedjax_unlearn.runs.storage.store import Store

if TYPE_CHECKING:
    import numpy as np

    from fedjax_unlearn.runs.session import Session
    from fedjax_unlearn.unlearning import Method, Policy

log = logging.getLogger(__name__)


class Run:
    """A run on disk. Each call reads it afresh, and changes it wholly or not at all.

    Keyword options are the flags of the command with the same name. Every call that reads the data
    also takes `dataset=` or `data_dir=`, for a copy that has moved. Bad input raises `InputError`.

    Objects may stand in for names. `dataset` may be a DataFrame, `{id: (x, y)}`, or the arrays of
    an `.npz` file by key; `model` a Flax module, a `federated.Model` or a factory; `method` a
    `Method`; `init_from` a tree of parameters. Get a `Run` from `create` or `open`.

    Examples:
        >>> import tempfile, numpy as np
        >>> folder = tempfile.TemporaryDirectory()
        >>> rows = {name: (np.eye(2), np.array([0, 1])) for name in "abc"}
        >>> run = Run.create(folder.name, dataset=rows, model="linear")
        >>> run.train(rounds=2)["round"], run.forget(["a"])["method"], run.status()["clients"]
        (2, 'retrain', ['b', 'c'])
        >>> folder.cleanup()
    """

    def __init__(self, workdir: PathLike, progress: Progress | None = None) -> None:
        self.workdir = Path(workdir)
        self._store = Store(self.workdir)
        self._progress: Progress = progress or silent
        self._objects: dict[str, Any] = {}
        self._opening = object()

    @classmethod
    def create(
        cls, workdir: PathLike, *, progress: Progress | None = None, **options: Any
    ) -> "Run":
        """Starts a run at round 0.

        Args:
            workdir: A new or empty folder.
            progress: Called with a task's name, the steps done and the steps in all.
            **options: The flags of `train`, such as `dataset`, `model` and `client_lr`.
        """
        from fedjax_unlearn.runs.commands import train

        run = cls(workdir, progress)
        run._store.holds_run()
        run._objects = take_objects(options)
        with in_flags():
            train.start(run._store, options, run._objects, run._opening)
        return run

    @classmethod
    def open(cls, workdir: PathLike, *, progress: Progress | None = None, **objects: Any) -> "Run":
        """Opens a stored run.

        Args:
            workdir: The run's folder.
            progress: As for `create`.
            **objects: The `dataset`, `model` or `method` again, if it was given as an object.
        """
        run = cls(workdir, progress)
        options = run._store.manifest().config.options()
        unknown = objects.keys() - {"dataset", "model", "method"}
        if unknown:
            raise InputError(f"Run.open has no option {name_some(sorted(unknown))}.")
        run._objects = objects | take_objects(dict(objects))
        for key in ("dataset", "model"):
            if options[key] == IN_MEMORY and key not in objects:
                log.warning(
                    f"This run's {key} was an object. To use it, pass Run.open {key}= again."
                )
            elif options[key] != IN_MEMORY and key in objects:
                raise InputError(f"This run's {key} is {options[key]}. Leave {key}= out.")
        return run

    def train(self, rounds: int | None = None, **options: Any) -> dict[str, Any]:
        """Trains the run on. SIGTERM and Ctrl-C save it and raise `KeyboardInterrupt`.

        Args:
            rounds: The number of rounds in all; by default the last number asked for.
            **options: The flags of `train` that may change, such as `eval_every`.

        Returns:
            `status()`, with `metrics`: the measures of each group in the last round.
        """
        from fedjax_unlearn.runs.commands import train

        options = options if rounds is None else options | {"rounds": rounds}
        with self._session(options, writing=True, keep=True) as run:
            return train.train(run)

    def forget(
        self,
        clients: Sequence[object] = (),
        method: "Method | Policy | str | None" = None,
        *,
        rows: Sequence[int] = (),
        classes: Sequence[object] = (),
        dry_run: bool = False,
        audit: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Removes clients, rows or classes, one kind at a time, from the model and later rounds.

        Args:
            clients: The leavers' ids. `retrain` may have none: it then makes all earlier removals
                exact, and adopts the last audit's retraining if that is still current.
            method: A `Method`, or a value of `--method`. The default is `auto`.
            rows: Positions from 0 in the data as it is now. A client's exact copies go too.
            classes: Labels, all of whose examples go, now and from later clients.
            dry_run: Only work out the effect and the cost.
            audit: Whether to audit at once, while the leavers' rows are still there.
            **options: The noise, the guard and the method's settings.

        Returns:
            The ledger's entry, with `metrics` before and after, and the `audit` if asked for.
        """
        from fedjax_unlearn.runs import requests
        from fedjax_unlearn.runs.clients import enrolment
        from fedjax_unlearn.runs.commands import forget

        if audit and dry_run:
            raise InputError('A dry run leaves nothing to audit. "compare" tries methods out.')
        moved = take_locations(options)
        with enrolment.reading_once():
            with self._session(dict(moved), writing=not dry_run) as run:
                target = requests.resolve(run, clients, rows, classes)
                entry = forget.forget(run, target, method, options, dry_run)
            if method is not None and not dry_run:
                self._objects["method"] = method
            try:
                return entry | {"audit": self.audit(**moved).to_json()} if audit else entry
            except InputError as error:
                log.warning(f"The request is done, and has not been audited. {error}")
                return entry | {"audit": None}

    def compare(
        self,
        clients: Sequence[object] = (),
        methods: "Sequence[Method | Policy | str] | None" = None,
        *,
        rows: Sequence[int] = (),
        classes: Sequence[object] = (),
        continue_rounds: int = 0,
        seeds: Sequence[int] = (),
        **options: Any,
    ) -> dict[str, Any]:
        """Tries methods side by side on one request, and leaves the run as it was.

        Args:
            clients: The leavers' ids.
            methods: `Method`s or names; by default a usual set.
            rows: As for `forget`.
            classes: As for `forget`.
            continue_rounds: Rounds to train after each removal.
            seeds: If any, the clients train again with each, and the result has a `spread`.
            **options: The noise, the guard and the methods' settings.
        """
        from fedjax_unlearn.runs import requests
        from fedjax_unlearn.runs.commands import compare
        from fedjax_unlearn.unlearning import Method, Policy

        names = [methods] if isinstance(methods, str | Method | Policy) else list(methods or ())
        with self._session(take_locations(options)) as run:
            target = requests.resolve(run, clients, rows, classes)
            return compare.compare(run, target, names, continue_rounds, seeds, options)

    def trace(self, inputs: Any, plot: PathLike | None = None, **moved: Any) -> dict[str, Any]:
        """Ranks the `clients` by their blame for some mistakes, and names any `suspects`.

        Args:
            inputs: Inputs on which the model is wrong, with their right labels, as `dataset` is.
            plot: A `.png`, `.pdf` or `.svg` file for the blame by client and over time.
            **moved: `dataset` or `data_dir`. The data is read only if the history has no shares.
        """
        from fedjax_unlearn.runs.commands import trace

        with self._session(moved) as run:
            return trace.trace(run, inputs, plot and checked_output(self._store, plot))

    def audit(self, **options: Any) -> Audit:
        """Judges each leaver against the paired retraining, and writes `report.html`.

        Args:
            **options: The flags of `audit`, such as `strong`, `floor` and `num_references`.
        """
        from fedjax_unlearn.runs.commands import audit

        given = set(options)
        moved = take_locations(options)
        config = take_options(AuditConfig, options)
        if options:
            raise InputError(f"An audit has no option {name_some(options)}.")
        if "num_shadows" in given and not config.strong:
            log.warning("--num_shadows has no effect without --strong.")
        with self._session(moved, writing=True) as run:
            return audit.audit(run, config)

    def verify(self, **moved: Any) -> dict[str, Any]:
        """Checks the files against the manifest and, after a retraining, trains again.

        Args:
            **moved: `dataset` or `data_dir`, for a copy of the data that has moved.

        Returns:
            Whether all is `verified`, the `reason`, the `damaged` files, and whether a fresh
            training gave the `same_bits`; that is `None` if there was none.
        """
        from fedjax_unlearn.runs.commands import verify

        with self._session(moved) as run:
            return verify.verify(run)

    def update(
        self, dataset: Any = None, data_dir: PathLike | None = None, *, accept_changes: bool = False
    ) -> dict[str, Any]:
        """Takes a newer copy of the data. Its new clients and rows count from the next round.

        Args:
            dataset: The copy, if it is not where the run last read it.
            data_dir: Likewise, for a named data set.
            accept_changes: Whether to take it though clients have lost or changed rows. That loss
                is a request in the ledger, and is served by a retraining.
        """
        from fedjax_unlearn.runs.commands import update

        moved = take_locations({"dataset": dataset, "data_dir": data_dir})
        with self._session(moved, writing=True, keep=True) as run, receipts.dating(self._store):
            return update.update(run, accept_changes)

    def status(self) -> dict[str, Any]:
        """The `round`, and the ids of `clients` in training, `unknown` and `forgotten`."""
        return receipts.status(self._store.manifest())

    def receipt(self, client: object = None, output: PathLike | None = None) -> dict[str, Any]:
        """The record of each request, with what on disk still derives from its clients.

        Args:
            client: Makes it the receipt of this one, which names no other.
            output: An `.html` file, to write that client's receipt as a page too.
        """
        if client is None:
            if output is not None:
                raise InputError("A page is the receipt of one person. Name one with --client.")
            with self._store.reading():
                return receipts.receipt(self._store, self._store.manifest())
        with self._store.reading():
            found = receipts.personal_receipt(self._store, self._store.manifest(), str(client))
        if output is not None:
            from fedjax_unlearn._internal import outputs

            outputs.write_page(checked_output(self._store, output), page(found))
        return found

    def purge(
        self,
        *,
        drop_guard: bool = True,
        keep_history: bool = False,
        dry_run: bool = False,
        **moved: Any,
    ) -> dict[str, Any]:
        """Deletes what derives from forgotten clients, but for the model and the requests' record.

        Args:
            drop_guard: Whether the guards go too. The leavers' rows can be rebuilt from one.
            keep_history: Keep the history and the shares, so that the next request need not
                retrain. After an approximate removal they derive from the leavers.
            dry_run: Only say what would be deleted, and what that rules out.
            **moved: `dataset` or `data_dir`. The data is read if the encoder must be fitted again.
        """
        locations = take_locations(moved)
        if moved:
            raise InputError(f"A purge has no option {name_some(moved)}.")

        def session() -> "Session":
            from fedjax_unlearn.runs.session import Session

            objects = self._objects | take_objects(locations)
            return Session(self._store, self._progress, locations, objects, self._opening)

        kept = {"drop_guard": drop_guard, "keep_history": keep_history}
        if dry_run:
            with self._store.reading():
                return purge.purge(self._store, session, **kept, dry_run=True)
        with self._store.writing(), receipts.dating(self._store):
            return purge.purge(self._store, session, **kept, dry_run=False)

    def export(
        self, output: PathLike | None = None, *, at: int | str | None = None, **moved: Any
    ) -> dict[str, "np.ndarray"]:
        """The parameters, keyed by path.

        Args:
            output: An `.npz` file to write them to. A path with no suffix gets a folder, from which
                `serving.Exported` predicts without the run; or, of a pretrained language model,
                its adapters as PEFT reads them.
            at: A round, or `before:N` for the moment before request N.
            **moved: `dataset` or `data_dir`; a recommender reads titles and features from there.
        """
        from fedjax_unlearn._internal import outputs
        from fedjax_unlearn.kinds import exporting

        if (
            output is not None
            and self.workdir.resolve() in checked_output(self._store, output).resolve().parents
        ):
            raise InputError(
                f"--output is within {self.workdir}, where the model would outlive later requests. "
                "Name a place outside the run's folder."
            )
        with self._session(moved) as run:
            encoder, served = run.model_at(at)
            adapters_only = bool(served.options.pretrained)
            arrays = exporting.parameters(served.model, served.state, adapters_only)
            path = None if output is None else checked_output(self._store, output)
            if path and path.suffix:
                outputs.write_parameters(path, arrays)
            elif path:
                encoder.export(served, path)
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
            inputs: An array, a DataFrame, a table's file, an `.npy` or `.npz` file, or images.
                For a recommender, a table or a mapping with `user` and `item`.
            output: An `.npy` or `.csv` file to write as well.
            at: As for `export`.
            **moved: `dataset` or `data_dir`; a recommender reads titles and features from there.
        """
        from fedjax_unlearn._internal import outputs

        read = [one for one in (*moved.values(), inputs) if isinstance(one, str | os.PathLike)]
        with self._session(moved) as run:
            encoder, served = run.model_at(at)
            predictions = encoder.predict(served, inputs)
        if output is not None:
            outputs.write_predictions(
                checked_output(self._store, output, *read), predictions, encoder.classes
            )
        return predictions

    def recommend(
        self, user: object, top: int = 10, *, at: int | str | None = None, **moved: Any
    ) -> list[dict[str, Any]]:
        """Gives the `item`, `title` and predicted `rating` of a user's best unrated items.

        Args:
            user: The user's id.
            top: How many items to give.
            at: As for `export`.
            **moved: `dataset` or `data_dir`, from which titles and features are read.
        """

        with self._session(moved) as run:
            encoder, served = run.model_at(at)
            return encoder.recommend(served, str(user), top)

    def generate(
        self, prompt: str, max_new_tokens: int = 64, *, at: int | str | None = None
    ) -> str:
        """Continues a prompt with a language model's likeliest tokens.

        Args:
            prompt: The start of a text. For a run on chats, the user's turn, or messages as JSON.
            max_new_tokens: The most tokens to add.
            at: As for `export`.
        """

        with self._session({}) as run:
            encoder, served = run.model_at(at)
            return encoder.generate(served, prompt, max_new_tokens)

    def scores(self, output: PathLike | None = None, **moved: Any) -> dict[str, "np.ndarray"]:
        """Gives each training example's `row` in the data, `client`, and selector's `score`.

        Args:
            output: A file to write those columns to as well.
            **moved: `dataset` or `data_dir`, for a copy of the data that has moved.
        """
        from fedjax_unlearn._internal import outputs

        with self._session(moved) as run:
            columns = run.scores()
        if output is not None:
            outputs.write_columns(checked_output(self._store, output, *moved.values()), columns)
        return columns

    @contextlib.contextmanager
    def _session(
        self, options: dict[str, Any], writing: bool = False, keep: bool = False
    ) -> Iterator["Session"]:
        """Opens the run for one call. With `keep`, objects among the options serve later calls."""
        from fedjax_unlearn.runs.session import Session

        objects = self._objects | take_objects(options)
        with self._store.writing() if writing else self._store.reading():
            run = Session(self._store, self._progress, options, objects, self._opening)
            with in_flags(run.config.train.server_optimizer):
                yield run
        self._objects = objects if keep else self._objects


def start_or_resume(
    workdir: Path, progress: Progress | None, options: dict[str, Any]
) -> tuple[Run, dict[str, Any]]:
    """Trains as the command does. A new run that is refused leaves its folder free for the next.

    Args:
        workdir: The run's folder.
        progress: Called with a task's name, the steps done and the steps in all.
        options: The flags of `train`.
    """
    if Store(workdir).holds_run():
        run = Run.open(workdir, progress=progress)
        return run, run.train(**options)
    run = Run.create(workdir, progress=progress, **options)
    try:
        return run, run.train()
    except (InputError, MemoryError):
        run._store.discard()
        raise
