"""`Recorder`: keeps the history of somebody else's training loop, and removes its clients."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import files, hashing, trees
from fedjax_unlearn._internal.errors import InputError, as_list, in_order, name_some, require_among
from fedjax_unlearn._internal.options import RemovalConfig, take_options
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.audit.receipts import now
from fedjax_unlearn.bridge import receipts, replies, requests
from fedjax_unlearn.bridge.folder import Folder, Manifest
from fedjax_unlearn.bridge.history import RecordedHistory, write_vector
from fedjax_unlearn.bridge.layout import Arrays, Layout
from fedjax_unlearn.bridge.replies import Replies, TrainFn
from fedjax_unlearn.bridge.requests import Cost, Removal
from fedjax_unlearn.bridge.server import Server, read_named, write_named
from fedjax_unlearn.federated import ServerState
from fedjax_unlearn.unlearning import Method, Policy, tracing


class Recorder:
    """Records the rounds of any FedAvg loop in a folder, so that its clients can be removed later.

    A model is an array, or nested dicts, lists and tuples of arrays, from NumPy, PyTorch or JAX. It
    comes back in the same structure, as NumPy arrays of the same types. A call that raises
    `InputError` has changed nothing, and a server that is killed loses no recorded round.

    Args:
        folder: Where the history is kept. It is opened if it exists.
        server_optimizer: The optax twin of a server that is not FedAvg. It gets the negated mean
            update as its gradient, as a dict by path. Every round is then kept.

    Examples:
        >>> import tempfile
        >>> goals = {"a": 1.0, "b": 2.0, "c": 9.0}
        >>> def train(ids, params, round):
        ...     return {name: (params + (goals[name] - params) / 20, 1) for name in ids}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     recorder, params = Recorder(folder), np.zeros(1)
        ...     for round in range(100):
        ...         replies = train(goals, params, round)
        ...         after = np.mean([own for own, _ in replies.values()], 0)
        ...         recorder.record(params, replies, after)
        ...         params = after
        ...     removal = recorder.forget(["c"], train)
        >>> params.round(1).tolist(), removal.params.round(1).tolist(), removal.cost.rounds
        ([4.0], [1.5], 21)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        server_optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self._folder = Folder(files.local_path(folder, "folder"))
        self._twin = server_optimizer
        self._server: Server | None = None
        with self._folder.writing() as manifest:
            if manifest:
                self._server_of(_layout(manifest)).require_same(manifest["server"])

    @property
    def rounds(self) -> int:
        """The number of rounds recorded."""
        return self._folder.manifest().get("round", 0)

    @property
    def clients(self) -> list[str]:
        """The ids of the clients that have trained and have not been forgotten, as text."""
        return in_order(map(str, self._folder.manifest().get("clients", ())))

    @property
    def forgotten(self) -> list[str]:
        """The ids of the leavers so far, as text."""
        return receipts.forgotten(self._folder.manifest())

    @property
    def params(self) -> Arrays:
        """The model after the last round or request, to resume from; `None` before any round."""
        manifest = self._folder.manifest()
        return self._arrays(manifest, self._vector(manifest)) if manifest else None

    @property
    def opt_state(self) -> PyTree:
        """The state of `server_optimizer`, which a server must take over after a request.

        The server's own state still holds the leavers. It is `None` under FedAvg.
        """
        manifest = self._folder.manifest()
        if not manifest or self._twin is None:
            return None
        return self._state(manifest).opt_state.inner_states["trained"].inner_state  # type: ignore[union-attr]

    @property
    def notes(self) -> dict[str, Any]:
        """What `record` was last given as `notes`."""
        return self._folder.manifest().get("notes", {})

    def record(
        self, params: Arrays, replies: Replies, after: Arrays, notes: dict[str, Any] | None = None
    ) -> None:
        """Records the next round. It refuses if `after` is not what the server would make.

        Args:
            params: The model that the clients were sent: the last `after`, or a removal's `params`.
            replies: `{id: (trained_params, num_examples)}` of the clients that the server averaged.
            after: The model that the server made.
            notes: Any JSON to keep with the recording, in place of the earlier notes.
        """
        with self._folder.writing(may_defer=True) as manifest:
            manifest = self._recorded(manifest, params, replies, after)
            self._folder.commit(manifest if notes is None else manifest | {"notes": notes})
            self._folder.drop_replies()

    def forget(
        self,
        leavers: Iterable[Any],
        train: TrainFn,
        method: Method | Policy | str = "auto",
        *,
        rounds: int | None = None,
        spared: Sequence[Arrays] = (),
        guard: Sequence[Arrays] | str | None = None,
        **options: Any,
    ) -> Removal:
        """Removes clients from the recorded model. A leaver is never asked for anything.

        A retained client that does not answer is asked twice more, and then named in an error. A
        request that was cut short resumes when it is repeated.

        Args:
            leavers: The ids of the clients that go.
            train: `(ids, params, round) -> {id: (trained_params, num_examples)}`, one ordinary
                round. It should key its randomness by the client and the round.
            method: `auto` tries `secant`, and retrains if that looks poor. `retrain`,
                `fedrecovery`, `finetune` and `drop` also work.
            rounds: A fixed budget for `secant`, which is then never followed by a retraining.
            spared: Gradients on retained examples, which `fedrecovery`'s correction is projected
                off, as in He's variant.
            guard: Gradients on the leavers' examples, or `"direction"` for the removal's own. Later
                steps must pass through `guarded`, which projects them off these.
            **options: The noise: `noise_scale`, or `epsilon` with `beta` and `distance_bound`.
        """
        config = take_options(RemovalConfig, options)
        if options:
            raise InputError(f"forget has no option {name_some(options)}.")
        chosen = requests.chosen(method, rounds)
        if isinstance(chosen, Method):
            chosen = chosen._replace(guard="none")
        with self._folder.writing() as manifest:
            names = _leavers(manifest, leavers)
            layout = _layout(manifest)
            if len(spared):
                chosen = requests.sparing(chosen, _directions(layout, spared, "spared"))
            if guard is not None and guard != "direction":
                guard = _directions(layout, guard, "guard")  # type: ignore[assignment]
            return self._served(manifest, names, train, chosen, config, guard)

    def guarded(self, params: Arrays, after: Arrays) -> Arrays:
        """The server's new model, with its step projected off the guards of earlier requests.

        Args:
            params: The model before the round.
            after: The model that the server made.
        """
        manifest = self._folder.manifest()
        if not manifest.get("guard"):
            return after
        layout = _layout(manifest)
        start = layout.vector(params, "`params`")
        step = requests.projected(self._guard(manifest), layout.vector(after, "`after`") - start)
        return self._arrays(manifest, start + step)

    def trace(self, gradient_fn: Callable[[Arrays], Arrays]) -> tracing.Ranking:
        """Ranks the clients by their blame for some mistakes of the model, as `unlearning.trace`.

        Args:
            gradient_fn: `params -> gradient`, in the model's structure, of the wrong logit minus
                the right logit, summed over the bad inputs. It is zero for buffers.
        """
        self._folder.wait()
        manifest = self._folder.manifest()
        if not manifest.get("shares"):
            raise InputError("Tracing needs recorded rounds, and this folder has none.")
        layout, initial = _layout(manifest), read_named(self._folder, manifest["initial"])
        history = RecordedHistory.of(self._folder, manifest, layout)

        def flat_gradient(record: Any) -> np.ndarray:
            params = layout.arrays(trees.ravel(record.params), initial)
            return layout.vector(gradient_fn(params), "The gradient")

        ids = self.clients
        return tracing.ranked(ids, list(tracing.from_shares(history, ids, flat_gradient)))

    def receipt(self, client: object = None) -> dict[str, Any]:
        """The record of each request, with what in the folder still derives from its clients.

        Args:
            client: Makes it the receipt of this one, which names no other.
        """
        self._folder.wait()
        return receipts.receipt(self._folder, client)

    def purge(self, **options: bool) -> dict[str, Any]:
        """Deletes what derives from forgotten clients, but for the model and the ledger.

        Args:
            **options: `keep_history`, `drop_guard` and `dry_run`, as for the `purge` command.
        """
        return receipts.purge(self._folder, **options)

    def _recorded(self, manifest: Manifest, params: Arrays, given: Replies, after: Arrays) -> Any:
        """Checks a round, writes its files, and gives the manifest that names them."""
        folder, is_new = self._folder, not manifest
        layout = Layout.of(params) if is_new else _layout(manifest)
        start = layout.vector(params, "`params`")
        if not is_new:
            _require_resumed(layout, start, self._vector(manifest), manifest["round"])
        found = replies.checked(given, layout)
        back = found.keys() & set(receipts.forgotten(manifest))
        if back:
            raise InputError(
                f"Client {name_some(sorted(back))} has been forgotten, and this round would bring "
                "it back. Leave it out of the cohort."
            )
        mean = replies.mean_update(found, start, layout)
        end = layout.vector(after, "`after`")
        server = self._server_of(layout)
        state = server.state(folder, manifest.get("opt_state"), start)
        move, state = server.step(start, mean, state)
        if manifest.get("guard"):
            move = requests.projected(self._guard(manifest), move)
        server.require_step(start, mean, move, end)

        if is_new:
            manifest = _EMPTY | {"layout": layout.skeleton, "server": server.signature}
            manifest["initial"] = write_named(folder, "initial", layout.checked(params, "`params`"))
            manifest["model"] = write_vector(folder, "model", start)
        model = write_vector(folder, "model", end)
        del end
        old, round = RecordedHistory.of(folder, manifest, layout), manifest["round"]
        weights = {hashing.hash_of(name): reply.weight for name, reply in found.items()}
        new = dataclasses.replace(old, stop=round + 1, cohorts=old.cohorts.extended(round, weights))
        assert old.shares is not None
        own = replies.shares_of(found, start, mean, layout)
        new = dataclasses.replace(new, shares=old.shares.extended(round, own, new.num_segments))
        if round in new.kept(new.stop)[1]:
            means = {**old.means, round: write_vector(folder, "mean", mean)}
            new = dataclasses.replace(new, means=means)
        known = set(map(str, manifest["clients"]))
        joiners = [_as_json(reply.id) for name, reply in found.items() if name not in known]
        dtypes = {path: leaf.dtype.name for path, leaf in layout.checked(after, "`after`").items()}
        changes = {"clients": manifest["clients"] + joiners, "dtypes": dtypes}
        if new.cohorts is not old.cohorts:
            changes["cohorts"] = folder.write("cohorts", 1, lambda _: new.cohorts.entries)
        return manifest | new.saved(model) | changes | self._saved_state(state)

    def _served(
        self,
        manifest: Manifest,
        leavers: list[str],
        train: TrainFn,
        method: Method | Policy,
        options: RemovalConfig,
        guard: Any,
    ) -> Removal:
        """Serves a request, and commits it with its entry in the ledger."""
        folder, layout = self._folder, _layout(manifest)
        server, state = self._server_of(layout), self._state(manifest)
        initial = read_named(folder, manifest["initial"])
        first = layout.vector(initial, "The first model")
        start = _state_of(layout.tree(first), server.state(folder, None, first), 0)
        history = dataclasses.replace(RecordedHistory.of(folder, manifest, layout), initial=start)
        retained = {str(name): name for name in manifest["clients"] if str(name) not in leavers}
        callers = replies.Callers(train, retained, history, initial)
        checks = (one["paired"] for one in manifest["ledger"][::-1] if one["paired"] is not None)
        done, paired = requests.serve(
            callers, server.tx, state, history, leavers, method, options, next(checks, None)
        )

        before, after = trees.ravel(state.params), trees.ravel(done.state.params)
        guards = [self._guard(manifest)] if manifest["guard"] and not done.method.exact else []
        if guards and not done.method.rebuilds:  # This correction must not undo an earlier one.
            after = before + requests.projected(guards[0], after - before)
        kind = "none"
        if guard is not None and not done.method.exact:
            kind = "direction" if isinstance(guard, str) else "ogd"
            guards.append((after - before)[None] if kind == "direction" else guard)
        entry = receipts.entry(len(manifest["ledger"]) + 1, now(), leavers, done) | {
            "guard": {"kind": kind},
            "paired": paired,
            "hash_before": requests.model_hash(before),
            "hash_after": requests.model_hash(after),
        }
        cohorts = history.cohorts.without([hashing.hash_of(name) for name in leavers])
        directions = np.concatenate(guards) if guards else None
        new: Any = done.history
        folder.commit(
            manifest
            | new.saved(write_vector(folder, "model", after))
            | self._saved_state(done.state.opt_state)
            | {
                "clients": list(retained.values()),
                "cohorts": folder.write("cohorts", 1, lambda _: cohorts.entries),
                "guard": None if directions is None else write_vector(folder, "guard", directions),
                "ledger": [*manifest["ledger"], entry],
            }
        )
        folder.drop_replies()
        params = layout.arrays(after, initial)
        cost = Cost(**done.cost)  # type: ignore[arg-type]
        return Removal(params, done.method, done.why, done.estimated_error, paired, cost)

    def _server_of(self, layout: Layout) -> Server:
        """The server. It is built once, so that its step is compiled once."""
        if self._server is None or self._server.layout.skeleton != layout.skeleton:
            self._server = Server(self._twin, layout)
        self._server.layout = layout
        return self._server

    def _vector(self, manifest: Manifest) -> np.ndarray:
        return self._folder.read(manifest["model"], np.float32)

    def _arrays(self, manifest: Manifest, vector: np.ndarray) -> Arrays:
        return _layout(manifest).arrays(vector, read_named(self._folder, manifest["initial"]))

    def _guard(self, manifest: Manifest) -> np.ndarray:
        return self._folder.read(manifest["guard"], np.float32).reshape(-1, _layout(manifest).size)

    def _state(self, manifest: Manifest) -> ServerState:
        layout, vector = _layout(manifest), self._vector(manifest)
        opt_state = self._server_of(layout).state(self._folder, manifest["opt_state"], vector)
        return _state_of(layout.tree(vector), opt_state, manifest["round"])

    def _saved_state(self, opt_state: PyTree) -> Manifest:
        leaves = trees.flatten(jax.device_get(opt_state))
        return {"opt_state": write_named(self._folder, "server", leaves) if leaves else None}


