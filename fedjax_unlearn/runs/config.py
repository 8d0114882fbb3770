"""The options of training and of a removal. Each field is a flag and a keyword of `Run`."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedjax_unlearn.errors import InputError, name_some

OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "adagrad", "rmsprop", "yogi")


class _Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str


def _at_least(bound: int) -> _Rule:
    return _Rule(lambda value: bound <= value < math.inf, f"{bound} or more")


def _one_of(*choices: str) -> _Rule:
    return _Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


_POSITIVE = _Rule(lambda value: 0 < value < math.inf, "above 0")
_FRACTION = _Rule(lambda value: 0 <= value < 1, "at least 0 and under 1")
_SHARE = _Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
_SEED = _Rule(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")


def _option(default: Any, text: str, rule: _Rule | None = None, changeable: bool = False) -> Any:
    """A field with its help, its rule, and whether it may differ from a stored run's."""
    metadata = {"help": text, "rule": rule, "changeable": changeable}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class _Options:
    """Checks every field against its type and rule."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rule = getattr(self, field.name), field.metadata["rule"]
            if value is None and field.default is None:
                continue
            object.__setattr__(self, field.name, value := _convert(field, value))
            if rule is not None and not rule.holds(value):
                raise InputError(f"--{field.name} is {value}; it must be {rule.wording}.")


@dataclasses.dataclass(frozen=True)
class DataConfig(_Options):
    """Which examples there are, and whose."""

    dataset: str = _option(
        "digits",
        "digits, iris, mnist, fashion-mnist, cifar10, adult, movielens-1m, movielens-100k, or the "
        "path of an .npz file, a table, or a MovieLens folder or zip.",
        changeable=True,
    )
    data_dir: str | None = _option(
        None, "A folder that holds the named data set, to read in place of a download.", None, True
    )
    label_column: str | None = _option(None, "In a table, the column to predict.")
    client_column: str | None = _option(None, "In a table, the column of clients' ids.")
    item_column: str | None = _option(None, "In a table of ratings, the column of items' ids.")
    user_columns: tuple[str, ...] | None = _option(
        None, "In a table of ratings, users' features; by default those that are constant."
    )
    ignore_columns: tuple[str, ...] = _option((), "Columns to leave out.")
    category_columns: tuple[str, ...] = _option((), "Columns that only look like numbers.")
    task: str | None = _option(
        None,
        "For a table; its labels decide if not given.",
        _one_of("classification", "regression"),
    )
    partition: str | None = _option(
        None, "iid, dirichlet:ALPHA, classes:K, or natural, the default where the data has ids."
    )
    num_clients: int | None = _option(
        None, "Clients that train: made up, or a sample of the data's own.", _at_least(1)
    )
    num_unknown: int = _option(0, "Further clients that never train, as a control.", _at_least(0))
    test_fraction: float = _option(0.0, "The share of each client's rows held out.", _FRACTION)
    validation_fraction: float = _option(
        0.0, "The share of each client's rows set aside for the server.", _FRACTION
    )
    exclude_clients: tuple[str, ...] = _option((), "Train as though these had never joined.")
    backdoor_clients: tuple[str, ...] = _option((), "Clients that plant a backdoor, as evidence.")
    backdoor_label: int = _option(
        0, "The class that its trigger leads to, counting from 0.", _at_least(0)
    )
    backdoor_fraction: float = _option(0.5, "The share of their rows that carry it.", _SHARE)
    label_noise: str | None = _option(
        None,
        "Plant noise as KIND:RATE[,RATE...]; the kinds are uniform, swap, open_set, attribute.",
    )


@dataclasses.dataclass(frozen=True)
class TrainConfig(_Options):
    """The model and the round: all that the compiled program depends on."""

    model: str = _option(
        "mlp", "linear, mlp, cnn, resnet18, recommender, or package.module:factory."
    )
    hidden: tuple[int, ...] = _option(
        (100, 100), "The widths of the mlp.", _Rule(lambda v: min(v, default=1) > 0, "above 0")
    )
    clients_per_round: int | None = _option(None, "The cohort; all if not given.", _at_least(1))
    local_epochs: int = _option(1, "A client's passes over its rows in a round.", _at_least(1))
    batch_size: int = _option(20, "Examples in a local step.", _at_least(1))
    client_optimizer: str = _option("sgd", "Starts afresh each round.", _one_of(*OPTIMIZERS))
    client_lr: float = _option(0.05, "The clients' learning rate.", _POSITIVE)
    client_lr_decay: float = _option(1.0, "Multiplies that rate each round; 1 is off.", _SHARE)
    client_momentum: float = _option(0.9, "For --client_optimizer=momentum.", _FRACTION)
    client_prox: float = _option(0.0, "The strength of FedProx's proximal term.", _at_least(0))
    table_lr: float | None = _option(
        None, "Train embedding tables by sparse SGD at this rate, not by the optimizer.", _POSITIVE
    )
    server_optimizer: str = _option("sgd", "sgd at 1.0 is FedAvg.", _one_of(*OPTIMIZERS))
    server_lr: float = _option(1.0, "The server's learning rate.", _POSITIVE)
    server_momentum: float = _option(0.9, "For --server_optimizer=momentum.", _FRACTION)
    weighting: str = _option("examples", "How clients count.", _one_of("uniform", "examples"))
    selection: str = _option(
        "none", "What picks examples: none, flrd, flrd_published, small_loss, random or oracle."
    )
    history: str = _option(
        "replay", "What rounds store for later removals.", _one_of("replay", "full", "none")
    )
    compute_dtype: str = _option(
        "float32", "Of local steps; state and bases stay float32.", _one_of("float32", "bfloat16")
    )
    stream: bool | None = _option(
        None, "Send the devices one cohort at a time; automatic if not given.", changeable=True
    )
    rounds_per_dispatch: int | None = _option(
        None, "Rounds in one compiled call; automatic if not given.", _at_least(1), True
    )
    chunk_size: int | None = _option(
        None,
        "Clients trained side by side on a device; automatic if not given.",
        _at_least(1),
        True,
    )


@dataclasses.dataclass(frozen=True)
class JobConfig(_Options):
    """The seed, how long to train, and what to write on the way."""

    seed: int = _option(0, "Keys all randomness but privacy noise.", _SEED)
    training_seed: int | None = _option(
        None, "Keys initial parameters, cohorts and batches apart from the data's splits.", _SEED
    )
    rounds: int = _option(50, "Train until the run has this many in all.", _at_least(0), True)
    eval_every: int | None = _option(
        None, "Rounds between evaluations; automatic if not given, 0 for none.", _at_least(0), True
    )
    checkpoint_every: int | None = _option(
        None, "Rounds between checkpoints; automatic if not given.", _at_least(1), True
    )
    tensorboard: bool = _option(False, "Also write metrics for TensorBoard.", None, True)


@dataclasses.dataclass(frozen=True)
class RemovalConfig(_Options):
    """The noise and the guard of a removal."""

    noise_scale: float | None = _option(
        None, "The standard deviation of Gaussian noise, keyed by the run's seed.", _at_least(0)
    )
    epsilon: float | None = _option(
        None, "Noise for an (epsilon, beta) guarantee, with a key that is not kept.", _POSITIVE
    )
    beta: float = _option(1e-5, "With --epsilon.", _Rule(lambda v: 0 < v < 1, "between 0 and 1"))
    distance_bound: float | None = _option(
        None, "With --epsilon: your bound on the distance to the retrained model.", _POSITIVE
    )
    noise_seed: int | None = _option(None, "Keys the noise; whoever has it can undo it.", _SEED)
    guard: str | None = _option(
        None,
        "What protects the removal in later rounds; the method's own if not given.",
        _one_of("ogd", "direction", "fedosd", "penalty", "none"),
    )
    ogd_variant: str = _option(
        "margin", "Which outputs the guard protects.", _one_of("all", "ave", "gtl", "margin")
    )
    ogd_capacity: int | None = _option(
        None,
        "Directions that this request may add: 200, or a tenth of a small model.",
        _at_least(1),
    )

    penalty_delta: float = _option(0.003, "He's delta, for --guard=penalty.", _POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is not None and self.noise_scale is not None:
            raise InputError("Give --noise_scale or --epsilon, not both.")
        if (self.epsilon is None) != (self.distance_bound is None):
            raise InputError(
                "--epsilon and --distance_bound go together: the noise depends on your bound on "
                "the distance to the retrained model."
            )


@dataclasses.dataclass(frozen=True)
class AuditConfig(_Options):
    """How many models an audit trains."""

    num_references: int = _option(4, "Retrainings with other seeds, for the spread.", _at_least(2))
    strong: bool = _option(False, "Add U-LiRA and the NeurIPS 2023 score, from shadow federations.")
    num_shadows: int = _option(32, "With --strong, the size of each of three sets.", _at_least(8))


class Config(NamedTuple):
    """All the options of a run."""

    data: DataConfig
    train: TrainConfig
    job: JobConfig

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Config":
        """Sorts flat options into their parts."""
        rest = dict(options)
        config = cls(*(take_options(part, rest) for part in PARTS))
        if rest:
            raise InputError(f"Training has no option {name_some(sorted(rest))}.")
        if config.data.test_fraction + config.data.validation_fraction >= 1:
            raise InputError("--test_fraction and --validation_fraction leave no rows to train on.")
        return config

    @property
    def training_seed(self) -> int:
        """The seed of the initial parameters, the cohorts and the batches."""
        return self.job.seed if self.job.training_seed is None else self.job.training_seed

    def options(self) -> dict[str, Any]:
        """The options, flat."""
        return {key: value for part in self for key, value in dataclasses.asdict(part).items()}

    def changed(self, options: Mapping[str, Any]) -> "Config":
        """This config with other values, unless one of them contradicts the training so far."""
        new = Config.from_options(self.options() | dict(options))
        for before, after in zip(self, new, strict=True):
            for field in dataclasses.fields(before):  # type: ignore[arg-type]
                stored, given = getattr(before, field.name), getattr(after, field.name)
                if (
                    _plain(field, stored) != _plain(field, given)
                    and not field.metadata["changeable"]
                ):
                    raise InputError(
                        f"--{field.name} is {given}, and this run was started with {stored}. "
                        "Leave the flag out, or start a new run in another --workdir."
                    )
        return new


PARTS = (DataConfig, TrainConfig, JobConfig)


def take_options(part: Any, options: dict[str, Any]) -> Any:
    """Builds one dataclass from the options that are its own, and removes them from `options`."""
    names = [field.name for field in dataclasses.fields(part) if field.name in options]
    return part(**{name: options.pop(name) for name in names})


def value_type(field: dataclasses.Field) -> Any:
    """`int`, `float`, `str`, `bool` or `tuple`, whether or not the field is optional."""
    return typing.get_origin(_required(field)) or _required(field)


def _required(field: dataclasses.Field) -> Any:
    return typing.get_args(field.type)[0] if field.default is None else field.type


def _plain(field: dataclasses.Field, value: Any) -> Any:
    """A value to compare by: the names of columns have no letter case."""
    return str(value).lower() if "_column" in field.name else value


def _convert(field: dataclasses.Field, value: Any) -> Any:
    """The value as the field's own type, so that equal options compare and store alike."""
    kind = value_type(field)
    try:
        if kind is tuple:
            element = typing.get_args(_required(field))[0]
            values = tuple(map(element, [value] if isinstance(value, str | int) else value))
            return tuple(sorted(set(values))) if element is str else values
        if kind is int and not isinstance(value, numbers.Integral):
            raise TypeError
        return kind(value)
    except (TypeError, ValueError) as error:
        wanted = "a list of whole numbers" if kind is tuple else f"of type {kind.__name__}"
        raise InputError(f"--{field.name} is {value!r}; it must be {wanted}.") from error
