import numpy as np
import pytest

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import partitions

LABELS = np.arange(1000) % 10


@pytest.mark.parametrize(
    ("scheme", "fewest", "most"), [("iid", 9, 10), ("dirichlet:0.01", 1, 3), ("classes:2", 2, 2)]
)
def test_every_row_has_one_client_and_every_client_a_row(scheme, fewest, most):
    owners = partitions.partition(scheme, LABELS, 20, seed=0)
    assert list(owners) == [str(client) for client in range(20)]
    assert sorted(np.concatenate(list(owners.values()))) == list(range(1000))
    assert fewest <= np.mean([len(set(LABELS[rows])) for rows in owners.values()]) <= most


@pytest.mark.parametrize("scheme", ["dirichlet:0", "dirichlet", "classes:11", "classes:1", "zipf"])
def test_bad_schemes(scheme):
    with pytest.raises(InputError, match=f"--partition={scheme}"):
        partitions.partition(scheme, LABELS, 5, seed=0)


def test_striking_a_row_moves_at_most_one_other_out_of_or_into_the_test_set():
    rows, words = np.arange(50), hashing.random_words(50, "key")
    before = partitions.split_rows(rows, words, 0.2, 0.1)
    assert [len(part) for part in before] == [35, 10, 5]
    for struck in rows:
        after = partitions.split_rows(rows[rows != struck], words[rows != struck], 0.2, 0.1)
        assert len((set(before.test) ^ set(after.test)) - {struck}) <= 1
