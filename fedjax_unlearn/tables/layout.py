"""What the names in a folder of data say: which files are held out, and whose each file is."""

import collections
import logging
import os
import re
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from fedjax_unlearn._internal.errors import InputError, name_some

log = logging.getLogger(__name__)

USES = ("train", "test", "validation")
IMAGE_ENDINGS = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}

_NO_DATA = (".", "__", "_temporary", "_spark_metadata")
_ABOUT = ("readme", "license", "licence", "citation", "changelog")
_SPLIT = re.compile(
    r"(?:^(?:split=)?|[-_. ])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|holdout)"
    r"|(?P<validation>val|valid|validation|dev|eval))(?:[-_ ]?(?:set|data))?(?=$|[-_. \d])",
    re.IGNORECASE,
)
_SHARD = re.compile(r"[-_]?\d+-of-\d+.*")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_MAX_DEPTH = 8


class Entry(NamedTuple):
    """One file of a folder of data.

    Attributes:
        path: The file.
        use: One of `USES`.
        names: The names of its subfolders, and then its own, without the words that gave its use.
    """

    path: Path
    use: str
    names: tuple[str, ...]

    @property
    def partition(self) -> dict[str, str]:
        """The columns that subfolders such as `client=7` give, as Spark and pandas write them."""
        pairs = (name.split("=", 1) for name in self.names[:-1] if "=" in name)
        unquote = urllib.parse.unquote
        return {unquote(key): "" if cell == _NO_VALUE else unquote(cell) for key, cell in pairs}


def ending(name: str) -> str:
    """A data file's ending before any ".gz", or nothing for a hidden, lock or read-me file.

    Args:
        name: The file's name.
    """
    name = name.lower().removesuffix(".gz")
    suffix = Path(name).suffix
    is_about = name.startswith(_ABOUT) and suffix not in IMAGE_ENDINGS
    return "" if is_about or name.startswith((".", "~$")) else suffix


def stem(path: Path | str) -> str:
    """A file's name without its ending.

    Args:
        path: A file, which may be gzipped.

    Examples:
        >>> stem("sites/st. mary.csv.gz")
        'st. mary'
    """
    return Path(Path(path).name.removesuffix(".gz")).stem


def files_in(folder: Path, endings: Collection[str]) -> list[Path]:
    """Lists a folder's own data files in order.

    Args:
        folder: Its subfolders are not searched.
        endings: Such as ".csv".
    """
    return sorted(one for one in folder.iterdir() if ending(one.name) in endings and one.is_file())


def all_files(folder: Path, depth: int = _MAX_DEPTH) -> list[Path]:
    """Lists a folder's content in order, with that of the subfolders that may hold data.

    Args:
        folder: The folder of data.
        depth: How many levels of subfolders to search.
    """
    subfolders = _subfolders(folder) if depth else []
    return sorted(
        [*folder.iterdir(), *(x for one in subfolders for x in all_files(one, depth - 1))]
    )


def commonest(folder: Path, formats: Sequence[Collection[str]]) -> Collection[str]:
    """Picks the format of which a folder has the most files, at any depth.

    Args:
        folder: The folder of data.
        formats: The endings of each format. The first wins a tie.
    """
    counts = collections.Counter(ending(one.name) for one in all_files(folder))
    return max(formats, key=lambda endings: sum(counts[one] for one in endings))


def flat_entries(folder: Path, endings: Collection[str]) -> list[Entry]:
    """Lists a folder's own data files, all for training, as the second reading does.

    Args:
        folder: Its subfolders are not searched.
        endings: Such as ".csv".
    """
    return [Entry(path, "train", (stem(path),)) for path in files_in(folder, endings)]


def entries(folder: Path, endings: Collection[str], by_file: bool = True) -> list[Entry]:
    """Lists a folder's data files in order or, if it has none, those in its subfolders.

    Args:
        folder: The folder of data.
        endings: Such as ".csv".
        by_file: Whether a file's own name may give its use, as a subfolder's may.
    """

    def walk(folder: Path, use: str, names: tuple[str, ...], depth: int) -> list[Entry]:
        files = files_in(folder, endings)
        subfolders = [one.name for one in _subfolders(folder)] if depth < _MAX_DEPTH else []
        if "_delta_log" in subfolders:
            raise InputError(
                f"{folder} is a Delta table, whose files may hold rows that were deleted. Save it "
                "as plain Parquet."
            )
        if files:
            if subfolders:
                log.info(f"{folder}: the subfolder {name_some(subfolders, 3)} is not used.")
            stems = [stem(one) for one in files]
            uses = _uses(folder, stems, False) if by_file else {x: ("", x) for x in stems}
            marks = (uses[one] for one in stems)
            return [
                Entry(path, own or use or "train", (*names, rest))
                for path, (own, rest) in zip(files, marks, strict=True)
            ]
        found = []
        # Within a split, a subfolder `train` is a client or a class.
        uses = {x: ("", x) for x in subfolders} if use else _uses(folder, subfolders, True)
        for name, (own, rest) in uses.items():
            # A folder that only wraps all the others, such as `data`, is no client.
            is_wrapper = len(subfolders) == 1 and not names and not use and "=" not in name
            inner = (*names, rest) if rest and not is_wrapper else names
            found += walk(folder / name, own or use, inner, depth + 1)
        return found

    return walk(folder, "", (), 0)


