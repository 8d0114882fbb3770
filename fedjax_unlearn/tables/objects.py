"""Splits JSON into records: one object on each line, or one document that holds a table."""

import json
import re
from typing import Any

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables.spelling import Record
from fedjax_unlearn.tables.table import SECOND_READING

_ARRAY = re.compile(rb'\s*\[\s*\{\s*"')


def holds_objects(source: str, content: bytes) -> bool:
    """Whether a file is JSON: it is named so, or starts with an object that has a key.

    Args:
        source: The file's name.
        content: The file's text, in UTF-8.
    """
    is_named = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", source.lower())
    return bool(is_named or _ARRAY.match(content) or re.match(rb'\s*\{\s*"[^\n]*"\s*:', content))


def read_objects(source: str, content: bytes, reading: int) -> tuple[list[str], list[Record], str]:
    """Returns the keys of all objects, a record for each, and what to call a record's place.

    Args:
        source: The file's name, for messages.
        content: JSON Lines or a JSON document, in UTF-8. A number stays as it is written.
        reading: The version of the rules to read by.
    """
    found: list[Any] = []
    word = "line"
    is_lines = re.match(rb"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\S", content)
    is_document = _ARRAY.match(content) or re.search(r"\.json(\.gz)?$", source.lower())
    if is_document and not is_lines and content.strip():
        found, word = _rows_of(source, _parse(source, content, 1)), "record"
    else:
        for number, line in enumerate(content.splitlines(), 1):
            found.append(_parse(source, line, number) if line.strip() else ())
    for number, one in enumerate(found, 1):
        if not isinstance(one, dict | tuple):
            raise InputError(f"{source}, {word} {number} is not one JSON object.")
    objects = [(number, one) for number, one in enumerate(found, 1) if isinstance(one, dict)]
    names = list(dict.fromkeys(key for _, one in objects for key in one))
    records = [(at, [as_cell(one.get(key), reading) for key in names]) for at, one in objects]
    return names, records, word


def as_cell(value: object, reading: int) -> str:
    """Writes a value as a cell. A list or a record becomes its JSON.

    Args:
        value: From JSON, or from a Parquet column.
        reading: The version of the rules to read by.
    """
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool) and reading > SECOND_READING:
        return str(value)  # As pandas writes it to CSV.
    return json.dumps(value, ensure_ascii=False, default=str)


def _parse(source: str, content: bytes, first_line: int) -> Any:
    try:
        found = json.loads(content, parse_int=str, parse_float=str)
        # An escape may spell half of a character, which no text can hold.
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise InputError(f"{source}, line {line} is not one JSON object ({cause}).") from error
    return found


def _rows_of(source: str, document: Any) -> list[Any]:
    """The objects of an array, which may stand under a key; or of pandas' `to_json` by columns."""
    if isinstance(document, list):
        return document
    values = list(document.values()) if isinstance(document, dict) else []
    arrays = [one for one in values if isinstance(one, list) and one and isinstance(one[0], dict)]
    if len(arrays) == 1:
        return arrays[0]
    are_columns = values and all(
        isinstance(one, dict) and one.keys() == values[0].keys() for one in values
    )
    if are_columns and all(map(str.isdecimal, values[0])):
        return [{name: column[row] for name, column in document.items()} for row in values[0]]
    raise InputError(
        f"{source} is JSON that is neither a table nor in LEAF's layout. Save one object for each "
        'row, as pandas does with to_json(orient="records").'
    )
