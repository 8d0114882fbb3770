"""The defaults that each named data set brings. Flags override them."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    """Defaults for `train`, and for the study that `run` makes of it.

    Attributes:
        options: Options of `train`.
        num_leavers: How many clients the study forgets.
        backdoor: Whether those clients plant a backdoor.
        continue_rounds: Rounds after the removal.
        fedrecovery_scale: FedRecovery's K; at 1, as published, it removes next to nothing.
    """

    options: dict[str, Any]
    num_leavers: int = 1
    backdoor: bool = False
    continue_rounds: int = 20
    fedrecovery_scale: float = 1.0


_MNIST = Preset(
    {"num_clients": 20, "num_unknown": 2, "rounds": 30},
    backdoor=True,
    continue_rounds=15,
    fedrecovery_scale=10.0,
)

PRESETS = {
    "digits": Preset(
        {"num_clients": 10, "num_unknown": 1, "test_fraction": 0.25, "rounds": 100},
        backdoor=True,
        continue_rounds=50,
        fedrecovery_scale=20.0,
    ),
    "mnist": _MNIST,
    "fashion-mnist": _MNIST,
    "movielens-1m": Preset(
        {
            "model": "recommender",
            "num_clients": 520,
            "num_unknown": 100,
            "test_fraction": 0.2,
            "batch_size": 32,
            "client_lr": 0.03,
            "table_lr": 0.5,
            "weighting": "uniform",
            "rounds": 40,
        },
        num_leavers=20,
        continue_rounds=10,
        fedrecovery_scale=20.0,
    ),
}


def preset_for(dataset: str) -> Preset:
    """A named data set's preset. A file has none: it is used as given."""
    return PRESETS.get(dataset, Preset({}))
