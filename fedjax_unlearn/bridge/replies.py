"""Clients' replies: their checks, their shares, and the backend that asks for them again."""

import contextlib
import hashlib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import files, hashing, trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.bridge.folder import REPLIES
from fedjax_unlearn.bridge.history import RecordedHistory
from fedjax_unlearn.bridge.layout import Arrays, Layout
from fedjax_unlearn.federated import Remote, ServerState
from fedjax_unlearn.federated.round import Recipe
from fedjax_unlearn.federated.shares import Deferred, Share

Replies = Mapping[Any, tuple[Arrays, float] | None]
"""By id, a client's trained model and its weight. A client that failed is missing, or `None`."""

TrainFn = Callable[[list[Any], Arrays, int], Replies]
"""`(ids, params, round) -> replies`, one ordinary round on these clients."""

_TRIES = 3
# A size only counts towards the cost, and the layout of clients holds it in 32 bits.
_MOST_SIZE = 2**21
# So many numbers stay in a core's cache while all the replies are added to them.
_BLOCK = 2**16


class Reply(NamedTuple):
    """One client's `id` as it was given, its `arrays` by path, and its `weight`."""

    id: Any
    arrays: dict[str, np.ndarray]
    weight: float


def checked(replies: Replies, layout: Layout) -> dict[str, Reply]:
    """The replies that carry weight, by their ids as text, in that order.

    Args:
        replies: What the clients gave.
        layout: The model's layout.
    """
    if not isinstance(replies, Mapping):
        raise InputError("The replies must be a dict: {id: (trained_params, num_examples)}.")
    if len(set(map(str, replies))) < len(replies):
        raise InputError("Two clients' ids are the same as text, such as 7 and '7'.")
    found = {}
    for name in sorted(replies, key=str):
        reply = replies[name]
        if reply is None:
            continue
        if not isinstance(reply, tuple | list) or len(reply) != 2 or np.ndim(reply[1]):
            raise InputError(
                f"The reply of client '{name}' must be (trained_params, num_examples)."
            )
        weight = reply[1].item() if hasattr(reply[1], "item") else reply[1]
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"Client '{name}' has the weight {weight!r}; give 0 or more.")
        if weight:
            arrays = layout.checked(reply[0], f"The reply of client '{name}'")
            found[str(name)] = Reply(name, arrays, float(weight))
    return found


def mean_update(replies: Mapping[str, Reply], params: np.ndarray, layout: Layout) -> np.ndarray:
    """`[parameters]`, the replies' weighted mean less the model. It refuses any that is not finite.

    Args:
        replies: From `checked`.
        params: `[parameters]`, the model that the clients started from.
        layout: The model's layout.
    """
    total = sum(reply.weight for reply in replies.values())
    mean = np.zeros_like(params)
    for pieces in zip(*(layout.pieces(reply.arrays) for reply in replies.values()), strict=True):
        place = pieces[0][0]
        for start in range(0, place.stop - place.start, _BLOCK):
            block = slice(start, start + _BLOCK)
            own, before = mean[place][block], params[place][block]
            for (_, piece), reply in zip(pieces, replies.values(), strict=True):
                with np.errstate(invalid="ignore", over="ignore"):
                    update = np.subtract(piece[block], before, dtype=np.float32, casting="unsafe")
                    update *= np.float32(reply.weight / total)
                    own += update
    if not np.isfinite(mean).all():
        for name, reply in replies.items():
            layout.vector(reply.arrays, f"The reply of client '{name}'")
        raise InputError("The replies are too large to average.")
    return mean


def shares_of(
    replies: Mapping[str, Reply], params: np.ndarray, mean: np.ndarray, layout: Layout
) -> Deferred:
    """Each client's share in a round, which is computed when it is written.

    Args:
        replies: From `checked`.
        params: `[parameters]`, the model that the clients started from.
        mean: From `mean_update`.
        layout: The model's layout.
    """
    by_hash = {hashing.hash_of(name): reply for name, reply in replies.items()}

    def share_of(client: int) -> Share:
        share = np.empty(layout.size, jnp.bfloat16)
        for place, piece in layout.pieces(by_hash[client].arrays):
            for start in range(0, len(piece), _BLOCK):
                block = slice(start, start + _BLOCK)
                own = np.subtract(piece[block], params[place][block], dtype="f4", casting="unsafe")
                own -= mean[place][block]
                share[place][block] = own
        return Share(by_hash[client].weight, share)

    return Deferred(by_hash, share_of)


class Callers(Remote):
    """The retained clients, which repeat their recorded rounds through the user's function.

    Each reply is kept on disk until the request is served. A request that is repeated asks for the
    same rounds from the same models, so it finds them there.

    Args:
        train_fn: The user's function.
        ids: By id as text, each retained client's id as it was given.
        history: The recorded rounds.
        initial: The first model's arrays, by path.
    """

    def __init__(
        self,
        train_fn: TrainFn,
        ids: Mapping[str, Any],
        history: RecordedHistory,
        initial: Mapping[str, np.ndarray],
    ) -> None:
        self._user_fn, self._given, self._history, self._initial = train_fn, ids, history, initial
        first = history.cohorts.first()
        sizes = {c: min(math.ceil(first[hashing.hash_of(c)][1]), _MOST_SIZE) for c in ids}
        super().__init__(self._updates, sizes)

    def cohort(self, recipe: Recipe, state: ServerState) -> np.ndarray:
        recorded = self._history.cohorts.of(int(state.round))
        return np.flatnonzero([hashing.hash_of(name) in recorded for name in self.ids])

    def _updates(self, params: PyTree, names: Sequence[str], round: int) -> tuple[PyTree, Any]:
        recorded = self._history.cohorts.of(round)
        weights = [recorded[hashing.hash_of(name)] for name in names]
        return self._history.layout.tree(self.updates(trees.ravel(params), names, round)), weights

    def updates(self, params: np.ndarray, names: Sequence[str], round: int) -> np.ndarray:
        """`[clients, parameters]`, the updates of some clients in one round.

        Args:
            params: `[parameters]`, the model that they start from.
            names: Their ids, as text.
            round: The round's number.
        """
        layout = self._history.layout
        digest = hashlib.sha256(params.tobytes()).hexdigest()[:16]
        folder = self._history.folder.path / REPLIES
        paths = {c: folder / f"{round}-{digest}-{hashing.hash_of(c):016x}.npy" for c in names}
        found = {}
        for name, path in paths.items():
            with contextlib.suppress(OSError, ValueError, EOFError):
                found[name] = np.load(path)
        for _ in range(_TRIES):
            missing = [name for name in names if name not in found]
            if not missing:
                break
            # Each try gets its own arrays, since a client may train them in place.
            sent = layout.arrays(params, self._initial)
            start = layout.vector(sent, "The model")
            replies = checked(self._user_fn([self._given[c] for c in missing], sent, round), layout)
            for name in filter(replies.__contains__, missing):
                what = f"The reply of client '{name}' to round {round}"
                found[name] = layout.vector(replies[name].arrays, what) - start
                with files.replacing(paths[name]) as stream:
                    np.save(stream, found[name])
        silent = [name for name in names if name not in found]
        if silent:
            raise InputError(
                f"Client {name_some(silent)} did not answer round {round} in {_TRIES} tries. "
                "Repeat the request once it is back, which resumes here, or name it as a leaver."
            )
        return np.array([found[name] for name in names], np.float32).reshape(-1, layout.size)
