"""The defaults that each named data set brings. Flags override them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """Defaults for `train`, and for the study that `run` makes of it.

    Attributes:
        options: Options of `train`.
        num_leavers: How many clients the study forgets.
        backdoor: Whether those clients plant a backdoor.
        continue_rounds: Rounds after the removal.
        method_options: Settings of the compared methods. FedRecovery's published scale of 1 removes
            next to nothing.
        story: Whether the study also traces, forgets and audits the backdoor's client.
    """

    options: dict[str, Any]
    num_leavers: int = 1
    backdoor: bool = False
    continue_rounds: int = 20
    method_options: Mapping[str, float] = MappingProxyType({})
    story: bool = False


_MNIST = Preset(
    {"num_clients": 20, "num_unknown": 2, "rounds": 30},
    backdoor=True,
    continue_rounds=15,
    method_options={"fedrecovery_scale": 10.0},
)

_MOVIELENS = Preset(
    {
        "num_clients": 520,
        "num_unknown": 100,
        "test_fraction": 0.2,
        "rounds": 25,
        "server_optimizer": "momentum",
        "server_momentum": 0.8,
        "table_lr": 0.035,
    },
    num_leavers=20,
    continue_rounds=8,
    method_options={"fedrecovery_scale": 10.0},
)

PRESETS = {
    "digits": Preset(
        {
            "num_clients": 10,
            "num_unknown": 1,
            "test_fraction": 0.25,
            "rounds": 100,
            "backdoor_fraction": 1.0,
        },
        backdoor=True,
        continue_rounds=50,
        method_options={"fedrecovery_scale": 20.0},
        story=True,
    ),
    "iris": Preset({"num_clients": 3, "test_fraction": 0.2, "hidden": (16,), "rounds": 100}),
    "adult": Preset({"num_clients": 10, "num_unknown": 1, "hidden": (32,), "rounds": 20}),
    "mnist": _MNIST,
    "mnist-writers": Preset(
        {"model": "cnn", "clients_per_round": 100, "rounds": 200},
        method_options={"fedrecovery_scale": 10.0},
    ),
    "fashion-mnist": _MNIST,
    # The setting of most papers on federated unlearning.
    "cifar10": Preset(
        {
            "model": "cnn",
            "partition": "classes:2",
            "num_clients": 10,
            "batch_size": 200,
            "client_lr_decay": 0.999,
            "rounds": 200,
        },
        backdoor=True,
        method_options={"fedrecovery_scale": 10.0},
    ),
    "movielens-1m": _MOVIELENS,
    "movielens-100k": _MOVIELENS,
    "shakespeare": Preset(
        {"max_tokens": 80, "clients_per_round": 30, "test_fraction": 0.05, "rounds": 40}
    ),
}


def preset_for(dataset: str) -> Preset:
    """Gives a named data set's preset. A file has an empty preset.

    Args:
        dataset: The value of `--dataset`.
    """
    return PRESETS.get(dataset, Preset({}))