_EMPTY: Manifest = {
    **dict.fromkeys(("round", "start"), 0),
    **dict.fromkeys(("model", "cohorts", "opt_state", "guard")),
    **{key: [] for key in ("clients", "shares", "ledger")},
    "history": {"models": {}, "means": {}},
}


def _layout(manifest: Manifest) -> Layout:
    return Layout(manifest["layout"], manifest["dtypes"])


def _state_of(params: PyTree, opt_state: PyTree, round: int) -> ServerState:
    return ServerState(params, None, opt_state, [], np.uint32(0), np.int32(round))


def _as_json(name: Any) -> int | str:
    """An id as `train` gets it back: a whole number stays one, and any other id is its text."""
    return (
        int(name)
        if isinstance(name, int | np.integer) and str(name) == str(int(name))
        else str(name)
    )


def _directions(layout: Layout, gradients: Any, name: str) -> np.ndarray:
    if isinstance(gradients, str) or not len(gradients):
        raise InputError(f"`{name}` must be a list of gradients, each in the model's structure.")
    return np.array([layout.vector(one, f"A gradient in `{name}`") for one in gradients])


def _leavers(manifest: Manifest, given: Iterable[Any]) -> list[str]:
    """Checks the ids of a request."""
    if not manifest:
        raise InputError("No round has been recorded in this folder, so nobody can be forgotten.")
    names = sorted({str(name) for name in as_list(given, "leavers")})
    again = set(names) & set(receipts.forgotten(manifest))
    if again:
        raise InputError(
            f"Client {name_some(sorted(again))} is already forgotten. The recorder's `params` are "
            "the model without it."
        )
    clients = list(map(str, manifest["clients"]))
    require_among(names, clients, "this recording")
    if len(names) == len(clients):
        raise InputError("That would leave no client and no model. Keep at least one.")
    return names


def _require_resumed(layout: Layout, given: np.ndarray, last: np.ndarray, round: int) -> None:
    """Refuses a round that does not start from the recorded model."""
    for path, _, is_count in layout.leaves:
        own, stored = given[layout.slices[path]], last[layout.slices[path]]
        if is_count or np.array_equal(own, stored):
            continue
        # A loop may round the server's model to half precision before it sends it.
        if not np.allclose(own, stored, rtol=2**-8, atol=2**-24):
            raise InputError(
                f"`params` is not the model that this folder has after {round} rounds: it differs "
                f"at '{path}'. Go on from the recorder's `params`, or record another model in "
                "another folder."
            )
