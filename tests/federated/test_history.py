"""One contract for the history in memory and the one on disk."""

import jax
import numpy as np
import pytest

from fedjax_unlearn import federated
from fedjax_unlearn.federated.history import PastRequest
from fedjax_unlearn.runs.storage import history as on_disk
from fedjax_unlearn.runs.storage.shares import ShareFiles
from fedjax_unlearn.runs.storage.store import Store
from tests import samples


@pytest.fixture(scope="module", params=["replay", "full"])
def trained(request):
    return samples.trained(samples.line_federation("abcde", clients_per_round=3), 8, request.param)


@pytest.fixture(params=["memory", "disk"])
def history(request, trained, tmp_path, monkeypatch):
    """The eight rounds. On disk they take three chunks."""
    federation, _, rounds = trained
    if request.param == "memory":
        return rounds
    monkeypatch.setattr(on_disk, "_CHUNK_ROUNDS", 3)
    store = Store(tmp_path)
    empty = on_disk.StoredHistory(
        rounds.kind,
        store=store,
        share_files=ShareFiles(store),
        initial_fn=lambda: federation.init(0),
    )
    return federation.train(federation.init(0), 8, empty)[1]


def assert_holds(history, expected):
    np.testing.assert_equal(*(jax.tree.leaves(list(one)) for one in (history, expected)))


def test_it_is_read_in_order_any_number_of_times_and_reading_writes_nothing(
    history, trained, tmp_path
):
    before = samples.contents(tmp_path)
    assert_holds(history, trained[2])
    assert [one.round for one in history.read({6, 1, 99})] == [1, 6]
    assert [one.round for one in history] == list(range(8))
    assert samples.contents(tmp_path) == before and history.nbytes > 8 * 2 * 7 * 4


@pytest.mark.parametrize("replaced", [[], [0], [2, 3], [1, 7], list(range(8))])
def test_a_draft_replaces_and_appends_and_leaves_the_original(history, trained, replaced):
    expected, draft = list(trained[2]), history.draft()
    expected.append(expected[-1]._replace(round=8))
    for round in [*replaced, 8]:
        expected[round] = expected[round]._replace(params=np.float32(np.ones(7)), estimated=True)
        draft.put(expected[round])
    new = draft.done(9, PastRequest(8, 0, False, False, True))
    assert_holds(new, expected)
    assert (new.stop, new.optimizer_resets) == (9, {8})
    assert_holds(history, trained[2])
    assert (history.stop, history.requests) == (8, ())


def test_a_cleared_history_has_only_what_is_put(history, trained):
    some, draft = list(trained[2])[::3], history.cleared().draft()
    for record in some:
        draft.put(record)
    assert_holds(draft.done(8), some)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="'all'; use one of"):
        federated.History("all")
