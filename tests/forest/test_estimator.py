"""What a forest learns, how it fits into scikit-learn, and what it refuses."""

import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fedjax_unlearn.forest import DareForestClassifier
from fedjax_unlearn.forest.kernels import updating

X = np.array([[1, 0], [2, 1], [3, 0], [7.25, 1], [10, 0], [11, 1], [12, 0]])
Y = np.array([0, 0, 0, 0, 1, 1, 1])


@parametrize_with_checks([DareForestClassifier(5, n_jobs=1)])
@pytest.mark.slow
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_it_is_as_accurate_as_scikit_learn_on_ten_classes():
    x, y = load_digits(return_X_y=True)
    ours, theirs = (
        forest.fit(x[::2], y[::2]).score(x[1::2], y[1::2])
        for forest in (DareForestClassifier(), RandomForestClassifier(50, random_state=0))
    )
    assert ours > theirs - 0.012  # Two standard errors on 898 rows.


def test_pipelines_and_searches():
    pipeline = make_pipeline(StandardScaler(), DareForestClassifier(5))
    x = np.random.default_rng(0).normal(size=(200, 2))
    search = GridSearchCV(pipeline, {"dareforestclassifier__max_depth": [1, 8]}, cv=2)
    assert search.fit(x, x[:, 0] * x[:, 1] > 0).best_estimator_[-1].max_depth == 8


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize("seed", range(5))
def test_with_every_candidate_a_stump_is_the_best_by_brute_force(criterion, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 12, (80, 3)).astype(float), rng.integers(0, 3, 80)
    x[rng.random(x.shape) < 0.2] = np.nan

    def impurity(shares):
        if criterion == "gini":
            return 1 - (shares**2).sum(axis=-1)
        return -(shares * np.log(shares.clip(1e-300))).sum(axis=-1)

    sides = [
        (column <= value) | (np.isnan(column) & gaps_left)
        for column in x.T
        for value in range(12)
        for gaps_left in (False, True)
    ]
    best = min(
        sum(side.mean() * impurity(np.bincount(y[side]) / side.sum()) for side in (left, ~left))
        for left in sides
        if not left.all()
    )
    stump = DareForestClassifier(
        1, max_depth=1, max_thresholds=12, max_features=None, criterion=criterion
    )
    assert impurity(stump.fit(x, y).predict_proba(x)).mean() == pytest.approx(best, abs=1e-12)


def test_a_split_lies_halfway_between_the_rows_that_remain():
    forest = DareForestClassifier(5, max_thresholds=9).fit(X[:, :1], Y)
    assert forest.predict([[8.6], [8.7]]).tolist() == [0, 1]
    assert forest.delete(3).predict([[6.4], [6.6]]).tolist() == [0, 1]
    assert forest.row_ids_.tolist() == [0, 1, 2, 4, 5, 6]


def test_gaps_are_learnt_from_and_unseen_values_go_with_the_most_rows():
    x = pd.DataFrame({"a": [1, 2, 3, None, None], "b": list("ppppq")})
    assert DareForestClassifier(3).fit(x[["a"]], Y[1:6]).score(x[["a"]], Y[1:6]) == 1
    assert DareForestClassifier(3).fit(X[:, :1], Y).predict([[np.nan]]).tolist() == [0]
    forest = DareForestClassifier(20).fit(x[["b"]], Y[:5])
    probabilities = forest.predict_proba(pd.DataFrame({"b": ["p", "q", "new", None]}))
    assert probabilities[:2].tolist() == [[1, 0], [0, 1]]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_categories_count_by_value_and_not_by_code_or_dtype():
    kinds = list("abcabcd")
    forms = kinds, pd.Categorical(kinds), pd.Categorical(kinds, categories=list("zdcba"))
    forests = [DareForestClassifier(5).fit(pd.DataFrame({"kind": one}), Y) for one in forms]
    assert len({forest.fingerprint() for forest in forests}) == 1


def test_random_levels_ignore_labels_and_each_row_has_its_share_of_trees():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2000, 5)), rng.integers(0, 2, (2, 2000))
    forest = DareForestClassifier(40, max_depth=1, random_depth=1, row_fraction=0.1)
    first, second = (forest.fit(x, labels)._fitted.ensemble.splits() for labels in y)
    np.testing.assert_array_equal(first, second)
    sizes = forest._fitted.ensemble.trees.counts[:, 0].sum(axis=1)
    assert abs(sizes.mean() - 200) < 9  # Four standard errors.
    assert len(set(sizes)) > 10


@pytest.mark.parametrize(
    "pair", [("no", "yes"), (False, True), (-1.0, 5.0), (b"a", b"b"), np.array([1, 2], "M8[D]")]
)
def test_labels_of_any_type_survive_saving(pair, tmp_path):
    labels = np.array(pair)[Y]
    DareForestClassifier(3).fit(X, labels).save(tmp_path / "forest")
    loaded = DareForestClassifier.load(tmp_path / "forest")
    np.testing.assert_array_equal(loaded.predict(X), labels, strict=True)


def test_labels_that_are_objects_work_but_are_never_pickled_into_a_file(tmp_path):
    days = [datetime.date(2020, 1, 1 + label) for label in Y]
    forest = DareForestClassifier(3).fit(X, days)
    assert forest.predict(X).tolist() == days
    with pytest.raises(ValueError, match="without pickling"):
        forest.save(tmp_path / "forest")


