"""Recognises the columns that identify people, whose values a model must not store by default."""

import re

from fedjax_unlearn.tables.table import TextTable

DETAILS = re.compile(
    r"(^|[^a-z])((first|last|sur|user)?name|e?-?mail|(tele)?phone|mobile|ssn|iban|passport|address)"
    r"([ _]?(number|no|nr))?$"
)
"""Matches the `words_of` a column that may hold a personal detail, or else something harmless."""

_NAMES = re.compile(
    r"(^|[^a-z])(first|last|sur|given|family|middle|maiden|full|nick|user|profile|screen|person"
    r"|patient|client|customer|employee|student|reviewer|author|contact)[ _-]?name$|^name$"
)
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_LONG_NUMBER = re.compile(r"(?!\d+[.,]\d+$)[A-Z]{0,2}[+(]{0,2}(\d[ ()./-]{0,2}){7}[\w ./-]*")


def words_of(name: str) -> str:
    """A column's name in lower case, with a space where a capital began a word.

    Args:
        name: As the file writes it.

    Examples:
        >>> words_of("reviewerName")
        'reviewer name'
    """
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def identifies(table: TextTable, name: str) -> bool:
    """Whether a column holds people's names, e-mail addresses, or numbers such as a phone's.

    Args:
        table: The rows to judge by.
        name: The column.
    """
    vocabulary, codes = table.cells(name)
    words = words_of(table.find(name))
    is_detail = bool(DETAILS.search(words))
    if not is_detail and not _NAMES.search(words) and "@" not in "".join(vocabulary.texts):
        return False
    values = table.categories(name)[0]
    if not values or table.date_order(name) is not None or table.has_unclear_dates(name):
        return False
    if 2 * sum(bool(_EMAIL.fullmatch(one)) for one in values) > len(values):
        return True
    if is_detail and 2 * sum(bool(_LONG_NUMBER.fullmatch(one)) for one in values) > len(values):
        return True
    # A count of calls is no phone number, and `has_last_name` holds no names.
    is_text = table.lenient().parse(name)[1]
    if 2 * is_text.sum() <= (~vocabulary.missing)[codes].sum() or len(values) <= 2:
        return False
    return bool(_NAMES.search(words)) or (is_detail and 2 * len(values) > len(table))
