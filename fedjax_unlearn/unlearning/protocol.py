"""What a removal method is, what it is given, and when it can run."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from fedjax_unlearn._internal import tasks
from fedjax_unlearn._internal.errors import name_some
from fedjax_unlearn._internal.options import RemovalConfig
from fedjax_unlearn.federated import Clients, History, Model, ServerState
from fedjax_unlearn.federated.federation import Step
from fedjax_unlearn.federated.history import Draft
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning.forget_set import Participants
from fedjax_unlearn.unlearning.optimizers import Training
from fedjax_unlearn.unlearning.residuals import Replay, Residual

_Settings = ParamSpec("_Settings")


class Request(NamedTuple):
    """What a method may use to remove some clients, or some of their examples.

    Attributes:
        model: The model that was trained.
        retained: The clients that stay. What they train counts towards the cost.
        leavers: The examples that go, by client, or `None` if they are already erased.
        residuals: One per round, oldest first. `replay.residuals()` starts them again.
        key: Derived from the run's seed and the request's number.
        training: How the federation trains.
        records_fn: Streams the stored rounds as they are, with the leavers in them.
        log_fn: Puts a round in the new history, for a method that rewrites or rebuilds it.
        replay: Takes the leavers out of stored rounds.
        options: The request's noise and guard.
        on_step: To be told of each round of a retraining.
        draft: The new history, for `Federation.rounds` to write `into`; `None` in a dry run.
    """

    model: Model
    retained: Participants
    leavers: Participants | None
    residuals: Iterator[Residual]
    key: jax.Array
    training: Training
    records_fn: Callable[[], Iterator[RoundRecord]]
    log_fn: Callable[[RoundRecord], None]
    replay: Replay
    options: RemovalConfig = RemovalConfig()
    on_step: Callable[[Step], None] = lambda step: None
    draft: Draft | None = None

    @property
    def history(self) -> History:
        """The history before the request."""
        return self.replay.history

    def leaving_examples(self) -> Clients:
        """The leavers' examples, for a method that `needs_leavers`."""
        assert self.leavers is not None
        return self.leavers.clients


class Method(NamedTuple):
    """A removal method: what it needs, and what it leaves. A factory makes it from its settings.

    The method only moves the parameters. Its move is then projected off earlier guards, noise is
    added if asked for, and running statistics are estimated again.

    Attributes:
        remove_fn: `(state, request) -> (state, info)`. `info` holds numbers for the ledger, of
            which `example_gradients` and `messages` (vectors sent) count towards the cost, and
            `estimated_error` is the method's own guess at its distance ratio.
        guard: The guard that follows the removal by default.
        history: The rounds that it needs: `none`, the `last`, those since the leavers `joined`,
            `all`, or all in `full`, with every client's update.
        needs_leavers: Whether it reads the leavers' examples.
        takes_text: Whether it works on a model of the next token.
        leaves: What becomes of the state and the history:

            - `corrected`: `forget` takes the leavers out of the stored rounds, and resets the
              server's optimizer.
            - `rewritten`: the method logs each round that it changes, and returns the server
              optimizer's state. It then works with any server optimizer, not only a linear one.
            - `rebuilt`: the method trains again from round 0, and logs a history of its own.
            - `retrained`: likewise, and exactly. Its state is taken as it is, without any guard.
            - `unchanged`: statistics and the server's optimizer stay, as after doing nothing.
        resets_rows: Whether embedding rows that no retained client touches go back to their start.
        is_control: Whether it is only a yardstick for other methods, and learns nothing from data.
        name: What the ledger calls it.
        settings: What the ledger keeps of its settings.

    Examples:
        >>> from fedjax_unlearn import unlearning
        >>> from fedjax_unlearn.unlearning.samples import trained_line
        >>> def halve(state, request):
        ...     return state._replace(params=state.params / 2), {}
        >>> federation, state, history = trained_line()
        >>> removal = unlearning.forget(federation, state, history, ["C1"], Method(halve))
        >>> bool((removal.state.params == state.params / 2).all())
        True
    """

    remove_fn: Callable[[ServerState, Request], tuple[ServerState, dict[str, float]]]
    guard: str = "none"
    history: str = "none"
    needs_leavers: bool = False
    takes_text: bool = True
    leaves: str = "corrected"
    resets_rows: bool = False
    is_control: bool = False
    name: str = "custom"
    settings: Mapping[str, Any] = {}

    @property
    def exact(self) -> bool:
        """Whether the result is that of a run which never had the leavers."""
        return self.leaves == "retrained"

    @property
    def rebuilds(self) -> bool:
        """Whether it replaces the whole history."""
        return self.leaves in ("rebuilt", "retrained")

    def __hash__(self) -> int:
        return hash(self[:-1])


