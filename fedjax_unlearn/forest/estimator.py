"""The scikit-learn estimator."""

import copy
import dataclasses
import glob
import hashlib
import os
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.files import replacing
from fedjax_unlearn.forest import files, inputs, migrations
from fedjax_unlearn.forest.fitted import Fitted
from fedjax_unlearn.forest.settings import Settings
from fedjax_unlearn.forest.store import Batch, Id


class DareForestClassifier(ClassifierMixin, BaseEstimator):
    """A random forest from which rows can be deleted exactly (DaRE; Brophy and Lowd, 2021).

    The forest is a function of its settings and of the set of its rows with their ids. After any
    deletions and additions it is, bit for bit, the forest that `fit` gives for the rows it has.
    Bad input raises a `ValueError` and changes nothing.

    Args:
        n_estimators: The number of trees.
        max_depth: The greatest depth of a tree, or `None` for no limit.
        max_thresholds: How many thresholds, or categories, a node tries for each feature.
        random_depth: How many top levels split at random. They seldom need rebuilding.
        row_fraction: The share of the trees that each row goes to, chosen by a hash of its id.
        max_features: How many features a node tries: `"sqrt"`, `"log2"`, a count, a share, or
            `None` for all.
        criterion: `"gini"` or `"entropy"`.
        random_state: The seed. With `None`, `fit` draws one, which `save` stores.
        n_jobs: The number of threads; -1 means one for each core. It changes no result.

    Examples:
        >>> x, y = [[1], [2], [3], [7.25], [10], [11], [12]], list("aaaabbb")
        >>> forest = DareForestClassifier().fit(x, y)
        >>> forest.predict([[7.25]]).tolist(), forest.delete([3]).predict([[7.25]]).tolist()
        (['a'], ['b'])
    """

    # Default ids that were also the index label of another row, in the DataFrame given to `fit`.
    _unclear_ids: frozenset[int]

    def __init__(
        self,
        n_estimators: int = 50,
        *,
        max_depth: int | None = 20,
        max_thresholds: int = 5,
        random_depth: int = 0,
        row_fraction: float = 1.0,
        max_features: int | float | str | None = "sqrt",
        criterion: str = "gini",
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.max_thresholds = max_thresholds
        self.random_depth = random_depth
        self.row_fraction = row_fraction
        self.max_features = max_features
        self.criterion = criterion
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, row_ids: Any = None, clients: Any = None, **weights: Any) -> Self:
        """Grows the forest.

        Args:
            X: `[n, features]` numbers, with NaN for a missing value, dense or sparse. In a
                DataFrame, columns of dtype `category`, and those that hold text, are categories.
            y: `[n]` labels of one type.
            row_ids: `[n]` distinct whole numbers or text; by default 0 to n - 1. They never shift.
            clients: `[n]`, the id of each row's client, for `delete_clients`.
            **weights: A `sample_weight` is refused, unless it is the same for all rows. It is not
                a named argument, or scikit-learn's ensembles would assume support for it.

        Examples:
            >>> forest = DareForestClassifier(2).fit([[1], [9]], ["a", "b"], row_ids=[7, 3])
            >>> forest.classes_.tolist(), forest.row_ids_.tolist()
            (['a', 'b'], [3, 7])
        """
        inputs.require_unweighted(**weights)
        settings = Settings.from_params(self.get_params())
        x = inputs.to_matrix(X)
        ids = range(len(x)) if row_ids is None else row_ids
        matrix, is_category = inputs.to_inputs(x)
        rows = Batch(matrix, is_category, *_describe_rows(len(x), y, ids, clients))
        fitted = Fitted(settings, rows, num_threads=self._num_threads())
        validate_data(self, x, skip_check_array=True)
        self._fitted = fitted
        self._roles: dict[str, str] = {}
        self._layout: dict[str, Any] = {}
        self._unclear_ids = inputs.misplaced_labels(x) if row_ids is None else frozenset()
        return self

    def delete(self, row_ids: Any, *, are_positions: bool = False) -> Self:
        """Deletes the rows with these `[k]` ids. The work is done when this returns.

        Args:
            row_ids: The ids. A request that could mean other rows is refused.
            are_positions: Confirms that the ids are positions in the DataFrame given to `fit`, and
                not labels of its index. It is needed only if `fit` had no `row_ids`, and only for
                a number that is one row's position and another row's label.

        Examples:
            >>> forest = DareForestClassifier(2).fit([[1], [2], [9]], list("aab"))
            >>> forest.delete([1]).row_ids_.tolist()
            [0, 2]
        """
        given = inputs.to_list(row_ids, "row_ids")
        ids = inputs.to_ids(given, "row_ids")
        with self._require_fitted().locked():
            slots = self._fitted.store.slots
            if self._fitted.store.num_text_ids:
                inputs.require_one_spelling(given, slots, "row_ids")
            unclear = [one for one in ids if one in self._unclear_ids]
            if unclear and not are_positions:
                raise InputError(
                    f"In the DataFrame given to fit, {name_some(unclear)} is one row's position "
                    "and another row's index label. Pass are_positions=True for positions, or fit "
                    "with row_ids=X.index to delete by label."
                )
            unknown = [one for one in ids if one not in slots]
            if unknown:
                raise InputError(
                    f"The forest has no row with id {name_some(unknown)}: it is unknown, or "
                    "already deleted."
                )
            if len(ids) == len(slots):
                raise InputError("That would delete every row. Discard the forest instead.")
            self._fitted.delete(ids, self._num_threads() if len(ids) > 1 else 1)
        return self

    def delete_clients(self, clients: Any) -> Self:
        """Deletes all the rows of some clients, in one batch.

        Args:
            clients: `[k]` ids, as they were given to `fit` or `add`.

        Examples:
            >>> forest = DareForestClassifier(2).fit([[1], [9]], [0, 1], clients=["p", "q"])
            >>> forest.delete_clients(["q"]).row_ids_.tolist()
            [0]
        """
        given = inputs.to_list(clients, "clients")
        leavers = dict.fromkeys(inputs.to_ids(given, "clients"))
        with self._require_fitted().locked():
            owners = self._fitted.store.clients
            if not owners:
                raise InputError(
                    "This forest's rows have no clients. Fit it with clients (--client_column), "
                    "or delete rows by their ids."
                )
            inputs.require_one_spelling(given, set(owners.values()), "clients")
            ids = [one for one, client in owners.items() if client in leavers]
            found = {owners[one] for one in ids}
            unknown = [client for client in leavers if client not in found]
            if unknown:
                raise InputError(
                    f"The forest has no rows of client {name_some(unknown)}: it is unknown, or "
                    "already deleted."
                )
            return self.delete([str(one) for one in ids], are_positions=True)

    def add(self, X: Any, y: Any, row_ids: Any, clients: Any = None) -> Self:
        """Adds rows, which may bring new classes and categories.

        Args:
            X: `[n, features]`, with the columns that `fit` was given.
            y: `[n]` labels, of the same type as before.
            row_ids: `[n]` distinct ids that the forest does not have now.
            clients: `[n]`, the id of each row's client, if and only if `fit` was given clients.

        Examples:
            >>> forest = DareForestClassifier(2).fit([[1], [2], [9]], list("aab"))
            >>> forest.add([[20]], ["c"], row_ids=[3]).classes_.tolist()
            ['a', 'b', 'c']
        """
        with self._require_fitted().locked():
            store = self._fitted.store
            x, is_category = self._to_inputs(X)
            rows = Batch(
                x, is_category, *_describe_rows(len(x), y, row_ids, clients, store.classes)
            )
            taken = [one for one in rows.ids if one in store.slots]
            if taken:
                raise InputError(f"The forest already has a row with id {name_some(taken)}.")
            if (clients is None) == bool(store.clients):
                raise InputError(
                    f"This forest was fitted {'with' if store.clients else 'without'} clients "
                    "(--client_column), and rows must be added in the same way."
                )
            self._fitted.add(rows, self._num_threads() if len(x) > 1 else 1)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[n, classes]`: each class's share of a row's leaf, averaged over the trees.

        Args:
            X: `[n, features]`, with the columns that `fit` was given.

        Examples:
            >>> forest = DareForestClassifier(2).fit([[1], [2], [9]], list("aab"))
            >>> forest.predict_proba([[0], [10]]).tolist()
            [[1.0, 0.0], [0.0, 1.0]]
        """
        with self._require_fitted().locked():
            return self._fitted.probabilities(self._to_inputs(X)[0], self._num_threads())

    def predict(self, X: Any) -> np.ndarray:
        """`[n]`, the most probable class of each row.

        Args:
            X: `[n, features]`, with the columns that `fit` was given.
        """
        with self._require_fitted().locked():
            return self.classes_[self.predict_proba(X).argmax(axis=1)]

    @property
    def classes_(self) -> np.ndarray:
        """The sorted labels of the rows that the forest has now."""
        return self._require_fitted().store.classes.copy()

    @property
    def row_ids_(self) -> np.ndarray:
        """The sorted ids of the rows: int64 if all are whole numbers, and otherwise text."""
        ids = self._require_fitted().store.sorted_ids()
        return np.array([*map(str, ids)], object) if isinstance(ids[-1], str) else np.array(ids)

    def fingerprint(self) -> str:
        """The SHA-256 of the file that `save` writes. Equal fingerprints mean equal forests."""
        return hashlib.sha256(self._to_bytes()).hexdigest()

    def refit(self) -> Self:
        """A new forest, fitted from scratch to the rows that this one has now.

        Examples:
            >>> forest = DareForestClassifier(2).fit([[1], [2], [9]], list("aab"))
            >>> forest.delete([1]).fingerprint() == forest.refit().fingerprint()
            True
        """
        settings, rows, _ = self._require_fitted().snapshot()
        fresh = copy.copy(self)
        fresh._fitted = Fitted(settings, rows, num_threads=self._num_threads())
        return fresh

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the forest to one file, atomically.

        Args:
            path: The file. It will hold the training rows, so guard it as you do the data.
        """
        path = Path(path).expanduser().resolve()
        # A save that was killed leaves a copy, which would outlive the rows deleted since.
        for stale in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
            stale.unlink(missing_ok=True)
        with replacing(path) as stream:
            stream.write(self._to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str], n_jobs: int | None = -1) -> Self:
        """Opens a saved forest. Nothing is unpickled.

        Args:
            path: A file that `save` wrote.
            n_jobs: The number of threads; -1 means one for each core.

        Examples:
            >>> import tempfile
            >>> forest = DareForestClassifier(2).fit([[1], [2], [9]], list("aab"))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     forest.save(f"{folder}/forest")
            ...     DareForestClassifier.load(f"{folder}/forest").predict([[10]]).tolist()
            ['b']
        """
        forest = cls(n_jobs=n_jobs)
        saved = files.read(Path(path).expanduser(), forest._num_threads())
        forest._fitted, names, forest._roles, forest._layout = saved
        forest._unclear_ids = frozenset()
        forest.n_features_in_ = len(forest._fitted.store.rows.kinds)
        if names is not None:
            forest.feature_names_in_ = np.array(names, object)
        return forest.set_params(**dataclasses.asdict(forest._fitted.settings))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.upgrade_pickle(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _require_fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():  # The full check takes longer than a small deletion.
            check_is_fitted(self)
        return self._fitted

    def _to_inputs(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        x = inputs.to_matrix(X)
        store = self._fitted.store
        validate_data(self, x, reset=False, skip_check_array=True)
        return inputs.to_inputs(x, store.is_category(), store.is_typed())

    def _to_bytes(self) -> bytes:
        names = list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        return files.to_bytes(files.Saved(self._require_fitted(), names, self._roles, self._layout))

    def _num_threads(self) -> int:
        if self.n_jobs is None:
            return 1
        if not isinstance(self.n_jobs, int | np.integer) or self.n_jobs == 0:
            raise InputError(f"n_jobs is {self.n_jobs!r}; it must be a count, or -1 for all cores.")
        return int(self.n_jobs if self.n_jobs > 0 else max(1, joblib.cpu_count() + 1 + self.n_jobs))


def _describe_rows(
    num_rows: int, y: Any, row_ids: Any, clients: Any, classes: np.ndarray | None = None
) -> tuple[np.ndarray, list[Id], list[Id] | None]:
    """Checks the labels, ids and clients of rows."""
    labels = inputs.to_labels(y, num_rows, classes)
    if row_ids is None:
        raise InputError("row_ids is required: an id is how a row is deleted later.")
    owners = None if clients is None else inputs.to_ids(clients, "clients", num_rows, unique=False)
    return labels, inputs.to_ids(row_ids, "row_ids", num_rows), owners
