"""JSON Lines as the records of a table: one object on each line, whose keys are the columns."""

import json
import re

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.tables.delimited import Record


def holds_objects(source: str, content: bytes) -> bool:
    """Whether its name says so, or it starts as an object with a key, which no header would."""
    is_named = re.search(r"\.(jsonl|ndjson)(\.gz)?$", source.lower())
    return bool(is_named or re.match(rb'\s*\{\s*"[^\n]*"\s*:', content))


def read_objects(source: str, content: bytes) -> tuple[list[str], list[Record]]:
    """The keys of all lines, and each line's cells. A number stays as it is written."""
    objects = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            found = json.loads(line, parse_int=str, parse_float=str) if line.strip() else {}
            # An escape may spell half of a character, which no text can hold.
            json.dumps(found, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            found = error
        if not isinstance(found, dict):
            cause = f" ({getattr(found, 'msg', found)})" * isinstance(found, Exception)
            raise InputError(f"{source}, line {number} is not one JSON object{cause}.")
        objects.append((number, found))
    names = list(dict.fromkeys(key for _, one in objects for key in one))
    return names, [(number, [_cell(one.get(key)) for key in names]) for number, one in objects]


def _cell(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