def by_use(folder: Path, found: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Groups files by their use, and says which are held out. Some must be for training.

    Args:
        folder: The folder of data.
        found: Its files.
    """
    groups = {use: [one for one in found if one.use == use] for use in USES}
    if found and not groups["train"]:
        raise InputError(
            f"{folder} has only files whose names mark them as held out, such as "
            f"{found[0].path}. To train on them, rename them, or name one file as --dataset."
        )
    for use in USES[1:]:
        if groups[use]:
            names = name_some((one.path.relative_to(folder) for one in groups[use]), 1)
            log.info(f"The {use} set is {names}, which is not trained on.")
    return {use: own for use, own in groups.items() if own or use == "train"}


def client_ids(found: Sequence[Entry]) -> list[str] | None:
    """Gives each file's client: its outermost subfolder, or else its own name.

    Args:
        found: The files of one use.

    Returns:
        `None` if the names say nothing of clients, as with `train.csv` or a partitioned table.
    """
    ids = [one.names[0] for one in found]
    first = found[0]
    # `mnist_train.csv` names a data set, and `alice_train.csv` beside others names a client.
    is_whole = len(found) == 1 and first.use == "train" and first.names != (stem(first.path),)
    if "" in ids or first.partition or (is_whole and len(first.names) == 1):
        return None
    counts = collections.Counter((one.path.parent, stem(one.path)) for one in found)
    own_files = [one for one in found if len(one.names) == 1]
    twice = {one.names[0] for one in own_files if counts[one.path.parent, stem(one.path)] > 1}
    if twice:
        raise InputError(
            f"{first.path.parent} has several files for client {name_some(sorted(twice))}. "
            "Keep one."
        )
    splits = [name for name in ids if name.lower() in (*USES, "val")]
    if splits:
        raise InputError(
            f"Each name in {first.path.parent} would be a client, and {name_some(splits)} looks "
            "like a split of the data. Rename it, or name one file as --dataset."
        )
    return ids


def use_of(name: str) -> tuple[str, str]:
    """Splits a name into the use that it gives, if any, and the rest.

    Args:
        name: Of a folder, or of a file without its ending.

    Examples:
        >>> use_of("alice_val"), use_of("train-00000-of-00002"), use_of("contest")
        (('validation', 'alice'), ('train', ''), ('', 'contest'))
    """
    is_partition = "=" in name and not name.lower().startswith("split=")
    name = name if is_partition else _SHARD.sub("", name)
    match = None if is_partition else _SPLIT.search(name)
    if not match:
        return "", name
    return str(match.lastgroup), (name[: match.start()] + name[match.end() :]).strip("-_. ")


def _subfolders(folder: Path) -> list[Path]:
    """Without hidden folders, Spark's working folders, and runs that were stored among the data."""
    with os.scandir(folder) as children:
        found = [Path(one) for one in children if one.is_dir()]
    kept = (one for one in found if not one.name.startswith(_NO_DATA))
    return sorted(one for one in kept if not (one / "run.json").exists())


def _uses(folder: Path, names: Sequence[str], are_folders: bool) -> dict[str, tuple[str, str]]:
    """The `use_of` each name among its siblings, which tell a split from a class `train`."""
    marks = {name: use_of(name) for name in names}
    uses = {use for use, _ in marks.values()}
    unmarked = [name for name, (use, _) in marks.items() if not use]
    are_bare = not any(rest for use, rest in marks.values() if use)
    if not unmarked and ("train" in uses or are_bare):
        return marks
    if "train" in uses and len(uses) > 2:
        if are_folders and are_bare:
            log.info(f"{folder}: the subfolder {name_some(unmarked, 3)} is not used.")
            return {name: mark for name, mark in marks.items() if mark[0]}
        raise InputError(
            f"{folder} is split into training and held-out data by name, and "
            f"{name_some(unmarked, 3)} belongs to neither. Move it out, or put 'train' in its name."
        )
    found = {}
    for name, (use, rest) in marks.items():
        # Without a `train`, a client may be called `Val`, and a class `valid`.
        is_plain = not rest and (use == "test" or name.lower().startswith("validation"))
        is_held_out = use != "train" and (is_plain or rest in unmarked)
        found[name] = (use, rest) if is_held_out or not use else ("", name)
    return found
