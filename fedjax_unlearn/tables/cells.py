"""One column of text, stored as its distinct values, so that each is examined only once."""

import collections
import functools
import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np

from fedjax_unlearn.tables import dates, spelling


class Vocabulary:
    """The distinct cells of a column of a file, and what each would be as a number."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = np.array(texts, dtype=object)
        self._numbers: dict[str, np.ndarray] = {}

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """Which cells spell a missing value."""
        return np.array([text.lower() in spelling.MISSING for text in self.texts], bool)

    @functools.cached_property
    def has_commas(self) -> bool:
        """Whether any cell has a comma in it."""
        return "," in "".join(self.texts)

    @functools.cached_property
    def commas(self) -> np.ndarray:
        """Which cells do."""
        return np.array(["," in text for text in self.texts] if self.has_commas else False, bool)

    @functools.cached_property
    def days(self) -> np.ndarray:
        """`[2, cells]`, each as a date with the day first and with the month first, or NaN."""
        days, is_text = np.full((2, len(self.texts)), np.nan), np.isnan(self.numbers("."))
        days[:, is_text] = dates.to_days(self.texts[is_text])
        return days

    @property
    def unclear(self) -> np.ndarray:
        """Which cells are one number with a decimal point, and another with a comma."""
        return np.abs(self.numbers(".") - self.numbers(",")) > 0

    def numbers(self, mark: str) -> np.ndarray:
        """Each cell's value under this decimal mark, or NaN."""
        if mark not in self._numbers:
            numbers = np.full(len(self.texts), np.nan)
            numbers[~self.missing] = spelling.to_numbers(self.texts[~self.missing].tolist(), mark)
            self._numbers[mark] = numbers + 0.0  # Minus zero is zero.
        return self._numbers[mark]

    def lean(self, counts: np.ndarray | int = 1) -> int:
        """How many more cells are numbers only with a decimal comma than only with a point."""
        comma, point = (~np.isnan(self.numbers(mark)) for mark in ",.")
        return int(np.sum(counts * (comma.astype(int) - point)))


class Collector:
    """Gathers a column, a block of rows at a time."""

    def __init__(self) -> None:
        self._index: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self._blocks = [np.empty(0, np.int32)]

    def extend(self, cells: Sequence[str]) -> None:
        """Appends cells as they stand in the file."""
        self._blocks.append(np.fromiter(map(self._index.__getitem__, cells), np.int32, len(cells)))

    def finish(self) -> tuple[Vocabulary, np.ndarray]:
        """The distinct cells without their stray spaces, and each row's position among them."""
        tidy: dict[str, int] = {}
        texts = (unicodedata.normalize("NFC", text.strip()) for text in self._index)
        merged = np.fromiter((tidy.setdefault(text, len(tidy)) for text in texts), np.int32)
        return Vocabulary(list(tidy)), merged[np.concatenate(self._blocks)]
