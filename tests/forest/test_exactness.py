"""After any deletions and additions, a forest is the one that a fresh fit gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjax_unlearn.forest import DareForestClassifier, ensemble, fitted

PARAMS = st.fixed_dictionaries(
    {
        "max_depth": st.sampled_from([2, 6, None]),
        "max_thresholds": st.sampled_from([1, 2, 5]),
        "random_depth": st.sampled_from([0, 0, 2, 99]),
        "row_fraction": st.sampled_from([1.0, 1.0, 0.5, 0.05]),
        "max_features": st.sampled_from(["sqrt", 1, None]),
        "criterion": st.sampled_from(["gini", "entropy"]),
        "random_state": st.integers(0, 9),
    }
)


def awkward_rows(rng, size):
    """Ties, duplicate rows, gaps, and values, categories and classes that one row alone has."""

    def rarely(usual, rare, odds):
        return np.where(rng.random(size) < odds, rare, usual)

    x = pd.DataFrame(
        {
            "smooth": rng.normal(size=size),
            "ties": rng.integers(-2, 3, size) * rng.choice([-1.0, 1.0], size),
            "gaps": rarely(rng.integers(0, 9, size), np.nan, 0.3),
            "nearly_bit": rarely(rng.integers(0, 2, size), rng.choice([0.5, np.nan], size), 0.02),
            "nearly_zero": rarely(0, 1, 0.03),
            "bit": rng.random(size) < 0.5,
            "kind": rarely(rng.choice([*"aabcdefg", None], size), "rare", 0.02),
            "nearly_empty": rarely(None, "word", 0.02),
        }
    )
    x = x.iloc[rarely(np.arange(size), 0, 0.1)].reset_index(drop=True)
    signal = np.where(x["smooth"] + x["bit"] + rng.normal(size=size) > 0.5, "yes", "no")
    return x, rarely(signal, rng.choice(["a long label", "other"], size), 0.03)


def trees_of(forest):
    """Every node's split, midpoint and counts. The saved file holds only the splits."""
    own = forest._fitted.ensemble
    orders = enumerate(map(own.node_order, range(forest.n_estimators)))
    fields = ["feature", "value", "above", "missing", "depth"]
    return [
        (own.trees.nodes[tree][order][fields].tolist(), own.trees.counts[tree][order].tolist())
        for tree, order in orders
    ]


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    params=PARAMS,
    seed=st.integers(0, 2**32),
    size=st.sampled_from([6, 40, 150]),
    steps=st.lists(
        st.tuples(st.sampled_from(["add", "delete", "delete", "reload"]), st.integers(1, 12)),
        min_size=1,
        max_size=6,
    ),
    one_by_one=st.booleans(),
    min_cached_rows=st.sampled_from([2, 32]),
)
def test_any_history_equals_a_fresh_fit(
    tmp_path_factory, params, seed, size, steps, one_by_one, min_cached_rows
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.getbasetemp()
    x, y = awkward_rows(rng, size)
    ids = np.array([at if at % 3 else f"0{at}" for at in range(size)], object)
    present = rng.random(size) < 0.7
    present[0] = True

    def rows(at):
        return x.iloc[at], y[at], ids[at], at % 5

    with pytest.MonkeyPatch.context() as patch:
        # Small forests must take the paths of large ones: cached counts, and threads.
        patch.setattr(ensemble, "MIN_CACHED_ROWS", min_cached_rows)
        patch.setattr(ensemble, "_CACHE_BYTES_PER_ROW", 2**30)
        patch.setattr(ensemble, "_WORTH_THREADS", 0)
        forest = DareForestClassifier(5, **params, n_jobs=3).fit(*rows(np.flatnonzero(present)))
        for action, count in steps:
            if action == "reload":
                forest.save(folder / "step.forest")
                forest = DareForestClassifier.load(folder / "step.forest", n_jobs=2)
                continue
            options = (
                np.flatnonzero(present)[1:] if action == "delete" else np.flatnonzero(~present)
            )
            chosen = rng.permutation(options)[:count]
            for batch in chosen[:, None] if one_by_one else [chosen][: len(chosen)]:
                forest.delete(ids[batch]) if action == "delete" else forest.add(*rows(batch))
            present[chosen] = action == "add"

    fresh = DareForestClassifier(5, **params, n_jobs=1)
    fresh.fit(*rows(rng.permutation(np.flatnonzero(present))))
    assert trees_of(forest) == trees_of(fresh)
    np.testing.assert_array_equal(forest.classes_, fresh.classes_, strict=True)
    np.testing.assert_array_equal(forest.predict_proba(x), fresh.predict_proba(x))
    forest.save(folder / "changed.forest")
    fresh.save(folder / "fresh.forest")
    assert (folder / "changed.forest").read_bytes() == (folder / "fresh.forest").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, {"random_depth": 3, "row_fraction": 0.5}])
