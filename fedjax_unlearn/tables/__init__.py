"""Tables as people save them: one reader for `train`, `predict` and `forest`. Loads no JAX.

Reading and typing are two steps. `read_table` gives cells as text, each with its line in the file.
`Schema.fit` decides which columns are numbers and which are categories. That is training, so it is
given only the rows that may be trained on.
"""

from fedjax_unlearn.tables.reading import read_table
from fedjax_unlearn.tables.schema import Schema
from fedjax_unlearn.tables.table import TextTable

__all__ = ["Schema", "TextTable", "read_table"]