class Policy(NamedTuple):
    """Picks methods for a request, one after another, until it accepts a result.

    Attributes:
        choose_fn: `(request, tried) -> (method, why)`, or `None` to keep the last of the
            `(method, info)` pairs that were tried.
        name: What results call it.
        settings: The arguments of its factory.
    """

    choose_fn: Callable[[Request, Sequence[tuple[Method, Any]]], tuple[Method, str] | None]
    name: str = "custom"
    settings: Mapping[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self[:-1])


LEAVES = ("corrected", "rewritten", "rebuilt", "retrained", "unchanged")
KEYWORDS = ("method", "history", "dataset", "clients", "rows", "classes", "server_optimizer")
"""Those that the errors of a removal name."""
_Made = TypeVar("_Made", Method, Policy)


def factory(make_fn: Callable[_Settings, _Made]) -> Callable[_Settings, _Made]:
    """Has a factory's methods carry its name, and its arguments as their settings."""

    @functools.wraps(make_fn)
    def make(*args: _Settings.args, **kwargs: _Settings.kwargs) -> _Made:
        bound = inspect.signature(make_fn).bind(*args, **kwargs)
        bound.apply_defaults()
        # A NumPy scalar would round differently from the Python number that the ledger replays.
        for key, value in bound.arguments.items():
            if isinstance(value, np.generic):
                bound.arguments[key] = value.item()
        method = make_fn(*bound.args, **bound.kwargs)
        name = make_fn.__name__ if method.name == "custom" else method.name
        settings = {f"{name}_{key}": value for key, value in bound.arguments.items()}
        return method._replace(name=name, settings=settings)

    return make


def obstacle(method: Method, replay: Replay, options: RemovalConfig | None = None) -> str | None:
    """Why a method cannot serve a request, as the rest of a sentence that starts with its name.

    It states a fact and gives no advice, since the ledger keeps it as the reason for a retraining.
    """
    forget_set, history, options = replay.forget_set, replay.history, options or RemovalConfig()
    if method.exact:
        return "is exact, and takes no noise or guard" if options.alters_the_model else None
    if not method.takes_text and forget_set.retained.model.loss_fn is tasks.next_token_loss:
        return "needs one prediction for each example, and this is text"
    if method.rebuilds and forget_set.retained.recipe.noise_multiplier:
        return "would train the model again without the noise of private training"
    if method.history != "none" and forget_set.retained.recipe.aggregator is not None:
        return "follows the stored rounds under the weighted mean, and this is another aggregator"
    if not forget_set.retained.backend.holds_examples and method.history != "none":
        return "needs more than ordinary rounds of the clients, which train elsewhere"
    if method.history != "none":
        joined = forget_set.joined
        first = {"last": max(joined, history.stop - 1), "joined": joined}.get(method.history, 0)
        rewrites = method.leaves == "rewritten"
        if rewrites and jax.tree.leaves(replay.state.opt_state):
            first = 0  # The server optimizer's state is built again from all the aggregates.
        if history.kind == "none" or (method.history == "full" and history.kind != "full"):
            needed = "`history=full`" if method.history == "full" else "history"
            return f"needs {needed}, and this model was trained with `history={history.kind}`"
        if first < history.start:
            return f"needs rounds {first + 1} to {history.start}, which were purged or not kept"
        if not rewrites and not replay.training.server_is_linear:
            return "cannot undo rounds of this `server_optimizer`, whose steps are not linear"
        if method.rebuilds and forget_set.sources is not None:
            return "removes whole clients, not `rows` or `classes`"
    needs_rows = method.needs_leavers or (options.guard or method.guard) in ("ogd", "penalty")
    replays = history.kind == "replay" and method.history != "none" and not method.rebuilds
    if forget_set.trained is None and (needs_rows or replays or forget_set.sources is not None):
        whose = name_some(forget_set.ids)
        return f"needs the leavers' rows, and those of {whose} are missing or have changed"
    if needs_rows and not forget_set.retained.backend.holds_examples:
        return "needs the leavers' examples, and the clients train elsewhere"
    if method.needs_leavers and forget_set.examples is None:
        return "needs training examples, and those rows were held out"
    return None
