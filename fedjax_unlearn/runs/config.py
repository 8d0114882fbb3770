"""The options of training and of an audit. Each field is a flag and a keyword of `Run`."""

import dataclasses
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_unlearn._internal import hub
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.options import (
    FRACTION,
    POSITIVE,
    SEED,
    SHARE,
    Options,
    Rule,
    at_least,
    one_of,
    option,
    take_options,
)

IN_MEMORY = "<in memory>"
"""What a run stores in place of data or a model that was given as an object."""

NAMED_DATA_SETS = (
    *("digits", "iris", "mnist", "mnist-writers", "fashion-mnist", "cifar10", "adult"),
    *("movielens-1m", "movielens-100k", "shakespeare"),
)
OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "adagrad", "rmsprop", "yogi")
SCHEDULES = ("constant", "cosine", "linear")


class Names(list[str]):
    """The values of a list flag, split at their commas. `written` has them as they were typed."""

    def __init__(self, written: Mapping[str, Sequence[str]]) -> None:
        super().__init__(name for parts in written.values() for name in parts)
        self.written = written


def as_named(given: Iterable[Any], known: Container[str]) -> list[Any]:
    """Resolves a list of names. A flag's value that is a known name is not split at its commas.

    Args:
        given: A plain list, or the `Names` of a flag.
        known: The names that exist.

    Examples:
        >>> as_named(Names({"Smith, Jo": ["Smith", "Jo"], "a,b": ["a", "b"]}), {"Smith, Jo"})
        ['Smith, Jo', 'a', 'b']
    """
    if not isinstance(given, Names):
        return list(given)
    names: list[str] = []
    for text, parts in given.written.items():
        if text in known and len(parts) > 1 and all(part in known for part in parts):
            raise InputError(
                f"{text!r} is one name, and also a list of {name_some(parts)}. For the one, put it "
                f"in double quotes, as in '\"{text}\"'; for the list, repeat the flag for each."
            )
        names += [text] if text in known else parts
    return names


@dataclasses.dataclass(frozen=True)
class DataConfig(Options):
    """Which examples there are, and whose."""

    dataset: str = option(
        "digits",
        f"{', '.join(NAMED_DATA_SETS)}; or the path of an .npz file, a table, LEAF's JSON, a "
        "folder with such a file or with images for each client, or a folder or zip of ratings.",
        changeable=True,
    )
    data_dir: str | None = option(
        None, "A folder that holds the named data set, to read in place of a download.", None, True
    )
    public_dataset: str | None = option(
        None,
        "Public or made-up rows, laid out like --dataset, to which the classes, categories and "
        "scales are fitted in place of the clients' rows. Private training on your data needs it.",
    )
    label_column: str | None = option(None, "In a table, the column to predict.")
    client_column: str | None = option(None, "In a table, the column of clients' ids.")
    text_column: str | None = option(None, "In a table or JSON Lines, the text or chat to learn.")
    prompt_column: str | None = option(None, "Comes before that text, and carries no loss.")
    item_column: str | None = option(None, "In a table of ratings, the column of items' ids.")
    user_columns: tuple[str, ...] | None = option(
        None, "In a table of ratings, users' features; by default those that are constant."
    )
    item_columns: tuple[str, ...] | None = option(
        None, "In a table of ratings, which of title and genres describe the item, not the review."
    )
    ignore_columns: tuple[str, ...] = option((), "Columns to leave out.")
    category_columns: tuple[str, ...] = option((), "Columns that only look like numbers.")
    task: str | None = option(
        None,
        "For a table; its labels decide if not given.",
        one_of("classification", "regression"),
    )
    partition: str | None = option(
        None, "iid, dirichlet:ALPHA, classes:K, or natural, the default where the data has ids."
    )
    num_clients: int | None = option(
        None, "Clients that train: synthetic, or a sample of the data's own.", at_least(1)
    )
    num_unknown: int = option(0, "Further clients that never train, as a control.", at_least(0))
    test_fraction: float = option(0.0, "The share of each client's rows held out.", FRACTION)
    validation_fraction: float = option(
        0.0, "The share of each client's rows set aside for the server.", FRACTION
    )
    exclude_clients: tuple[str, ...] = option((), "Train as though these had never joined.")
    backdoor_clients: tuple[str, ...] = option((), "Clients that plant a backdoor, as evidence.")
    backdoor_label: int = option(
        0, "The class that its trigger leads to, counting from 0.", at_least(0)
    )
    backdoor_fraction: float = option(0.5, "The share of their rows that carry it.", SHARE)
    label_noise: str | None = option(
        None,
        "Plant noise as KIND:RATE[,RATE...]; the kinds are uniform, swap, open_set, attribute.",
    )


