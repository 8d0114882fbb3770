"""Unlearning for a Flower federation: `Recording` on the server, and `mod` on each client.

Both use Flower's Message API. A client imports no JAX through this module.
"""

import contextlib
import copy
import logging
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_unlearn._internal import hashing, imports
from fedjax_unlearn._internal.errors import InputError

imports.optional("flwr", "flower", "Recording a Flower strategy")

from flwr.app import (  # noqa: E402
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid  # noqa: E402
from flwr.serverapp.strategy import Result, Strategy  # noqa: E402

if TYPE_CHECKING:
    import optax

    from fedjax_unlearn.bridge.requests import Removal

__all__ = ["Recording", "mod"]

log = logging.getLogger(__name__)

# The record in which a server asks for a node's name, and in which the node gives it.
_NAME = "fedjax-unlearn"
_NAMING_SECONDS = 120.0
_LEAST_NODES = ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes")


def mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A `ClientApp` mod that gives its node a lasting name, and seeds each of its rounds.

    The name is the node configuration's `name`, or else its `partition-id`. The seed follows from
    the name, the round, and the node configuration's `seed` if it has one. It seeds `random`, NumPy
    and PyTorch for the round, and the message's configuration has it as `seed`. List this mod last,
    so that no other mod's noise is seeded.

    Args:
        message: What the server sent.
        context: The node's context.
        call_next: The rest of the app.
    """
    name = context.node_config.get("name", context.node_config.get("partition-id"))
    if _NAME in message.content:
        answer = ConfigRecord({} if name is None else {"name": str(name)})
        return Message(RecordDict({_NAME: answer}), reply_to=message)
    configs = [own for own in message.content.config_records.values() if "server-round" in own]
    if not configs or not message.metadata.message_type.startswith("train"):
        return call_next(message, context)
    key = name, configs[0]["server-round"], context.node_config.get("seed", 0)
    seed = hashing.hash_of(*key) % 2**32
    configs[0].setdefault("seed", seed)
    with _seeded(seed):
        return call_next(message, context)


class Recording(Strategy):
    """A Flower strategy that records another, so that its clients can be removed later.

    It works around FedAvg, FedProx, FedAvgM, FedAdam, FedYogi and FedAdagrad, and around subclasses
    that aggregate as those do. It refuses any other strategy in the first round. Rounds are counted
    over all starts, and a server that is started again goes on from the recorded model.

    Args:
        strategy: The strategy that samples, configures and aggregates.
        folder: Where the history is kept. It is opened if it exists.
        server_optimizer: The optax twin of a strategy of your own.

    Attributes:
        recorder: The `Recorder`, with its `rounds`, `clients`, `forgotten`, `trace` and `receipt`.
    """

    def __init__(
        self,
        strategy: Strategy,
        folder: str | os.PathLike[str],
        server_optimizer: "optax.GradientTransformation | None" = None,
    ) -> None:
        from fedjax_unlearn.bridge import strategies
        from fedjax_unlearn.bridge.recorder import Recorder

        self._strategy: Any = strategy
        self._twin = strategies.twin_of(strategy, server_optimizer)
        self.recorder = Recorder(folder, self._twin.tx)
        self._names: dict[int, str] = {}
        self._by_node_id: bool | None = self.recorder.notes.get("by_node_id")
        self._sent: tuple[ArrayRecord, dict[str, Any]] | None = None
        self._is_restored = False

    @property
    def arrays(self) -> ArrayRecord:
        """The recorded model, after the last round or request."""
        return _as_record(self.recorder.params or {})

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Trains `num_rounds` more rounds, from the recorded model if there is one.

        Args:
            grid: The nodes.
            initial_arrays: The model to start a new recording from.
            *args: As for `Strategy.start`.
            **kwargs: As for `Strategy.start`.
        """
        if self.recorder.rounds:
            given, initial_arrays = initial_arrays, self.arrays
            shapes = [
                {key: tuple(own.shape) for key, own in x.items()} for x in (given, initial_arrays)
            ]
            if shapes[0] != shapes[1]:
                raise InputError("The folder records a model with other arrays. Name a new folder.")
        result = super().start(grid, initial_arrays, *args, **kwargs)
        result.arrays = result.arrays or initial_arrays
        return result

    def forget(
        self,
        grid: Grid,
        leavers: Iterable[Any],
        method: Any = "auto",
        *,
        timeout: float = 3600,
        **options: Any,
    ) -> "Removal":
        """Removes clients from the recorded model. `arrays` is then the model without them.

        Args:
            grid: The nodes. The leavers' nodes need not be there, and are sent no model.
            leavers: The names of the clients that go.
            method: As for `Recorder.forget`.
            timeout: The seconds to wait for a round's replies, in each try.
            **options: As for `Recorder.forget`, such as `rounds`.
        """
        if "guard" in options:
            raise InputError("A Flower strategy takes no guard.")

        def train(names: list[Any], params: Any, round: int) -> dict[str, Any]:
            nodes = [node for name, node in self._nodes(grid).items() if name in names]
            # A copy that asks all of these nodes configures the round as the strategy did.
            asking = copy.copy(self._strategy)
            vars(asking).update(dict.fromkeys(_LEAST_NODES, 0), fraction_train=1.0)
            configs = [own for first, own in self.recorder.notes["configs"] if first <= round]
            config = ConfigRecord(_from_json(configs[-1]))
            view: Any = _View(grid, lambda: nodes)
            messages = asking.configure_train(round + 1, _as_record(params), config, view)
            replies = self._in_order(grid.send_and_receive(messages, timeout=timeout))
            found = self._contents(replies)
            # A node that is silent may have come back under another id.
            for node in nodes:
                if self._names[node] not in found and not self._by_node_id:
                    del self._names[node]
            return found

        removal = self.recorder.forget(leavers, train, method, **options)
        self._is_restored = False
        return removal

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Has the strategy sample among the named nodes that are no leavers."""
        self._twin.require_modelled()
        if not self._is_restored:
            self._twin.restore_fn(self._strategy, arrays, self.recorder.opt_state)
            self._is_restored = True
        own = {key: value for key, value in config.items() if key != "server-round"}
        self._sent = arrays, _as_json(own)
        round = self.recorder.rounds + 1
        return self._strategy.configure_train(round, arrays, config, self._retained(grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Has the strategy aggregate the replies in the order of their names, and records that."""
        assert self._sent is not None
        replies, round = self._in_order(replies), self.recorder.rounds
        after, metrics = self._strategy.aggregate_train(round + 1, replies)
        if after is not None:
            (arrays, config), configs = self._sent, self.recorder.notes.get("configs", [])
            if not configs or configs[-1][1] != config:
                configs.append([round, config])
            notes = {"configs": configs, "by_node_id": bool(self._by_node_id)}
            self._is_restored = False  # If the round is refused, the strategy is a step ahead.
            self.recorder.record(
                _as_arrays(arrays), self._contents(replies), _as_arrays(after), notes
            )
            self._is_restored = True
        return after, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """As the strategy does, without the leavers."""
        round = self.recorder.rounds
        return self._strategy.configure_evaluate(round, arrays, config, self._retained(grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """As the strategy does."""
        return self._strategy.aggregate_evaluate(self.recorder.rounds, replies)

    def summary(self) -> None:
        """As the strategy does."""
        self._strategy.summary()

    def _retained(self, grid: Grid) -> Any:
        """The grid without the leavers, for whom the strategy must not wait either."""
        gone = set(self.recorder.forgotten)
        for key in _LEAST_NODES if gone else ():
            setattr(
                self._strategy, key, min(getattr(self._strategy, key), len(self.recorder.clients))
            )
        return _View(grid, lambda: [n for c, n in self._nodes(grid).items() if c not in gone])

    def _nodes(self, grid: Grid) -> dict[str, int]:
        """By name, the node that is online under it. A node that is new is asked for its name."""
        online = list(grid.get_node_ids())
        new = [node for node in online if node not in self._names]
        if new and not self._by_node_id:
            self._ask_names(grid, new)
        if self._by_node_id:
            self._names |= {node: str(node) for node in new}
        # A node that has reconnected may still be listed under its old id, which was named earlier.
        return {name: node for node, name in self._names.items() if node in online}

    def _ask_names(self, grid: Grid, nodes: list[int]) -> None:
        asked = [Message(RecordDict({_NAME: ConfigRecord()}), node, "train") for node in nodes]
        replies = list(grid.send_and_receive(asked, timeout=_NAMING_SECONDS))
        names = {
            reply.metadata.src_node_id: str(reply.content[_NAME]["name"])
            for reply in replies
            if not reply.has_error() and "name" in reply.content.get(_NAME, ())
        }
        if len(set(names.values())) < len(names):
            raise InputError("Two nodes have the same name. Give each its own in --node-config.")
        if self._by_node_id is None and replies:
            self._by_node_id = not names
        if len(names) < len(nodes):
            outcome = "is known by its node id" if self._by_node_id else "is left out until it does"
            log.warning(
                f"A node gave no name, and {outcome}. A node id changes when a node reconnects, so "
                "add bridge.flower.mod to the ClientApp, and a name to --node-config."
            )
        self._names |= names

    def _in_order(self, replies: Iterable[Message]) -> list[Message]:
        return sorted(replies, key=lambda reply: self._names.get(reply.metadata.src_node_id, ""))

    def _contents(self, replies: Iterable[Message]) -> dict[str, Any]:
        """The replies as a recorder takes them."""
        found = {}
        for reply in replies:
            if not reply.has_error():
                arrays, metrics = (
                    next(iter(records.values()))
                    for records in (reply.content.array_records, reply.content.metric_records)
                )
                weight = metrics[self._strategy.weighted_by_key]  # type: ignore[index]
                found[self._names[reply.metadata.src_node_id]] = _as_arrays(arrays), weight  # type: ignore[arg-type]
        return found


class _View:
    """A grid that lists only some nodes."""

    def __init__(self, grid: Grid, nodes_fn: Callable[[], list[int]]) -> None:
        self._grid = grid
        self.get_node_ids = nodes_fn

    def get_nodes(self) -> list[Any]:
        listed = self.get_node_ids()
        return [node for node in self._grid.get_nodes() if node.node_id in listed]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


def _as_arrays(record: ArrayRecord) -> dict[str, np.ndarray]:
    return {key: array.numpy() for key, array in record.items()}


def _as_record(arrays: Mapping[str, np.ndarray]) -> ArrayRecord:
    return ArrayRecord({key: Array(array) for key, array in arrays.items()})


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return {_NAME: value.hex()} if isinstance(value, bytes) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        is_bytes = value.keys() == {_NAME}
        return (
            bytes.fromhex(value[_NAME])
            if is_bytes
            else {k: _from_json(v) for k, v in value.items()}
        )
    return list(map(_from_json, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, and puts them back afterwards."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng() if torch else contextlib.nullcontext():
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch:
            torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
