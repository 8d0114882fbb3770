"""From a path to bytes and to text. Archives are read in memory: nothing is unpacked to disk."""

import contextlib
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import charset_normalizer

from fedjax_unlearn._internal import limits
from fedjax_unlearn._internal.errors import InputError, name_some

MAX_BYTES = 2**31
TABLE_ENDINGS = {".csv", ".tsv", ".tab", ".dat", ".data", ".jsonl", ".parquet", ".xlsx"}
# The endings that count in a folder from the third reading on.
ALL_TABLE_ENDINGS = TABLE_ENDINGS | {".psv", ".ndjson", ".inter", ".pq"}
# What Windows calls Latin-1 has letters where the standard has control codes.
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Latin-1", "latin_1": "Latin-1"}
_BLOCK = 2**24
# A table is in memory as its bytes, as text, as UTF-8 and as columns.
_COPIES = 4


def read_bytes(path: Path, member: str | None = None) -> tuple[str, bytes]:
    """Returns a file's name for messages, and its unpacked content.

    Args:
        path: A file, which may be a gzip or a zip, or with `member` a folder.
        member: The name of a file in that folder or, at any depth, in that zip.
    """
    if member is not None and path.is_dir():
        path, member = path / member, None
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the table in it.")
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    source = str(path)
    size = path.stat().st_size
    require_small(source, size, size)
    content = path.read_bytes()
    with _unpacking(source):
        if content.startswith(b"PK\x03\x04") and not is_workbook(source, content):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                entry = _choose(source, archive, member)
                require_small(source, size, entry.file_size)
                # `zipfile` stops at the size that the entry declares, true or not.
                source, content = f"{source}/{entry.filename}", archive.read(entry)
        elif member is not None:
            raise InputError(f"{path} is neither a folder nor a zip file that holds {member}.")
        if content.startswith(b"\x1f\x8b"):
            content = _gunzip(source, size, content)
    return source, content


def require_small(source: str, packed: int, unpacked: int) -> None:
    """Refuses a file that is too large, or that expands too much when it is unpacked.

    Args:
        source: The file's name, for messages.
        packed: Its size on disk, in bytes.
        unpacked: Its size once it is unpacked.
    """
    remedy = "Keep fewer rows or columns."
    if unpacked > MAX_BYTES:
        raise InputError(
            f"{source} holds more than the limit of {MAX_BYTES:,} bytes, unpacked. {remedy}"
        )
    limits.require_modest_expansion(source, packed, unpacked)
    limits.require_memory(_COPIES * unpacked, source, remedy)


def is_workbook(source: str, content: bytes) -> bool:
    """Whether a file is an xlsx workbook. A workbook that unpacks to too much is refused.

    Args:
        source: The file's name, for messages.
        content: The file's bytes.
    """
    if not content.startswith(b"PK\x03\x04"):
        return False
    with _unpacking(source), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return False
        require_small(source, len(content), sum(entry.file_size for entry in archive.infolist()))
    return True


def to_utf8(source: str, content: bytes) -> tuple[str, bytes]:
    """Returns the name of a text's encoding, and the text as UTF-8 without a byte order mark.

    Args:
        source: The file's name, for messages.
        content: The file's bytes.
    """
    # With no sample to score, the first encoding that fits wins. Scores misjudge short tables.
    match = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False
    ).best()
    text = "" if match is None else str(match)
    # Latin-1 fits any bytes, even a binary file or damaged UTF-8 behind its byte order mark.
    if match is None or "\0" in text or text.startswith("ï»¿"):
        raise InputError(
            f"{source} is not a table that can be read: it is binary, damaged, or in an unusual "
            "encoding. Save it as CSV in UTF-8, as xlsx or as Parquet."
        )
    return _ENCODINGS[match.encoding], text.encode()


@contextlib.contextmanager
def _unpacking(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # `zipfile` raises `RuntimeError` for a password or an unknown compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{source} cannot be unpacked ({error}). Get a sound copy.") from error


def _choose(source: str, archive: zipfile.ZipFile, member: str | None) -> zipfile.ZipInfo:
    """The entry of that name or, without one, the archive's only table."""
    paths = {entry: PurePosixPath(entry.filename) for entry in archive.infolist()}
    # macOS adds a hidden twin of each file.
    files = [one for one in paths if not one.is_dir() and not paths[one].name.startswith(".")]
    if member is None:
        found = [one for one in files if paths[one].suffix.lower() in TABLE_ENDINGS] or files
    else:
        found = [one for one in files if paths[one].name == member]
    if len(found) != 1:
        names = name_some(one.filename for one in found or files) or "nothing"
        raise InputError(
            f"{source} should hold exactly one {member or 'table'}, and it holds {names}. "
            "Unpack it and name the file that you mean."
        )
    return found[0]


def _gunzip(source: str, packed: int, content: bytes) -> bytes:
    """Measures before it keeps anything, so that an oversized file cannot fill the memory."""
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
        while stream.read(_BLOCK):
            require_small(source, packed, stream.tell())
    return gzip.decompress(content)