@dataclasses.dataclass(frozen=True)
class TrainConfig(Options):
    """The model and the round: all that the compiled program depends on."""

    model: str = option(
        "mlp",
        "linear, mlp, cnn, resnet18, recommender, or package.module:factory. For text: "
        "transformer, or a pretrained hf:NAME or hf:FOLDER.",
    )
    hidden: tuple[int, ...] = option(
        (100, 100), "Of the mlp or transformer.", Rule(lambda v: min(v, default=1) > 0, "above 0")
    )
    model_revision: str | None = option(
        None, "A pretrained model's commit; the latest if not given."
    )
    lora_rank: int = option(8, "Of the adapters that train on a pretrained model.", at_least(1))
    max_tokens: int | None = option(
        None, "Cuts a text with its prompt; the longest, up to 256, if not given.", at_least(2)
    )
    clients_per_round: int | None = option(None, "The cohort; all if not given.", at_least(1))
    local_epochs: int = option(1, "A client's passes over its rows in a round.", at_least(1))
    batch_size: int = option(20, "Examples in a local step.", at_least(1))
    client_optimizer: str = option("sgd", "Starts afresh each round.", one_of(*OPTIMIZERS))
    client_lr: float = option(0.05, "The clients' learning rate.", POSITIVE)
    client_lr_decay: float = option(1.0, "Multiplies that rate each round; 1 is off.", SHARE)
    client_momentum: float = option(0.9, "For --client_optimizer=momentum.", FRACTION)
    client_prox: float = option(0.0, "The strength of FedProx's proximal term.", at_least(0))
    table_lr: float | None = option(
        None, "Train embedding tables by sparse SGD at this rate, not by the optimizer.", POSITIVE
    )
    server_optimizer: str = option("sgd", "sgd at 1.0 is FedAvg.", one_of(*OPTIMIZERS))
    server_lr: float = option(1.0, "The server's learning rate.", POSITIVE)
    server_momentum: float = option(0.9, "For --server_optimizer=momentum.", FRACTION)
    server_eps: float | None = option(
        None, "The epsilon of an adaptive server; optax's if not given. FedAdam has 1e-3.", POSITIVE
    )
    client_lr_schedule: str | None = option(
        None, "Of the clients' rates, over rounds.", one_of(*SCHEDULES)
    )
    server_lr_schedule: str | None = option(
        None, "Of the server's rate, over rounds.", one_of(*SCHEDULES)
    )
    warmup_rounds: int = option(
        0, "Rounds of warm-up for each rate with a schedule, or else the clients'.", at_least(0)
    )
    schedule_rounds: int | None = option(
        None,
        "The round at which a schedule reaches 0; the first --rounds if not given.",
        at_least(1),
    )
    weight_decay: float | None = option(
        None, "In local steps, decoupled as in AdamW; only adamw has any if not given.", at_least(0)
    )
    clip_norm: float | None = option(None, "The largest norm of a client's update.", POSITIVE)
    noise_multiplier: float = option(
        0.0, "Above 0, DP-FedAvg with noise of so many --clip_norm on the sum.", at_least(0)
    )
    dp_delta: float = option(
        1e-5,
        "The delta at which epsilon is given.",
        Rule(lambda v: 0 < v < 1, "between 0 and 1"),
        True,
    )
    init_from: str | None = option(
        None, "An .npz file from export, to start from. The run copies it."
    )
    freeze: tuple[str, ...] = option((), "Globs for the paths of leaves that are never trained.")
    weighting: str = option("examples", "How clients count.", one_of("uniform", "examples"))
    aggregator: str = option(
        "mean",
        "How updates combine; krum is multi-Krum.",
        one_of("mean", "median", "trimmed_mean", "krum"),
    )
    assumed_attackers: int = option(1, "In a cohort, for trimmed_mean and krum.", at_least(0))
    scaffold: bool = option(False, "Correct the clients' drift with SCAFFOLD's control variates.")
    selection: str = option(
        "none", "What picks examples: none, flrd, flrd_published, small_loss, random or oracle."
    )
    history: str = option(
        "replay", "What rounds store for later removals.", one_of("replay", "full", "none")
    )
    keep_shares: bool | None = option(
        None,
        "Store means of each client's updates, so that a leaver needs no rows; if not given, for "
        "up to 100 clients.",
        changeable=True,
    )
    compress_history: bool = option(
        False, "Round the history's models and sums, to a third the size."
    )
    compute_dtype: str = option(
        "float32", "Of local steps; state and bases stay float32.", one_of("float32", "bfloat16")
    )
    stream: bool | None = option(
        None, "Send the devices one cohort at a time; automatic if not given.", changeable=True
    )
    rounds_per_dispatch: int | None = option(
        None, "Rounds in one compiled call; automatic if not given.", at_least(1), True
    )
    chunk_size: int | None = option(
        None,
        "Clients trained side by side on a device; automatic if not given.",
        at_least(1),
        True,
    )

    @property
    def pretrained(self) -> hub.Pretrained | None:
        """The language model that `model` names, if it names one."""
        name = self.model.removeprefix(hub.PREFIX)
        return None if name == self.model else hub.Pretrained(name, self.model_revision or "")

    @property
    def decays(self) -> bool:
        """Whether a rate falls to 0 at `schedule_rounds`."""
        return bool({self.client_lr_schedule, self.server_lr_schedule} & {"cosine", "linear"})


