"""What every method promises."""

import copy
import functools
import logging

import jax
import numpy as np
import pytest

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.unlearning import guards, methods, protocol
from fedjax_unlearn.unlearning.methods import METHODS
from tests import samples

every_method = pytest.mark.parametrize("name", METHODS)
NAMED = federated.Model(None, lambda p, x: x @ p["w"] + p["b"], federated.squared_error)
FROZEN = federated.freeze(NAMED, {"w": np.zeros(6, np.float32), "b": np.float32(0.5)}, "b")
LOGISTIC = federated.freeze(
    NAMED._replace(loss_fn=federated.cross_entropy),
    {"w": np.zeros((6, 3), np.float32), "b": np.full(3, 0.5, np.float32)},
    "b",
)
NEED_CLASSES = ("fedquit",)


@functools.cache
def _trained(has_classes):
    rows = {
        name: tuple(x[:16] for x in samples.rows_of(name, not has_classes)) for name in "abcdefg"
    }
    federation = samples.line_federation(rows, LOGISTIC if has_classes else FROZEN)
    return samples.trained(federation, 5, "full")


@pytest.fixture
def trained(request):
    """With a frozen bias, so that every method is seen to work around frozen parameters."""
    return _trained(request.node.callspec.params.get("name") in NEED_CLASSES)


@pytest.mark.parametrize("refusing", NEED_CLASSES)
def test_it_refuses_regression_by_name(trained, refusing):
    with pytest.raises(InputError, match=f"method={refusing}` needs classes"):
        unlearning.forget(*trained, "a", refusing)


@every_method
def test_it_changes_no_argument_and_repeats(trained, name):
    federation, state, history = trained
    before = copy.deepcopy((jax.device_get(state), list(history)))
    one, other = (unlearning.forget(*trained, "a", name) for _ in range(2))
    np.testing.assert_equal((jax.device_get(state), list(history)), before)
    assert len(federation.ids) == 7 and not history.requests and federation.guards is None
    assert trees.same_bits(one.state, other.state) and one.state.params["b"] is None


@every_method
def test_requests_and_rounds_follow_each_other(trained, name):
    now = trained
    for leaver in "ab":
        removal = unlearning.forget(*now, leaver, name)
        now = removal.federation, *removal.federation.train(removal.state, 2, removal.history)
    federation, state, history = now
    assert federation.ids == tuple("cdefg") and state.round == history.stop == 9
    seen = {word for record in history for word in record.cohort.tolist()}
    assert seen == set(map(hashing.hash_of, "cdefg")) and trees.is_finite(state)
    assert (removal.estimated_error is None) == (
        name not in ("auto", "coupled", "secant", "retrain")
    )


@every_method
def test_a_second_request_of_the_same_shapes_compiles_nothing(trained, name, caplog):
    unlearning.forget(*trained, "a", name)
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        unlearning.forget(*trained, "b", name)
    assert [line for line in caplog.messages if "tracing" in line or "Compiling" in line] == []


@every_method
def test_its_factory_is_public_and_carries_its_settings(name):
    method = getattr(unlearning, "add_noise" if name == "noise" else name)()
    assert method.name == name and method.settings == methods.build(name, {}).settings


def test_a_factory_computes_with_the_numbers_that_it_records():
    @protocol.factory
    def thirds(first, second):
        return unlearning.Method(lambda state, request: (first / 3, second / 3))

    method = thirds(np.float32(1), second=np.float32(2))
    assert method.settings == {"thirds_first": 1, "thirds_second": 2}
    assert [float(one) for one in method.remove_fn(None, None)] == [1 / 3, 2 / 3]


@pytest.mark.parametrize("guard", guards.GUARDS)
def test_a_guard_changes_later_rounds_until_it_expires(trained, guard):
    removal = unlearning.forget(*trained, "a", "fedrecovery", guard=guard, guard_rounds=1)
    free, state = removal.federation.replace(guards=None), removal.state
    first, second = (one.after for one in removal.federation.rounds(state, 7))
    assert trees.same_bits(first, free.train(state, 1)[0]) == (guard == "none")
    assert trees.same_bits(second, free.train(first, 1)[0])


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda f, s, h: (f, s, h, ["z"]), "'z' is not in this federation"),
        (lambda f, s, h: (f, s, h, []), "Name what to forget"),
        (lambda f, s, h: (f, s, h, f.ids), "no client"),
        (lambda f, s, h: (f, s, h, {"a": [99]}), "Client 'a' has .* examples"),
        (lambda f, s, h: (f, f.init(0), h, "a"), "0 rounds, and the history ends after 5"),
        (lambda f, s, h: (f.without("b"), s, h, "a", "coupled"), "federation lacks"),
        (lambda f, s, h: (f, *f.train(s, 1), "a", "coupled"), "rounds 1 to 5.*not kept"),
        (lambda f, s, h: (f, s, h, "a", unlearning.coupled), "call the factory"),
    ],
)
def test_bad_requests_are_named(trained, change, match):
    with pytest.raises(InputError, match=match):
        unlearning.forget(*change(*trained))
