"""One request to a recorder: the simulator's `remove`, on clients that train elsewhere."""

import dataclasses
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn import ogd
from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.bridge.history import RecordedHistory
from fedjax_unlearn.bridge.layout import Arrays
from fedjax_unlearn.bridge.replies import Callers
from fedjax_unlearn.federated import Federation, Model, ServerState
from fedjax_unlearn.unlearning import Method, Policy, Request, auto, methods, removal, secant
from fedjax_unlearn.unlearning.forget import remove
from fedjax_unlearn.unlearning.forget_set import ForgetSet

# A repeated round counts as the same if its updates differ by at most this share of the shares,
# which are themselves stored to 8 bits.
_PAIRED = 2**-7
# Without pairing, the misses hold the clients' own noise, which any two trainings differ by.
_UNPAIRED_TOLERANCE = 2.0


@dataclasses.dataclass(frozen=True)
class Cost(Mapping[str, float]):
    """What a request took, by attribute or by key.

    Attributes:
        seconds: The time of the whole request.
        rounds: The rounds that the clients trained, with checks and abandoned tries.
        example_gradients: The sum of the clients' weights over those rounds.
        bytes_sent: The models and updates sent, in float32.
        bytes_stored: The part of the history that was read.
    """

    seconds: float
    rounds: int
    example_gradients: int
    bytes_sent: int
    bytes_stored: int

    def __getitem__(self, key: str) -> float:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


class Removal(NamedTuple):
    """The result of `Recorder.forget`.

    Attributes:
        params: The model without the leavers, from which training goes on.
        method: The method that ran.
        why: How the method was chosen, and whether the rounds could not be paired.
        estimated_error: The method's estimate of its distance from retraining, over the unchanged
            model's distance. It is 0 for a retraining, and `None` if the method has no estimate.
        paired: Whether the clients repeat a recorded round when they are asked to, or `None` if the
            method does not depend on that. If they do not, the result is like a retraining with
            another seed, and `estimated_error` includes the clients' own noise.
        cost: What the request took.
    """

    params: Arrays
    method: Method
    why: str | None
    estimated_error: float | None
    paired: bool | None
    cost: Cost


def serve(
    callers: Callers,
    server: Any,
    state: ServerState,
    history: RecordedHistory,
    leavers: Sequence[str],
    method: Method | Policy,
    options: RemovalConfig,
    was_paired: bool | None,
) -> tuple[removal.Removal, bool | None]:
    """Removes clients, and says whether the rounds were paired.

    Args:
        callers: The retained clients.
        server: The twin of the server.
        state: The recorded state.
        history: The recorded rounds, with the state before round 0.
        leavers: Who goes.
        method: The method, or a policy.
        options: The noise.
        was_paired: What the last check of the pairing found.
    """
    started = time.perf_counter()
    first = {client: round for client, (round, _) in history.cohorts.first().items()}
    initial: Any = history.initial
    model = Model(lambda key: initial.params, None, None)  # type: ignore[arg-type]
    joined = {name: first[hashing.hash_of(name)] for name in callers.ids}
    retained = Federation(model, callers, server_optimizer=server, joined=joined)
    since = min((first[hashing.hash_of(name)] for name in leavers), default=0)
    pairing = _Pairing(callers, history, was_paired)
    forget_set = ForgetSet(tuple(leavers), since, retained, None, None)
    done = remove(forget_set, state, history, pairing.watching(method), options)
    cost = {key: value + pairing.cost.get(key, 0) for key, value in done.cost.items()}
    why = done.why
    if pairing.result is False:
        text = "The rounds could not be paired: the clients did not repeat a recorded round."
        why = " ".join(filter(None, [why, text]))
    cost["seconds"] = time.perf_counter() - started
    return done._replace(cost=cost, why=why), pairing.result


