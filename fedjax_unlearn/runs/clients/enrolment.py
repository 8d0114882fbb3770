"""Reads a run's data, picks its first clients, and recognises their rows at later commands."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn import kinds
from fedjax_unlearn._internal import files, hashing, hub
from fedjax_unlearn._internal.errors import InputError, name_some, require_among
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data import partitions, sources
from fedjax_unlearn.data.dataset import Columns, Dataset
from fedjax_unlearn.data.population import Population, Splits
from fedjax_unlearn.kinds.encoder import Encoder, Fitting
from fedjax_unlearn.runs import presets
from fedjax_unlearn.runs.clients.members import Setup
from fedjax_unlearn.runs.config import IN_MEMORY, Config, DataConfig, Names, as_named
from fedjax_unlearn.runs.storage.manifest import File, Manifest, Membership
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.tables import spelling
from fedjax_unlearn.tables.table import READING

log = logging.getLogger(__name__)

_SYNTHETIC_CLIENTS = 10
_READ = contextvars.ContextVar[dict[tuple[str, str | None], Dataset]]("data sets read")


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Lets several steps on one run share one reading of its data."""
    token = _READ.set({})
    try:
        yield
    finally:
        _READ.reset(token)


def with_absolute_paths(options: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the paths among some options absolute, so that they hold from any folder.

    Args:
        options: Options of `train`, by name.
    """
    options = dict(options)
    for key in ("dataset", "data_dir", "init_from", "public_dataset"):
        if options.get(key) is not None and (
            key == "data_dir" or options[key] not in (*sources.NAMES, IN_MEMORY)
        ):
            options[key] = str(files.local_path(options[key], key).expanduser().resolve())
    model = options.get("model")
    if isinstance(model, str) and model.startswith(hub.PREFIX):
        name = model.removeprefix(hub.PREFIX)
        if name.startswith((".", "~", "/")) or Path(name).is_dir():
            options["model"] = f"{hub.PREFIX}{Path(name).expanduser().resolve()}"
    return options


def enrol(options: Mapping[str, Any], given: Any = None) -> tuple[Config, Population, Membership]:
    """Reads a new run's data, settles the options that depend on it, and picks the clients.

    Args:
        options: The options of `train` that were given.
        given: The data, if it is an object in memory.
    """
    preset = presets.preset_for(str(options.get("dataset", DataConfig.dataset)))
    options = preset.options | with_absolute_paths(options)
    dataset = _load(Config.from_options(options), given, READING)
    for key in ("exclude_clients", "backdoor_clients"):
        if isinstance(options.get(key), Names):
            options[key] = as_named(options[key], dataset.owners or ())
    kind = kinds.named(dataset.kind)
    config = Config.from_options({**kind.defaults, **options, **dataset.settled})
    kind.require_options(config.options())
    config = config.settled(options)
    data, seed = config.data, config.job.seed
    scheme = data.partition or ("iid" if dataset.owners is None else "natural")

    if scheme == "natural":
        if dataset.owners is None:
            raise InputError(f"{data.dataset} has no client ids of its own. Use --partition=iid.")
        owners = dataset.owners
        unknown = hashing.lowest(owners, data.num_unknown, "unknown", seed)
        others = owners.keys() - set(unknown)
        if not others or len(others) < (data.num_clients or 0):
            raise InputError(
                f"The data has {len(owners):,} clients, too few for "
                f"--num_unknown={data.num_unknown} and --num_clients={data.num_clients or 1}. "
                "Ask for fewer."
            )
        sampled = hashing.lowest(others, data.num_clients or len(others), "sample", seed)
    else:
        count = data.num_clients or _SYNTHETIC_CLIENTS
        data = dataclasses.replace(data, num_clients=count)
        owners = partitions.partition(scheme, dataset.train.labels, count + data.num_unknown, seed)
        sampled = list(owners)[:count]
        unknown = list(owners)[count:]

    config = config._replace(data=dataclasses.replace(data, partition=scheme))
    population = Population(dataset, owners, _splits(config))
    require_among(data.exclude_clients, owners, "the data (--exclude_clients)")
    require_among(data.backdoor_clients, set(sampled), "training (--backdoor_clients)")
    _check_backdoor(dataset, data)
    members = sorted(set(sampled) - set(data.exclude_clients))
    unknown = sorted(set(unknown) - set(data.exclude_clients))
    if not members:
        raise InputError("--exclude_clients leaves nobody to train. Keep at least one client.")
    passed_over = sorted(owners.keys() - {*members, *unknown})
    membership = Membership([], {}, {}, unknown, passed_over)
    return config, population, membership.admitting(population.fingerprints(members), 0)


def require_unaltered(
    manifest: Manifest, population: Population, but: Collection[str] = ()
) -> None:
    """Refuses data in which a client's rows differ from the rows that it trained on.

    Args:
        manifest: The run as it is stored.
        population: The data, by client.
        but: Clients that are not checked.
    """
    altered = population.altered(manifest.membership.fingerprints, but)
    dataset = manifest.config.data
    if not altered:
        return
    missing = [name for name in altered if name not in population.owners]
    if set(altered) <= grown(manifest.membership, population).keys():
        raise InputError(
            f"The data of client {name_some(altered)} has changed in {dataset.dataset}: it has "
            'more rows. "update" adds them.'
        )
    if missing:
        twins = look_alikes(missing, population.owners.keys() - manifest.membership.members.keys())
        hint = f" It has {name_some(twins.values())}, but ids are text." if twins else ""
        raise InputError(
            f"The data of client {name_some(missing)} is missing from {dataset.dataset}.{hint} "
            'If the client has left, "forget" removes it without its rows, and "update '
            '--accept_changes" takes the data as it is now. Otherwise point --dataset or '
            "--data_dir at an unchanged copy."
        )
    raise InputError(
        f"The data of client {name_some(altered)} has changed in {dataset.dataset} since training, "
        'in its values or in the order of its rows. "update --accept_changes" takes the data as it '
        "is now, and removes the lost rows from the model. Otherwise point --dataset or --data_dir "
        "at an unchanged copy."
    )


def public_encoder(
    config: Config, population: Population, setup: Setup, given: Any
) -> Encoder | None:
    """Makes the encoder of a run that may not fit to its clients' rows, or else gives `None`.

    An encoder is released with the model and without noise, so a private run needs public rows.

    Args:
        config: The run's options.
        population: The data, by client.
        setup: The run's model and task.
        given: The public rows, if they are an object in memory.
    """
    data, dataset = config.data, population.dataset
    if data.public_dataset is None and not config.train.noise_multiplier:
        return None

    def public_rows() -> Dataset:
        if data.public_dataset is not None:
            public = dataclasses.replace(data, dataset=data.public_dataset, task=setup.task)
            found = load_unowned(config._replace(data=public), given, dataset.reading)
            if found.kind != dataset.kind:
                raise InputError(
                    f"--public_dataset is read as {found.kind}, and the data as {dataset.kind}. "
                    "Lay both out alike."
                )
            return found
        if data.dataset in sources.NAMES:
            return dataset
        raise InputError(
            "Private training cannot fit the classes, categories and scales to the clients' rows, "
            "since those are released with the model and would give rows away. Give "
            "--public_dataset a file like your data with public or made-up rows: each class and "
            "category at least once, and numbers of the usual size."
        )

    fitting = Fitting(setup.options, setup.task)
    encoder = kinds.named(dataset.kind).fit_public(public_rows, fitting, columns_of(config))
    # Given no rows, an encoder learns only how the data is laid out, such as in chats.
    return encoder and encoder.extended(dataset, np.arange(0))


def load_unowned(config: Config, given: Any, reading: int) -> Dataset:
    """Reads rows that belong to nobody, such as public rows, and so need no column of clients.

    Args:
        config: The run's options, with the rows' place as `dataset`.
        given: The rows, if they are an object in memory.
        reading: The number of the rules to read by.
    """
    data = config.data
    try:
        return _load(config, given, reading)
    except InputError:
        if data.client_column is None:
            raise
    return _load(
        config._replace(data=dataclasses.replace(data, client_column=None)), given, reading
    )


def load_population(store: Store, manifest: Manifest, given: Any) -> Population:
    """Reads a stored run's data again. Nothing is checked against the fingerprints yet.

    Args:
        store: The run's folder.
        manifest: The run as it is stored.
        given: The data, if it is an object in memory.
    """
    data = manifest.config.data
    dataset = _load(manifest.config, given, manifest.reading)
    owners = dataset.owners
    if manifest.partition is not None:
        owners = _find_rows(dataset, read_partition(store, manifest.partition))
    if owners is None:
        raise InputError(f"{data.dataset} has no client ids, and this run's data had.")
    membership = manifest.membership
    return Population(
        dataset, owners, _splits(manifest.config), membership.erasures, membership.growth
    )


def save_partition(store: Store, hashes: Mapping[str, np.ndarray]) -> File:
    """Stores synthetic clients by the hashes of their rows, so that erasing rows shifts nothing.

    Args:
        store: The run's folder.
        hashes: The hashes of each client's rows.
    """
    ends = np.cumsum([len(one) for one in hashes.values()])
    words = np.concatenate(list(hashes.values()))
    return store.write(
        "partition",
        "rows.npz",
        lambda path: np.savez(path, ids=list(hashes), ends=ends, hashes=words),
    )


def read_partition(store: Store, file: File) -> dict[str, np.ndarray]:
    """Reads the hashes of each synthetic client's rows.

    Args:
        store: The run's folder.
        file: The manifest's entry for the file.
    """
    with np.load(store.checked(file), allow_pickle=False) as stored:
        groups = np.split(stored["hashes"], stored["ends"][:-1])
        return dict(zip(stored["ids"].tolist(), groups, strict=True))


def columns_of(config: Config) -> Columns:
    """Picks the options that say what a table's columns mean.

    Args:
        config: The run's options.
    """
    return Columns(*(getattr(config.data, name) for name in Columns._fields))


def _splits(config: Config) -> Splits:
    return Splits(config.job.seed, *(getattr(config.data, name) for name in Splits._fields[1:]))


def _load(config: Config, given: Any, reading: int) -> Dataset:
    if config.data.dataset == IN_MEMORY:
        return kinds.load(given, None, columns_of(config), config.train.model, reading)
    place = (config.data.dataset, config.data.data_dir)
    known = _READ.get({})
    if place not in known:
        known[place] = kinds.load(*place, columns_of(config), config.train.model, reading)
    return known[place]


def _find_rows(dataset: Dataset, hashes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Finds each client's rows by content, for the clients that have any left."""
    present, rows = np.unique(dataset.row_hashes, return_index=True)
    owners = {}
    for name, wanted in hashes.items():
        at = np.searchsorted(present, wanted).clip(max=len(present) - 1)
        found = present[at] == wanted
        if found.any():
            owners[name] = rows[at[found]]
    return owners


def grown(membership: Membership, population: Population) -> dict[str, int]:
    """Finds the clients that have gained rows after their own, with how many rows they had.

    Args:
        membership: Who is in the run.
        population: The data, by client.
    """
    counts = {
        name: population.rows_before_growth(name, membership.fingerprints[name])
        for name in population.altered(membership.fingerprints)
    }
    return {name: count for name, count in counts.items() if count}


def look_alikes(ids: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Pairs ids with other ids that a spreadsheet or a typist could have made of them.

    Args:
        ids: The ids to find twins of.
        others: The ids to search.
    """

    def plain(name: str) -> object:
        number = spelling.to_number(name, ".")
        return number if abs(number) < 2**53 else "".join(spelling.folded(name).split())

    known = {plain(name): name for name in others} if ids else {}
    return {name: known[plain(name)] for name in ids if known and plain(name) in known}


def _check_backdoor(dataset: Dataset, data: DataConfig) -> None:
    if not data.backdoor_clients:
        return
    if not task_of(dataset.train.labels).has_classes:
        raise InputError("A backdoor needs classes, and this is regression. Leave it out.")
    count = len(np.unique(dataset.train.labels))
    if data.backdoor_label >= count:
        raise InputError(f"--backdoor_label is {data.backdoor_label}; it must be under {count}.")
