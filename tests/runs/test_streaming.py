"""Streamed cohorts, several rounds in a dispatch and bfloat16, beside the plain way."""

import mmap

import jax
import numpy as np
import pytest

from fedjax_unlearn import federated
from fedjax_unlearn.data import arrays
from fedjax_unlearn.federated.feed import Feed
from tests import samples


def assert_close(one, other, atol):
    for path, leaf in one.export().items():
        np.testing.assert_allclose(leaf, other.export()[path], atol=atol)


@pytest.mark.parametrize(
    "options",
    [
        {"clients_per_round": 3, "chunk_size": 2},
        pytest.param({"selection": "flrd", "clients_per_round": 4}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_streaming_from_a_memory_map_changes_only_rounding(tmp_path, monkeypatch, options):
    data = samples.save_clients(tmp_path / "data.npz", "abcdef")
    options = options | {"validation_fraction": 0.2}
    plain = samples.train(tmp_path / "plain", data, **options)
    monkeypatch.setattr(arrays, "MAP_FROM_BYTES", 0)
    assert isinstance(arrays.read_npz(data).train.inputs.base, mmap.mmap)
    streamed = samples.train(tmp_path / "streamed", data, stream=True, **options)
    for run in (plain, streamed):
        run.forget(["a"], "federaser")
        run.train(8)
    assert_close(plain, streamed, atol=1e-6)


def test_each_device_is_sent_only_its_own_clients():
    clients = federated.pack_clients({i: (np.full((9, 2), i), np.zeros(9)) for i in range(8)})
    feed, cohort = Feed(clients, federated.client_mesh(), stream=True), np.int32([5, 2, 7, 3])
    shipment = feed.send(cohort, feed.deal(cohort, 1))
    shards = [np.asarray(one.data) for one in shipment.clients.inputs.inputs.addressable_shards]
    # Padding repeats row 0, of client 0.
    assert [set(shard.ravel().tolist()) - {0} for shard in shards] == [{5, 3}, {2, 7}]


def test_a_cohort_is_sent_again_only_if_it_or_its_layout_has_changed():
    clients = federated.pack_clients({i: (np.full((9, 2), i), np.zeros(9)) for i in range(8)})
    feed, cohort = Feed(clients, federated.client_mesh(), stream=True), np.int32([5, 2, 7, 3])
    slots = feed.deal(cohort, 1)
    first = feed.send(cohort, slots, coarse=True)
    assert feed.send(cohort.copy(), slots.copy(), coarse=True) is first
    swapped = feed.send(cohort, slots[::-1], coarse=True)
    np.testing.assert_array_equal(swapped.rows.reshape(2, -1), first.rows.reshape(2, -1)[::-1])
    assert feed.send(cohort, slots[::-1]) is not swapped


def test_several_rounds_in_a_dispatch_resume_bit_for_bit(run, tmp_path):
    whole = samples.train(tmp_path / "whole", tmp_path / "data.npz", 6, rounds_per_dispatch=4)
    parts = samples.train(tmp_path / "parts", tmp_path / "data.npz", 1, rounds_per_dispatch=4)
    parts.train(6)
    samples.assert_same_model(whole, parts)
    assert_close(whole, run, atol=1e-6)
    assert whole.forget(["a"], "drop")["cost"]  # Its history replays.


def test_bfloat16_steps_keep_a_float32_model(run, tmp_path):
    narrow = samples.train(tmp_path / "narrow", tmp_path / "data.npz", compute_dtype="bfloat16")
    # bfloat16 has eight bits, and the parameters move by about 0.3.
    assert_close(narrow, run, atol=0.02)
    kernel = narrow.export()["Dense_0/kernel"]
    assert (kernel != kernel.astype(jax.numpy.bfloat16)).mean() > 0.9
    assert (kernel != run.export()["Dense_0/kernel"]).any()
