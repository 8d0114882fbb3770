"""A removal method with its checked options, and whether a run can carry it out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.runs.config import RemovalConfig, take_options
from fedjax_unlearn.runs.departure import Departure
from fedjax_unlearn.runs.engine import server_gain
from fedjax_unlearn.unlearning import Method, registry

RETRAIN = "retrain"


class Plan(NamedTuple):
    """A method with its options. `method` is `None` for retraining."""

    name: str
    method: Method | None
    settings: dict[str, Any]
    config: RemovalConfig

    @property
    def guard(self) -> str:
        """The guard that was asked for, or the method's own."""
        return "none" if self.method is None else self.config.guard or self.method.guard


def make_plan(name: str, options: Mapping[str, Any]) -> Plan:
    """Checks a method's name, and sorts the options into its settings, the noise and the guard."""
    settings = dict(options)
    config = take_options(RemovalConfig, settings)
    if name == RETRAIN:
        registry.build_method("drop", settings)  # Refuses settings that no method has.
        return Plan(name, None, {}, config)
    return Plan(name, *registry.build_method(name, settings), config)


def check(plan: Plan, departure: Departure) -> None:
    """Refuses a plan that this run cannot carry out, before any work is done."""
    if plan.method is None:
        return
    if not departure.gone.clients:
        raise InputError("Name what to forget with --clients, --rows or --classes.")
    if cause := _obstacle(plan.method, departure):
        raise InputError(f"--method={plan.name} {cause}. Use --method=retrain.")
    needs_rows = plan.method.needs_leavers or plan.guard in ("ogd", "penalty") or departure.strike
    if needs_rows and not departure.has_rows:
        full = departure.run.config.train.history == "full" and not plan.method.needs_leavers
        raise InputError(
            f"The rows of client {name_some(departure.ids)} are missing or have changed, and "
            "this removal needs them. Point --dataset at a copy that has them, or use "
            f"{'--guard=direction or ' if full else ''}--method=retrain."
        )
    if plan.method.needs_leavers and departure.leavers() is None:
        raise InputError("Those rows were held out, and never trained on. Use --method=drop.")


def _obstacle(method: Method, departure: Departure) -> str | None:
    """Why the run cannot give a method its history in full, if it cannot."""
    manifest, config, roster = (
        departure.run.manifest,
        departure.run.config.train,
        departure.run.manifest.roster,
    )
    if method.history == "none":
        return None
    joined = min(roster.intakes[roster.members[name]] for name in departure.gone.clients)
    first = {"last": max(joined, manifest.round - 1), "joined": joined}.get(method.history, 0)
    if config.history == "none" or (method.history == "full" and config.history != "full"):
        needed = "--history=full" if method.history == "full" else "history"
        return f"needs {needed}, and this run was trained with --history={config.history}"
    if first < manifest.history_start:
        return f"needs rounds {first + 1} to {manifest.history_start}, which were purged"
    if server_gain(config, 1) is None:
        return f"cannot undo rounds of --server_optimizer={config.server_optimizer}"
    if method.rebuilds and departure.strike:
        return "removes whole clients, not --rows or --classes"
    return None
