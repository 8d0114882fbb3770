import jax
import numpy as np
import pytest

from fedjax_unlearn import federated
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.federated import placement, schedule

batch_positions = jax.jit(schedule.batch_positions, static_argnums=3)


def epoch_order(words, size, epoch):
    steps = -(-size // 8)
    batches = [batch_positions(words, size, epoch * steps + step, 8) for step in range(steps)]
    return np.concatenate([np.asarray(positions)[np.asarray(mask)] for positions, mask in batches])


def cohort_ids(ids, round, size):
    clients = federated.pack_clients({name: (np.zeros((1, 1)), np.zeros(1)) for name in ids})
    cohort = jax.jit(schedule.choose_cohort, static_argnums=3)(clients, np.uint32(0), round, size)
    return set(np.array(sorted(ids))[np.asarray(cohort)].tolist())


@pytest.mark.parametrize("size", [1, 7, 8, 9, 100])
def test_an_epoch_holds_each_example_once(size):
    assert sorted(epoch_order(np.uint32([1, 2]), size, epoch=1)) == list(range(size))


def test_order_depends_on_the_client_and_the_epoch():
    orders = [epoch_order(np.uint32([word, 2]), 50, epoch) for word in (1, 2) for epoch in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4


def test_a_leaver_swaps_only_its_own_seat():
    ids = {str(i) for i in range(1000)}
    before = cohort_ids(ids, 3, 100)
    leaver = min(before)
    after = cohort_ids(ids - {leaver}, 3, 100)
    assert len(after) == 100 and before - after == {leaver}


def test_cohorts_are_uniform():
    ids = [str(i) for i in range(20)]
    slots = [name for round in range(400) for name in cohort_ids(ids, round, 5)]
    counts = np.unique(slots, return_counts=True)[1]
    # Binomial(400, 1/4) has mean 100 and deviation 8.7; this is four deviations.
    assert len(counts) == 20 and np.abs(counts - 100).max() < 35


def test_an_id_is_its_text():
    assert hashing.hash_of(7) == hashing.hash_of("7") != hashing.hash_of("007")


def test_dealing_seats_everyone_once_and_pads_little():
    sizes = np.random.default_rng(0).lognormal(np.log(30), 1, 1000).clip(5, 600).astype(np.int32)
    slots = np.asarray(placement.deal(sizes, chunk_size=8, num_devices=2))
    assert sorted(slots[slots >= 0]) == list(range(1000))
    steps = np.where(slots >= 0, sizes[slots], 0)
    assert 8 * steps.max(-1).sum() < 1.1 * sizes.sum()
