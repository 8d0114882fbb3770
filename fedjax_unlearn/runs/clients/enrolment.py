"""Who takes part: a run's first clients, later newcomers, and the rows of synthetic clients."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_unlearn import hashing, hub, paths
from fedjax_unlearn.data import partitions, sources
from fedjax_unlearn.data.dataset import Dataset
from fedjax_unlearn.data.population import Population, Splits
from fedjax_unlearn.data.tabular import Columns
from fedjax_unlearn.errors import InputError, name_some, require_among
from fedjax_unlearn.runs import presets
from fedjax_unlearn.runs.clients import language
from fedjax_unlearn.runs.config import IN_MEMORY, Config, DataConfig, Names, as_named
from fedjax_unlearn.runs.storage.manifest import Erasure, File, Manifest, Roster
from fedjax_unlearn.runs.storage.store import Store
from fedjax_unlearn.tables import spelling
from fedjax_unlearn.tables.table import READING
from fedjax_unlearn.tasks import task_of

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
    """The options with paths that hold from any folder."""
    options = dict(options)
    for key in ("dataset", "data_dir", "init_from"):
        if options.get(key) is not None and (
            key == "data_dir" or options[key] not in (*sources.NAMES, IN_MEMORY)
        ):
            options[key] = str(paths.local(options[key], key).expanduser().resolve())
    if isinstance(model := options.get("model"), str) and model.startswith(hub.PREFIX):
        name = model.removeprefix(hub.PREFIX)
        if name.startswith((".", "~", "/")) or Path(name).is_dir():
            options["model"] = f"{hub.PREFIX}{Path(name).expanduser().resolve()}"
    return options


def enrol(options: Mapping[str, Any], given: Any = None) -> tuple[Config, Population, Roster]:
    """Reads a new run's data, settles the options that depend on it, and picks the clients."""
    preset = presets.preset_for(str(options.get("dataset", DataConfig.dataset)))
    options = preset.options | with_absolute_paths(options)
    dataset = _load(Config.from_options(options), given, READING)
    for key in ("exclude_clients", "backdoor_clients"):
        if isinstance(options.get(key), Names):
            options[key] = as_named(options[key], dataset.owners or ())
    defaults = presets.RECOMMENDER if dataset.catalogue else presets.TEXT if dataset.is_text else {}
    config = Config.from_options(defaults | options | dict(dataset.settled))
    language.require_fit(config, dataset.is_text)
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
        if dataset.catalogue is not None:
            raise InputError("Ratings have one client per user. Use --partition=natural.")
        data = dataclasses.replace(
            data, num_clients=(count := data.num_clients or _SYNTHETIC_CLIENTS)
        )
        owners = partitions.partition(scheme, dataset.train.labels, count + data.num_unknown, seed)
        sampled, unknown = list(owners)[:count], list(owners)[count:]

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
    return (
        config,
        population,
        _admit(Roster([], {}, {}, unknown, passed_over), population, members, 0),
    )


def admit_newcomers(manifest: Manifest, population: Population) -> tuple[Roster, list[str]]:
    """The roster with the clients that the run has not met, and with members' further rows.

    Both count from the next round on. Returns it with the newcomers.
    """
    roster = manifest.roster
    if manifest.partition is not None:
        raise InputError(
            f"This run's clients are synthetic (--partition={manifest.config.data.partition}), so "
            "new rows belong to nobody. Only a run on data with client ids can be updated."
        )
    if back := [name for name in manifest.forgotten if name in population.owners]:
        raise InputError(
            f"Client {name_some(back)} was forgotten, and {manifest.config.data.dataset} has "
            "rows with that id. Erase those rows; a forgotten id cannot join again."
        )
    grown = _grown(roster, population)
    require_unaltered(manifest, population, but=grown)
    steps = {c: [*roster.growth.get(c, ()), [len(roster.intakes), n]] for c, n in grown.items()}
    roster = dataclasses.replace(
        roster,
        erasures=[_pruned(one, population) for one in roster.erasures],
        fingerprints=roster.fingerprints | {c: str(population.fingerprint(c)) for c in grown},
        growth=roster.growth | steps,
    )
    new = sorted(population.owners.keys() - {*roster.members, *roster.unknown, *roster.passed_over})
    for name, leaver in look_alikes(new, manifest.forgotten).items():
        log.warning(
            f"Client '{name}' joins, and looks like '{leaver}', which was forgotten. If they are "
            f'the same, run "forget --clients={name}" before training goes on.'
        )
    return (_admit(roster, population, new, manifest.round) if new or grown else roster), new


