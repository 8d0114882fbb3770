"""What a user should hear about a table's columns. None of it changes a model."""

import re
from collections.abc import Sequence

import numpy as np

from fedjax_unlearn._internal.errors import name_some
from fedjax_unlearn.tables import margins, spelling
from fedjax_unlearn.tables.features import Feature
from fedjax_unlearn.tables.table import TextTable

# In fewer rows than this, values that all differ are no sign of anything.
_ENOUGH_ROWS = 20
# A column that is named like an id and has no more values than this is a list of kinds.
_FEW_CODES = 50
_KEYS = re.compile(r"(^|[^a-z])(id|uuid|guid|key|nbr|nr|no|number|code)\.?$")
_PERSONAL = re.compile(r"(^|[^a-z])((first|last|sur|user)?name|e-?mail|phone|ssn|iban)$")


def about_rows(table: TextTable) -> list[str]:
    """A warning if a row that was kept looks like a sum of others."""
    values, codes = table.categories(table.names[0])
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    for at, value in enumerate(values):
        if margins.SUMS.fullmatch(value) and (counts[at] == 1 or "total" in value.lower()):
            place = table.place(int((codes == at).argmax()))
            return [f"{place} looks like a row of totals. If it is, delete it."]
    return []


def about_column(table: TextTable, column: Feature) -> str | None:
    """The one warning that a column most deserves, for the rows that it was fitted to."""
    name = table.find(column.name)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    if column.calendar:
        if (
            odd := np.isnan(column.values(table.lenient())) & (table.categories(name)[1] >= 0)
        ).any():
            return (
                f"{table.place(int(odd.argmax()))}: column '{name}' holds dates and also "
                f"{name_some(np.unique(table.text(name)[odd]), 3)}, which count as missing."
            )
        return None
    if column.categories is None:
        return _about_numbers(table, name, words, column.values(table))
    if not column.categories:
        return f"Column '{name}' is empty, so the model does not use it."
    if table.has_unclear_dates(name):
        return (
            f"Column '{name}' has dates such as {column.categories[0]!r}, and nothing shows "
            "whether the day or the month comes first. They are read as categories. "
            "Write them as 2024-12-31."
        )
    count, is_named = len(column.categories), _KEYS.search(words) or _PERSONAL.search(words)
    mostly_differ = 2 * count > len(table) and (is_named or len(table) >= _ENOUGH_ROWS)
    if mostly_differ or (count > _FEW_CODES and _PERSONAL.search(words)):
        return _is_an_id(name)
    if mixed := _mixed(column.categories):
        return (
            f"Column '{name}' holds numbers and also {name_some(mixed, 3)}, so all its values are "
            "read as categories."
        )
    if alike := _alike(column.categories):
        return (
            f"Column '{name}' has {name_some(alike, 3)}, which differ only in letter case, width "
            "or a full stop, and are read as different categories."
        )
    return None


def _about_numbers(table: TextTable, name: str, words: str, numbers: np.ndarray) -> str | None:
    numbers = numbers[~np.isnan(numbers)]
    if len(distinct := np.unique(numbers)) < 3 or (distinct % 1).any():
        return None
    is_key = bool(_KEYS.search(words)) and not words.endswith("code")
    if len(distinct) == len(numbers) >= _ENOUGH_ROWS:
        rising = np.mean(np.diff(numbers) > 0)
        if np.diff(distinct).mean() < 2 or not 0.05 <= rising <= 0.95:
            return _is_an_id(name)
    is_long = distinct[0] >= 1000
    if is_key and (len(distinct) == len(numbers) or (len(distinct) > _FEW_CODES and is_long)):
        return _is_an_id(name)
    if _PERSONAL.search(words) and distinct[0] >= 10**5:
        return _is_an_id(name)
    is_padded = any(spelling.is_padded(one) and len(one) > 2 for one in table.categories(name)[0])
    if is_padded or re.search(r"(^|[^a-z])(id|code|zip|postcode)$", words):
        return (
            f"Column '{name}' is read as quantities. If it holds codes, name it in "
            "--category_columns."
        )
    return None


def _is_an_id(name: str) -> str:
    return (
        f"Column '{name}' looks like a name or an id, which a model can only memorise. "
        f"Leave it out with --ignore_columns={name!r}."
    )


def _mixed(categories: Sequence[str]) -> list[str]:
    """The text values among categories of which at least half are numbers."""
    texts = [one for one in categories if not spelling.is_number(one)]
    return texts if 2 * len(texts) <= len(categories) else []


def _alike(categories: Sequence[str]) -> list[str]:
    """The spellings of one category that is written in several ways, if there is one."""
    spellings: dict[str, list[str]] = {}
    for one in categories:
        spellings.setdefault(spelling.folded(one), []).append(one)
    return next((own for own in spellings.values() if len(own) > 1), [])