@dataclasses.dataclass(frozen=True)
class JobConfig(Options):
    """The seed, how long to train, and what to write on the way."""

    seed: int = option(0, "Keys all randomness but privacy noise.", SEED)
    training_seed: int | None = option(
        None, "Keys initial parameters, cohorts and batches apart from the data's splits.", SEED
    )
    rounds: int = option(50, "Train until the run has this many in all.", at_least(0), True)
    eval_every: int | None = option(
        None, "Rounds between evaluations; automatic if not given, 0 for none.", at_least(0), True
    )
    checkpoint_every: int | None = option(
        None, "Rounds between checkpoints; automatic if not given.", at_least(1), True
    )
    tensorboard: bool = option(False, "Also write metrics for TensorBoard.", None, True)


@dataclasses.dataclass(frozen=True)
class AuditConfig(Options):
    """How many models an audit trains."""

    floor: bool | None = option(
        None,
        "Retrain from a perturbed initialisation too; if not given, where a verdict needs it.",
    )
    leave_one_in: bool | None = option(
        None,
        "Train the run with each leaver alone, so that no other can hide it; if not given, for "
        "each of several leavers that would otherwise pass.",
    )
    num_references: int = option(0, "Retrainings with other seeds, for the spread.", at_least(0))
    strong: bool = option(False, "Add U-LiRA, KLoM and the NeurIPS 2023 score, from shadows.")
    num_shadows: int = option(32, "With --strong, the size of each of three sets.", at_least(8))