def require_unaltered(
    manifest: Manifest, population: Population, but: Collection[str] = ()
) -> None:
    """Refuses data in which a member's rows differ from those that it trained on."""
    if altered := population.altered(manifest.roster.fingerprints, but):
        missing = [name for name in altered if name not in population.owners]
        if set(altered) <= _grown(manifest.roster, population).keys():
            raise InputError(
                f"The data of client {name_some(altered)} has changed in "
                f'{manifest.config.data.dataset}: it has more rows. "update" adds them.'
            )
        twins = look_alikes(missing, population.owners.keys() - manifest.roster.members.keys())
        hint = f" It has {name_some(twins.values())}, but ids are text." if twins else ""
        raise InputError(
            f"The data of client {name_some(missing or altered)} "
            f"{'is missing from' if missing else 'has changed in'} {manifest.config.data.dataset} "
            f"since training{'' if missing else ', in its values or in the order of its rows'}"
            f".{hint} Point --dataset or --data_dir at an unchanged copy, or remove the client "
            'with "forget --method=retrain", which does without its rows.'
        )


def load_population(store: Store, manifest: Manifest, given: Any) -> Population:
    """Reads a stored run's data again. Nothing is checked against the fingerprints yet."""
    data = manifest.config.data
    dataset = _load(manifest.config, given, manifest.reading)
    if manifest.partition is not None:
        owners = _find_rows(dataset, read_partition(store, manifest.partition))
    elif (owners := dataset.owners) is None:  # type: ignore[assignment]
        raise InputError(f"{data.dataset} has no client ids, and this run's data had.")
    roster = manifest.roster
    return Population(dataset, owners, _splits(manifest.config), roster.erasures, roster.growth)


def save_partition(store: Store, hashes: Mapping[str, np.ndarray]) -> File:
    """Stores synthetic clients by the hashes of their rows, so that erasing rows shifts nothing."""
    ends = np.cumsum([len(one) for one in hashes.values()])
    words = np.concatenate(list(hashes.values()))
    return store.write(
        "partition",
        "rows.npz",
        lambda path: np.savez(path, ids=list(hashes), ends=ends, hashes=words),
    )


def read_partition(store: Store, file: File) -> dict[str, np.ndarray]:
    """The hashes of each synthetic client's rows."""
    with np.load(store.checked(file), allow_pickle=False) as stored:
        groups = np.split(stored["hashes"], stored["ends"][:-1])
        return dict(zip(stored["ids"].tolist(), groups, strict=True))


def _splits(config: Config) -> Splits:
    return Splits(config.job.seed, *(getattr(config.data, name) for name in Splits._fields[1:]))


def _load(config: Config, given: Any, reading: int) -> Dataset:
    columns = Columns(*(getattr(config.data, name) for name in Columns._fields))
    as_ratings = config.train.model == "recommender"
    if config.data.dataset == IN_MEMORY:
        return sources.load(given, None, columns, as_ratings, reading)
    place, known = (config.data.dataset, config.data.data_dir), _READ.get({})
    if place not in known:
        known[place] = sources.load(*place, columns, as_ratings, reading)
    return known[place]


def _find_rows(dataset: Dataset, hashes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Finds each client's rows by content, for the clients that have any left."""
    present, rows = np.unique(dataset.row_hashes, return_index=True)
    owners = {}
    for name, wanted in hashes.items():
        at = np.searchsorted(present, wanted).clip(max=len(present) - 1)
        if (found := present[at] == wanted).any():
            owners[name] = rows[at[found]]
    return owners


def _grown(roster: Roster, population: Population) -> dict[str, int]:
    """For each member that has more rows after those that it had, how many it had."""
    counts = {
        name: population.rows_before_growth(name, roster.fingerprints[name])
        for name in population.altered(roster.fingerprints)
    }
    return {name: count for name, count in counts.items() if count}


def look_alikes(ids: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Those of the others that a spreadsheet or a typist could have made of these ids."""

    def plain(name: str) -> object:
        number = spelling.to_number(name, ".")
        return number if abs(number) < 2**53 else "".join(spelling.folded(name).split())

    known = {plain(name): name for name in others} if ids else {}
    return {name: known[plain(name)] for name in ids if known and plain(name) in known}


def _pruned(erasure: Erasure, population: Population) -> Erasure:
    """The erasure without the hashes of rows that the user has erased since."""
    everything, rows = population.after([]), {}
    for name, hashes in erasure.rows.items():
        present = {
            f"{word:016x}" for word in population.dataset.row_hashes[everything.rows(name, "all")]
        }
        if left := sorted(present.intersection(hashes)):
            rows[name] = left
    return erasure._replace(rows=rows)


def _admit(roster: Roster, population: Population, clients: list[str], round: int) -> Roster:
    return dataclasses.replace(
        roster,
        intakes=[*roster.intakes, round],
        members=roster.members | dict.fromkeys(clients, len(roster.intakes)),
        fingerprints=roster.fingerprints | {c: str(population.fingerprint(c)) for c in clients},
    )


def _check_backdoor(dataset: Dataset, data: DataConfig) -> None:
    labels = dataset.train.labels
    if data.backdoor_clients and not task_of(labels).has_classes:
        raise InputError("A backdoor needs classes, and this is regression. Leave it out.")
    if data.backdoor_clients and data.backdoor_label >= (count := len(np.unique(labels))):
        raise InputError(f"--backdoor_label is {data.backdoor_label}; it must be under {count}.")
