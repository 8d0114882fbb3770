"""The saved forest: its format lasts, saving is atomic, and damage is refused."""

import copy
import hashlib
import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.forest import DareForestClassifier

# Written once by `fit_fixture().save(FIXTURE)`. Every later release must open it.
FIXTURE = Path(__file__).with_name("format_1.forest")
X = pd.DataFrame(
    {
        "size": [None if at % 7 == 0 else at * 1.5 % 11 for at in range(40)],
        "open": [at % 3 == 0 for at in range(40)],
        "kind": ["abcde"[at % 5] for at in range(40)],
    }
)
Y = [("low", "mid", "high")[at * at % 7 % 3] for at in range(40)]


def fit_fixture():
    forest = DareForestClassifier(3, max_depth=4, random_depth=1, row_fraction=0.8, random_state=1)
    ids = [at if at % 2 else f"r{at}" for at in range(40)]
    return forest.fit(X, Y, ids, clients=[f"c{at % 4}" for at in range(40)])


def rewritten(folder, name, change_fn):
    """The fixture with one member changed, and sound checksums."""
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(folder / "forest", "w") as new:
        for member in old.namelist():
            content = old.read(member)
            new.writestr(member, change_fn(content) if member == name else content)
    return folder / "forest"


def test_format_1_opens_and_still_equals_a_fresh_fit():
    saved, fresh = DareForestClassifier.load(FIXTURE), fit_fixture()
    assert fresh.fingerprint() == hashlib.sha256(FIXTURE.read_bytes()).hexdigest()
    assert saved.get_params() == fresh.get_params()
    np.testing.assert_array_equal(saved.predict_proba(X), fresh.predict_proba(X))
    assert saved.delete_clients(["c1"]).fingerprint() == saved.refit().fingerprint()


def test_a_failed_save_keeps_the_older_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    path = tmp_path / "forest"
    path.write_bytes(b"older")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit_fixture().save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"older", [path])


def test_a_save_deletes_what_a_killed_save_has_left(tmp_path):
    (tmp_path / ".f[1].0123abcd.partial").write_bytes(b"rows that are deleted by now")
    fit_fixture().save(tmp_path / "f[1]")
    assert [path.name for path in tmp_path.iterdir()] == ["f[1]"]


def test_saving_goes_through_a_link_and_keeps_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    fit_fixture().save(link)
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (FIXTURE.read_bytes(), 0o600)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    def newer(content):
        return json.dumps(json.loads(content) | {"version": 2})

    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        DareForestClassifier.load(rewritten(tmp_path, "forest.json", newer))


def test_pickled_arrays_are_refused(tmp_path):
    buffer = io.BytesIO()
    np.save(buffer, np.array(["high", "low", "mid"], object))
    with pytest.raises(InputError, match="allow_pickle"):
        DareForestClassifier.load(rewritten(tmp_path, "classes.npy", lambda _: buffer.getvalue()))


@pytest.mark.parametrize("length", [0, 100, -1])
def test_a_cut_file_is_refused(tmp_path, length):
    (tmp_path / "forest").write_bytes(FIXTURE.read_bytes()[:length])
    with pytest.raises(InputError, match="damaged"):
        DareForestClassifier.load(tmp_path / "forest")


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.sampled_from(["kinds", "bits", "values", "labels", "tree_sizes", "splits"]),
    st.integers(0, 10**4),
    st.integers(0, 255),
)
def test_a_changed_array_is_refused_or_is_still_safe_to_use(tmp_path_factory, name, at, byte):
    def change(content):
        place = 128 + at % (len(content) - 128)  # After the array's own header.
        return content[:place] + bytes([byte]) + content[place + 1 :]

    try:
        forest = DareForestClassifier.load(
            rewritten(tmp_path_factory.getbasetemp(), f"{name}.npy", change)
        )
    except InputError as error:
        assert "damaged" in str(error)
    else:
        x = pd.DataFrame(np.zeros((1, 3)), columns=X.columns)
        assert forest.delete_clients(["c0"]).predict_proba(x).sum() == pytest.approx(1)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(0, 3), st.binary(max_size=3))
def test_damage_in_transit_is_refused_or_is_harmless(tmp_path_factory, at, length, junk):
    content, path = FIXTURE.read_bytes(), tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:at] + junk + content[at + length :])
    try:
        forest = DareForestClassifier.load(path, n_jobs=1)
    except InputError as error:
        assert "damaged" in str(error)
    else:
        assert forest.fingerprint() == hashlib.sha256(content).hexdigest()


def test_a_forest_that_was_pickled_without_later_attributes_still_works():
    forest = DareForestClassifier(2).fit([[1], [2], [9]], list("aab"))
    expected = copy.deepcopy(forest).delete([1]).fingerprint()
    del forest._layout, forest._unclear_ids
    assert copy.deepcopy(forest).delete([1]).fingerprint() == expected