class Config(NamedTuple):
    """All the options of a run."""

    data: DataConfig
    train: TrainConfig
    job: JobConfig

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Config":
        """Sorts flat options into their parts, and refuses unknown options.

        Args:
            options: Values by name. The other options take their defaults.
        """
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

    def settled(self, given: Collection[str]) -> "Config":
        """Fills in a new run's defaults that follow from other options.

        Args:
            given: The names of the options that the user or a preset has set.
        """
        train = self.train
        if train.decays:
            horizon = train.schedule_rounds or self.job.rounds
            if horizon <= train.warmup_rounds:
                raise InputError(
                    f"The schedule ends at round {horizon}, and --warmup_rounds is "
                    f"{train.warmup_rounds}. Give a later --schedule_rounds."
                )
            train = dataclasses.replace(train, schedule_rounds=horizon)
        source = train.pretrained
        if source:
            revision = hub.pin(source.name, train.model_revision).revision
            if train.model_revision not in (None, revision):
                raise InputError(
                    f"--model_revision must be a whole commit. That one is {revision}."
                )
            train = dataclasses.replace(train, model_revision=revision)
        if train.noise_multiplier and "weighting" not in given:
            train = dataclasses.replace(train, weighting="uniform")
        return self._replace(train=train)

    def options(self) -> dict[str, Any]:
        """The options, flat."""
        return {key: value for part in self for key, value in dataclasses.asdict(part).items()}

    def changed(self, options: Mapping[str, Any]) -> "Config":
        """Gives a config with other values, unless a value contradicts the training so far.

        Args:
            options: The new values, by name.
        """
        old = self.options()
        named = {
            key: as_named(one, old.get(key) or ())
            for key, one in options.items()
            if isinstance(one, Names)
        }
        new = Config.from_options(old | dict(options) | named)
        for before, after in zip(self, new, strict=True):
            for field in dataclasses.fields(before):  # type: ignore[arg-type]
                stored = getattr(before, field.name)
                given = getattr(after, field.name)
                if (
                    _plain(field, stored) != _plain(field, given)
                    and not field.metadata["changeable"]
                ):
                    raise InputError(
                        f"--{field.name} is {given}, and this run was started with {stored}. "
                        "Leave the flag out, or start a new run in another --workdir."
                    )
        return new

    def idle(self, given: Collection[str], own_options: Collection[str]) -> list[str]:
        """Gives a warning for each given option that has no effect beside the others.

        Args:
            given: The names of the options that the user has set.
            own_options: The `Encoder.own_options` of the run's kind of data.
        """
        data, train = self.data, self.train
        has_backdoor = bool(data.backdoor_clients), "without --backdoor_clients"
        needs = {
            "hidden": (train.model in ("mlp", "transformer"), f"with --model={train.model}"),
            "client_momentum": (
                train.client_optimizer == "momentum",
                "without --client_optimizer=momentum",
            ),
            "server_momentum": (
                train.server_optimizer == "momentum",
                "without --server_optimizer=momentum",
            ),
            "server_eps": (
                train.server_optimizer not in ("sgd", "momentum"),
                f"with --server_optimizer={train.server_optimizer}",
            ),
            "assumed_attackers": (
                train.aggregator in ("trimmed_mean", "krum"),
                f"with --aggregator={train.aggregator}",
            ),
            "lora_rank": (bool(train.pretrained), "without a pretrained --model"),
            "model_revision": (bool(train.pretrained), "without a pretrained --model"),
            "max_tokens": ("max_tokens" in own_options, "on data that is not text"),
            "compress_history": (train.history != "none", "with --history=none"),
            "schedule_rounds": (train.decays, "without a cosine or linear schedule"),
            "dp_delta": (bool(train.noise_multiplier), "without --noise_multiplier"),
            "backdoor_label": has_backdoor,
            "backdoor_fraction": has_backdoor,
            "data_dir": ("/" not in data.dataset, "unless --dataset is a named data set"),
            "user_columns": (
                "user_columns" in own_options,
                "on a table that is not one of ratings",
            ),
            "item_columns": ("item_columns" in own_options, "on data that is not ratings"),
            "category_columns": ("category_columns" in own_options, "on ratings or text"),
            "task": ("task" in own_options, "on ratings or text"),
        }
        return [
            f"--{name} has no effect {why}."
            for name, (acts, why) in needs.items()
            if name in given and not acts
        ]


PARTS = (DataConfig, TrainConfig, JobConfig)


def _plain(field: dataclasses.Field, value: Any) -> Any:
    """A value to compare by: the names of columns have no letter case."""
    return str(value).lower() if "_column" in field.name else value
