"""A way to read a table from text or bytes."""

import pytest

from fedjax_unlearn.tables import read_table


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Saves content as `data.csv` and reads it."""
    path = tmp_path_factory.mktemp("tables") / "data.csv"

    def save_and_read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return save_and_read
