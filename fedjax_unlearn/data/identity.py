"""Hashes of what rows hold, by which a run knows them again. They are part of the run format."""

import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.tables import TextTable, spelling
from fedjax_unlearn.tables.cells import Vocabulary


def of_values(values: np.ndarray) -> np.ndarray:
    """`[n]` hashes of numbers or texts."""
    if values.dtype.kind in "iuf":
        return hashing.mix(values.astype(np.float64).view(np.uint64))
    texts, codes = np.unique(values, return_inverse=True)
    return _of_texts(texts)[codes]


def of_rows(inputs: np.ndarray) -> np.ndarray:
    """A random linear hash of each row's float32 bits, taken in blocks that stay in cache."""
    width = inputs[0].size
    factors = hashing.random_words(width, "row", inputs.shape[1:]) | np.uint64(1)
    step = max(1, 2**16 // width)
    blocks = (
        np.ascontiguousarray(inputs[at : at + step], np.float32).reshape(-1, width).view(np.uint32)
        for at in range(0, len(inputs), step)
    )
    return np.concatenate([bits.astype(np.uint64) @ factors for bits in blocks])


def of_column_as_first_read(table: TextTable, name: str) -> np.ndarray:
    """Numbers count by their float32 value, under the decimal mark of the whole file."""
    (numbers, is_text), (vocabulary, codes) = table.parse(name), table.cells(name)
    with np.errstate(over="ignore"):
        hashes = of_values(np.where(np.isnan(numbers), np.nan, numbers).astype(np.float32) + 0)
    used, positions = np.unique(codes[is_text], return_inverse=True)
    hashes[is_text] = _of_texts(vocabulary.texts[used])[positions]
    return _named(hashes, name)


def of_column(table: TextTable, name: str) -> np.ndarray:
    """Each cell counts by itself, so that no other row, which may be erased, bears on its hash.

    Numbers count by value, so a table that is saved again keeps its hashes. `0150` is text.
    """
    vocabulary, codes = table.cells(name)
    numbers = _numbers(vocabulary, commas_group=table.delimiter == ",")
    numbers[[spelling.is_padded(text) for text in vocabulary.texts]] = np.nan
    return _named(_of_cells(vocabulary, numbers)[codes], name)


def of_column_loosely(table: TextTable, name: str) -> np.ndarray:
    """Hashes that are the same however a cell is written: `1,250`, `1.250` and `1250` share one.

    So do a date's spellings. They serve for random draws, where equal hashes do no harm.
    """
    vocabulary, codes = table.cells(name)
    numbers, (early, late) = _numbers(vocabulary, commas_group=True), vocabulary.days
    with np.errstate(all="ignore"):
        thousands = np.nan_to_num(np.log10(np.abs(numbers)) // 3).clip(0, 5)
    numbers = numbers / 1000**thousands
    if (is_date := ~np.isnan(days := np.fmin(early, late))).any():
        numbers[is_date] = _either_order(days[is_date])
    return _named(_of_cells(vocabulary, numbers)[codes], name)


def _either_order(days: np.ndarray) -> np.ndarray:
    """A number for each date that is the same with its day and its month swapped."""
    dates = np.floor(days).astype(np.int64).astype("M8[D]")
    months = dates.astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    day = (dates - months).astype(np.int64)
    date = 1024 * year + 32 * np.minimum(day, month) + np.maximum(day, month)
    return 1440.0 * date + np.floor(1440 * (days % 1) + 1e-3)


def _numbers(vocabulary: Vocabulary, commas_group: bool) -> np.ndarray:
    """Each cell's value under whichever mark gives it one. A lone point is a decimal mark."""
    point = vocabulary.numbers(".")
    if not vocabulary.has_commas and not (np.isnan(point) & ~vocabulary.missing).any():
        return point.copy()
    comma = vocabulary.numbers(",")
    prefers_comma = vocabulary.commas & ~np.isnan(comma) & (not commas_group)
    return np.where(np.isnan(point) | prefers_comma, comma, point)


def _of_cells(vocabulary: Vocabulary, numbers: np.ndarray) -> np.ndarray:
    """Fractions count by their float32 value, which is all that some formats keep."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.where(numbers % 1 == 0, numbers, numbers.astype(np.float32))
    hashes = of_values(np.where(np.isnan(rounded), np.nan, rounded + 0))
    is_text = np.isnan(numbers) & ~vocabulary.missing
    hashes[is_text] = _of_texts(vocabulary.texts[is_text])
    return hashes


def _of_texts(texts: np.ndarray) -> np.ndarray:
    return np.array([hashing.hash_of(text) for text in texts], np.uint64)


def _named(hashes: np.ndarray, name: str) -> np.ndarray:
    return hashing.mix(hashes ^ np.uint64(hashing.hash_of(" ".join(name.lower().split()))))