def test_a_drawn_seed_and_the_fitted_settings_last():
    forest = DareForestClassifier(3, random_state=None).fit(X, Y).set_params(max_depth=1)
    copy = pickle.loads(pickle.dumps(forest))
    assert copy.delete(2).fingerprint() == forest.delete(2).refit().fingerprint()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("delete", [[1, 99]], "no row with id '99'"),
        ("delete", [[-1]], "no row with id '-1'"),
        ("delete", [[1, 6]], "already deleted"),
        ("delete", [[1, 1.0]], "repeated"),
        ("delete", [[1.5]], "fractional"),
        ("delete", [[np.nan]], "fractional"),
        ("delete", [Y == 1], "boolean mask"),
        ("delete", [pd.Series([True, False])], "boolean mask"),
        ("delete", [[0, 1, 0, 0, 0, 0]], "repeated"),
        ("delete", [{1: True, 2: False}], "mapping"),
        ("delete", [bytearray(b"\1")], "flat list"),
        ("delete_clients", [{"a": [0]}], "mapping"),
        ("delete", [[[1, 2]]], "flat list"),
        ("delete", [range(6)], "every row"),
        ("delete_clients", [["a", "z"]], "no rows of client 'z'"),
        ("delete_clients", [["a", "b"]], "every row"),
        ("add", [X[:1], [0], [1], ["a"]], "already has a row with id '1'"),
        ("add", [X[:1], [0], None, ["a"]], "row_ids is required"),
        ("add", [X[:1], [0], [9]], "fitted with clients"),
        ("add", [X[:1], ["yes"], [9], ["a"]], "not like the classes"),
        ("add", [X[:2], [0], [8, 9], ["a", "a"]], "y has 1; the lengths differ"),
        ("add", [X[:2], [0, 1], [9], ["a", "a"]], "row_ids has 1"),
        ("add", [X[:1, :1], [0], [9], ["a"]], "1 features"),
        ("add", [[[1, np.inf]], [0], [9], ["a"]], "infinity in row 0, column 1"),
        ("fit", [X[:2, :1], [0, None]], "missing label"),
        ("fit", [X[:2, :1], [0, "a"]], "cannot be sorted"),
        ("fit", [X[:2, :1], [0, 0.5]], "continuous"),
        ("predict", [[[-np.inf, 0]]], "infinity"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(method, arguments, message):
    forest = DareForestClassifier(3).fit(X, Y, clients=list("aaabbbb")).delete(6)
    before, probabilities = forest.fingerprint(), forest.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        getattr(forest, method)(*arguments)
    assert forest.fingerprint() == before
    np.testing.assert_array_equal(forest.predict_proba(X), probabilities)


def test_columns_must_keep_their_names_and_types():
    x = pd.DataFrame(X, columns=["a", "b"])
    forest = DareForestClassifier(3).fit(x, Y)
    with pytest.raises(ValueError, match="feature names"):
        forest.predict(x[["b", "a"]])
    with pytest.raises(ValueError, match="'b' held numbers"):
        forest.predict(x.assign(b="word"))


@pytest.mark.parametrize(
    "params",
    [
        {"n_estimators": 0},
        {"max_depth": 2.5},
        {"max_thresholds": True},
        {"row_fraction": np.nan},
        {"max_features": "all"},
        {"criterion": "mse"},
        {"random_state": -1},
        {"n_jobs": 0},
    ],
)
def test_bad_settings_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        DareForestClassifier(**params).fit(X, Y)


def test_an_interrupted_update_is_never_mistaken_for_a_finished_one(monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    forest = DareForestClassifier(3).fit(X, Y)
    monkeypatch.setattr(updating, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        forest.delete(0)
    with pytest.raises(RuntimeError, match="interrupted"):
        forest.save(tmp_path / "forest")


@pytest.mark.parametrize(
    "convert_fn",
    [
        sparse.csr_array,
        lambda x: pd.DataFrame(x).astype(object),
        lambda x: pd.DataFrame(x).map(decimal.Decimal),
        lambda x: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
    ],
)
def test_numbers_give_one_forest_however_they_are_held(convert_fn):
    ours, plain = (DareForestClassifier(2).fit(x, Y) for x in (convert_fn(X), X))
    assert ours.fingerprint() == plain.fingerprint()


def test_weights_are_refused_unless_they_are_equal():
    DareForestClassifier(2).fit(X, Y, sample_weight=np.full(len(Y), 2.0))
    with pytest.raises(ValueError, match="no sample_weight"):
        DareForestClassifier(2).fit(X, Y, sample_weight=1 + Y)


@pytest.mark.parametrize("twin", ["007", "7.0", " 7", "+7"])
@pytest.mark.parametrize("method", ["delete", "delete_clients"])
def test_a_number_that_could_be_either_of_two_ids_is_refused(method, twin):
    ids = [7, twin, 70, "a", "b", "c", "d"]
    forest = DareForestClassifier(3).fit(X, Y, ids, ids)
    for number in (7, [7.0], np.array([70, 7]), iter([7])):
        with pytest.raises(ValueError, match="Pass the id as text"):
            getattr(forest, method)(number)
    getattr(forest, method)([70, "7"])
    assert set(forest.row_ids_) == {twin, *"abcd"}


def test_a_position_that_is_another_rows_label_is_refused():
    frame = pd.DataFrame(X, index=[1, 0, 2, 30, 3, 50, 60])
    forest = DareForestClassifier(3).fit(frame, Y, clients=list("abbbbbb"))
    for number in (0, 1, 3):
        with pytest.raises(ValueError, match="another row's index label"):
            forest.delete([number])
    forest.delete([2, 4]).delete([3], are_positions=True).delete_clients("a")
    assert forest.row_ids_.tolist() == [1, 5, 6]
    assert 0 not in forest.fit(frame, Y, frame.index).delete([0]).row_ids_