def test_a_forest_that_grows_tenfold_and_shrinks_stays_exact(params):
    rng = np.random.default_rng(0)
    x = np.hstack([rng.normal(size=(3000, 4)).round(2), rng.random((3000, 70)) < 0.1])
    y = (x[:, 0] + x[:, -1] + rng.normal(size=3000) > 0).astype(int)
    y[:300] = x[:300, 0] > 2  # Its first trees are tiny, so later ones outgrow their arrays.
    forest = DareForestClassifier(4, **params).fit(x[:300], y[:300])
    for batch in [np.arange(300, 2700), *np.arange(2700, 3000)[:, None]]:
        forest.add(x[batch], y[batch], batch)
    assert trees_of(forest) == trees_of(DareForestClassifier(4, **params).fit(x, y))
    for row in range(2500):
        forest.delete(row)
    fresh = DareForestClassifier(4, **params).fit(x[2500:], y[2500:], range(2500, 3000))
    assert trees_of(forest) == trees_of(fresh)


def test_packed_bits_split_as_plain_numbers_do(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = (rng.random((300, 70)) < 0.2).astype(float), rng.integers(0, 3, 300)
    packed = DareForestClassifier(3).fit(x, y)
    monkeypatch.setattr(fitted, "kinds_of", lambda *_: np.ones(70, np.int32))
    assert trees_of(packed) == trees_of(DareForestClassifier(3).fit(x, y))


def test_a_batch_rebuilds_no_row_twice_and_one_row_rebuilds_little():
    x, y = awkward_rows(np.random.default_rng(0), 2000)
    forest = DareForestClassifier(10).fit(x, y)

    def rebuilt_by(ids):
        before = forest._fitted.ensemble.trees.usage["rebuilt_rows"].copy()
        return forest.delete(ids)._fitted.ensemble.trees.usage["rebuilt_rows"] - before

    assert 0 < np.mean([rebuilt_by(row) for row in range(100)]) < 2000 / 10
    assert 0 < rebuilt_by(range(100, 1000)).max() <= 1000


def test_a_deleted_row_leaves_nothing_in_memory_or_on_disk(tmp_path):
    x, y = awkward_rows(np.random.default_rng(0), 200)
    secret = 7654321.125
    x.loc[5, ["smooth", "kind"]], y = (secret, "its own kind"), y.astype(object)
    y[5] = "its own class"
    ids = [f"row-{at}." for at in range(200)]
    forest = DareForestClassifier(10).fit(x, y, ids, [f"owner-{at}." for at in range(200)])
    kind = forest._to_inputs(x)[0][5, 6]
    words = [b"its own class", b"row-5.", b"owner-5.", "its own class".encode("utf-32-le")]
    words += [np.float64(secret).tobytes(), kind.tobytes()]

    def traces():
        forest.save(tmp_path / "forest")
        own = forest._fitted
        arrays = [*own.store.rows, *own.ensemble.trees, own.store.classes]
        places = [(tmp_path / "forest").read_bytes(), pickle.dumps(forest)]
        places += [array.tobytes() for array in arrays]
        return [word for word in words if any(word in place for place in places)]

    assert traces() == words[1:]
    # First with a second row of that class, so that the arrays are wiped and not made anew.
    forest.add(x[:1], ["its own class"], ["twin"], ["twin"]).delete_clients(["owner-5."])
    assert traces() == [words[3]]
    forest.delete("twin")
    assert traces() == []
