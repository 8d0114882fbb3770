"""A label that may mean something else is refused, and a flag says what it means."""

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import kinds
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.kinds.encoder import Fitting
from fedjax_unlearn.tables import labels


def fit(data, task=None, is_strict=True, **columns):
    dataset = kinds.load(data, columns=Columns(task=task, **columns))
    rows = np.arange(len(dataset.train.labels))
    return kinds.named(dataset.kind).fit(dataset, rows, Fitting(task=task, is_strict=is_strict))


def fit_labels(cells, **options):
    frame = pd.DataFrame({"size": np.arange(len(cells)), "y": list(cells)})
    return fit(frame, label_column="y", **options)


@pytest.mark.parametrize(
    ("cells", "match"),
    [
        ([-1, 0, 1, 2], "label -1, which often marks a row without a label"),
        ([-100, 0, 1], "label -100"),
        ([1, 2, 3, 99], "label 99"),
        (["cat", "dog", "-1"], "label -1"),
        (["cat", "Unlabeled"], "label Unlabeled"),
        (["cat", "#VALUE!"], "label #VALUE!"),
        ([["joy"], ["joy", "fear"]], "lists of labels"),
        (["joy", "fear", "joy|fear"], "lists of labels"),
        (["yes", "no", "Yes"], "'Yes', 'yes', which differ only in letter case"),
        ([">50K", ">50K.", "<=50K"], "full stop"),
    ],
)
def test_doubtful_classes_are_refused_unless_they_are_called_categories(cells, match):
    with pytest.raises(InputError, match=f"{match}.*--category_columns"):
        fit_labels(cells)
    assert len(fit_labels(cells, category_columns=("y",)).classes) == len(cells)
    # It is too late to correct a cell when a run is fitted again.
    assert len(fit_labels(cells, is_strict=False).classes) == len(cells)


@pytest.mark.parametrize(
    "cells",
    [
        [-1, 1],
        [-1, 0, 1],
        [-2, -1, 0, 1, 2],
        ["[0-10]", "[10-20)", "(20, 30]"],
        ["Smith, Jo", "Smith"],
        list("0123456789abcdefghijklABCDEFGHIJKL"),
    ],
)
def test_ordinary_classes_are_taken(cells):
    assert set(fit_labels(cells).classes) == set(map(str, cells))


def test_a_class_that_may_be_no_label_gets_a_warning():
    assert "'-1' is a class" in labels.doubts([-1, 0, 1])[0]
    assert not labels.doubts([-1, 1])


@pytest.mark.parametrize(
    ("cells", "match"),
    [
        (range(62), "--task=classification or"),
        (range(1, 101), "--task=classification or"),
        ([-999, 0.5, 1.5, 2.5], "label -999"),
        (["1", "2", "3", "1,2", "2,3"], "lists of labels"),
    ],
)
def test_doubtful_quantities_need_a_task(cells, match):
    with pytest.raises(InputError, match=f"{match}.*--task=regression"):
        fit_labels(cells)
    assert fit_labels(cells, task="regression").classes is None


def test_many_numbers_are_classes_if_so_called_and_ages_are_quantities():
    assert fit_labels(range(62), task="classification").classes == tuple(map(str, range(62)))
    assert fit_labels(range(18, 90)).classes is None


def test_arrays_and_ratings_have_no_placeholder_either():
    with pytest.raises(InputError, match="without a label"):
        fit({"x": np.eye(4), "y": [-1, 0, 1, 2]})
    with pytest.raises(InputError, match="without a label"):
        fit(pd.DataFrame({"user": "u", "item": list("abc"), "rating": [-1, 7, 10]}))


def test_rows_that_a_column_marks_as_test_rows_are_not_trained_on_unasked():
    frame = pd.DataFrame({"Split": ["train", "test"], "size": [1, 2], "y": ["a", "b"]})
    with pytest.raises(InputError, match=r"'Split' marks some rows as held out"):
        fit(frame, label_column="y")
    assert fit(frame, label_column="y", ignore_columns=("split",)).input_shape == (1,)