def chosen(method: Method | Policy | str, rounds: int | None) -> Method | Policy:
    """The method for a request.

    Args:
        method: A method, a policy or a name.
        rounds: A fixed budget for `secant`, of which one round checks the pairing.
    """
    if rounds is None:
        return methods.build(method, {})
    if method not in ("auto", "secant") or rounds < 2:
        raise InputError("`rounds` is the budget of the method secant, and must be at least 2.")
    return secant(rounds - 1)


def sparing(method: Method | Policy, directions: np.ndarray) -> Method:
    """Projects a method's correction off some directions, as He's variant of FedRecovery does.

    Args:
        method: A method that corrects the trained model.
        directions: `[count, parameters]`.
    """
    if not isinstance(method, Method) or method.leaves != "corrected":
        raise InputError(
            "`spared` goes with a method that corrects the model, such as fedrecovery."
        )

    def remove_fn(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
        moved, info = method.remove_fn(state, request)
        before = trees.ravel(state.params)
        after = before + projected(directions, trees.ravel(moved.params) - before)
        return moved._replace(params=trees.unravel(after, state.params)), info

    return method._replace(remove_fn=remove_fn)


def projected(directions: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A vector without its part in the span of some directions.

    Args:
        directions: `[count, parameters]`.
        vector: `[parameters]`.
    """
    tx = ogd.project(capacity=len(directions))
    basis = ogd.protect(tx.init(jax.numpy.asarray(vector)), directions)
    return np.asarray(tx.update(jax.numpy.asarray(vector), basis)[0])


def model_hash(vector: np.ndarray) -> str:
    """The SHA-256 of a model, for the ledger.

    Args:
        vector: `[parameters]`.
    """
    return hashlib.sha256(np.ascontiguousarray(vector, "<f4").data).hexdigest()


class _Pairing:
    """Checks, once and only for a method that relies on it, that clients repeat their rounds."""

    def __init__(self, callers: Callers, history: RecordedHistory, before: bool | None) -> None:
        self._callers, self._history, self._before = callers, history, before
        self._is_checked = False
        self.result: bool | None = None
        self.cost: dict[str, float] = {}

    def watching(self, method: Method | Policy) -> Method | Policy:
        """The same method, which checks the pairing before it runs."""
        if isinstance(method, Policy):

            def choose_fn(request: Request, tried: Any) -> Any:
                is_default = method.name == "auto" and method.settings == auto().settings
                lenient = auto(tolerance=_UNPAIRED_TOLERANCE)
                policy = lenient if is_default and self.result is False else method
                choice = policy.choose_fn(request, tried)
                return choice and (self.watching(choice[0]), choice[1])

            return method._replace(choose_fn=choose_fn)

        def remove_fn(state: ServerState, request: Request) -> tuple[ServerState, dict[str, float]]:
            if method.is_ordinary and not self._is_checked:
                self._is_checked, self.result = True, self._check()
            return method.remove_fn(state, request)

        return method._replace(remove_fn=remove_fn)

    def _check(self) -> bool | None:
        """Has the clients repeat the first mark that is still as it was recorded."""
        history, shares = self._history, self._history.shares
        since = max((one.round * (not one.exact) for one in history.requests[-1:]), default=0)
        by_hash = {hashing.hash_of(name): name for name in self._callers.ids}
        for round in shares.marks if shares else ():
            clients = [client for client in history.cohorts.of(round) if client in by_hash]
            if shares and clients and round >= since and round in history.means:
                mean = history.folder.read(history.means[round], np.float32)
                names = [by_hash[client] for client in clients]
                found = self._callers.updates(history.model_at(round), names, round)
                stored = np.array([mean + shares.of(client, round) for client in clients])
                weight = sum(history.cohorts.of(round)[client] for client in clients)
                self.cost = {"rounds": 1, "example_gradients": int(weight)}
                self.cost["bytes_sent"] = 2 * found.nbytes
                allowed = _PAIRED * np.linalg.norm(stored - mean)
                allowed += len(names) ** 0.5 * history.layout.rounding(history.model_at(round))
                return bool(np.linalg.norm(found - stored) <= allowed)
        return self._before
