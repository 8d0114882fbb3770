"""Shares against each client's stored updates, and their bounds."""

import numpy as np
import optax
import pytest

from fedjax_unlearn import federated
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated import records, shares
from tests import samples

CLIENTS = "abcdef"


@pytest.mark.parametrize("keywords", [{}, {"clients_per_round": 3}])
def test_a_span_holds_each_clients_weighted_mean_share(keywords, monkeypatch):
    monkeypatch.setattr(shares, "_MOST_SEGMENTS", 8)
    federation = samples.line_federation(CLIENTS, client_optimizer=optax.sgd(0.01), **keywords)
    _, state, history = samples.trained(federation, 70)
    _, same, full = samples.trained(federation, 70, "full")
    np.testing.assert_array_equal(state.params, same.params)
    assert full.shares is None and all(record.updates is None for record in history)
    assert history.shares.marks == [7, 15, 23, 31, 39, 47, 63]
    for span in history.shares.spans:
        sums = {}
        for record in full.read(range(span.start, span.stop)):
            updates = np.float64(records.as_matrix(record))
            mean = np.average(updates, 0, record.weights)
            for client, weight, own in zip(record.cohort, record.weights, updates, strict=True):
                sums[client] = sums.get(client, 0) + weight * np.append(own - mean, 1)
        assert span.shares.keys() == sums.keys()
        for client, total in sums.items():
            found = np.float64(span.shares[client].mean)
            # bfloat16 has 8 bits, and a span is rounded again each time that it merges.
            np.testing.assert_allclose(found, total[:-1] / total[-1], atol=2**-6 * abs(found).max())


def test_their_size_stops_growing_and_does_not_depend_on_where_training_paused():
    federation = samples.line_federation(CLIENTS)
    _, state, history = samples.trained(federation, 256)
    assert len(history.shares.spans) == 128
    _, longer = federation.train(state, 768, history)
    assert longer.shares_nbytes == history.shares_nbytes

    _, state, paused = samples.trained(federation, 130)
    _, paused = federation.train(state, 126, paused)
    for one, other in zip(paused.shares.spans, history.shares.spans, strict=True):
        assert [x.mean.tobytes() for x in one.shares.values()] == [
            x.mean.tobytes() for x in other.shares.values()
        ]


def test_by_default_they_are_kept_for_up_to_100_clients_within_a_gibibyte():
    assert shares.num_segments(100, 10**5, False) == 8
    assert shares.num_segments(101, 10, False) == shares.num_segments(10, 10**7, False) == 0
    assert shares.num_segments(101, 10**7, True) == 8


def test_private_training_never_keeps_them():
    federation = samples.line_federation(CLIENTS, clip_norm=1.0, noise_multiplier=1.0)
    assert samples.trained(federation, 1)[2].shares is None
    with pytest.raises(InputError, match="does not go with private training"):
        federation.train(federation.init(0), 1, federated.History(keep_shares=True))
