"""Shared set-up: two CPU devices, and the folder of real data sets."""

import os
from pathlib import Path

import pytest

# Set before JAX loads, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets; the test is skipped where it is absent."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("FEDJAX_UNLEARN_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"No data sets in {folder}; set FEDJAX_UNLEARN_TEST_DATA.")
    return folder
