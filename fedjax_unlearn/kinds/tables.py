"""Tables: columns of numbers, dates and categories, of which one column is the label.

A table becomes an array, so its encoder extends that of arrays. `tables.Schema` types the columns.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.tasks import task_of
from fedjax_unlearn.data import tabular
from fedjax_unlearn.data.dataset import Dataset, Examples
from fedjax_unlearn.data.population import Population
from fedjax_unlearn.data.sources import Source
from fedjax_unlearn.data.tabular import Cells
from fedjax_unlearn.kinds.arrays import ArrayEncoder, in_class_order, moments, rows_with_classes
from fedjax_unlearn.kinds.encoder import Fitting
from fedjax_unlearn.models.refitting import Affine, positions
from fedjax_unlearn.tables import Schema, TextTable, named
from fedjax_unlearn.tables.features import Feature
from fedjax_unlearn.tables.table import FIRST_READING, SECOND_READING

log = logging.getLogger(__name__)

_ROWS_SAMPLED = 512
_VALUES_SAMPLED = 2**24
# Half the curvature at which the default rate diverges, for batches of the default size.
_STEEP = 10
_USUAL_BATCH = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableEncoder(ArrayEncoder):
    """Encodes a table's columns. It has at most one `divisor`, and a `shift` of 0.

    Attributes:
        schema: The fitted columns.
        convention: How labels such as `1,250` were read.
    """

    kind: ClassVar[str] = "table"
    own_options: ClassVar[tuple[str, ...]] = ("client_column", "category_columns", "task")
    schema: Schema
    convention: str = ""

    @classmethod
    def read(cls, source: Source) -> Dataset | None:
        content, columns = source.content, source.columns
        if isinstance(content, named.TrainTest):
            label = columns.label_column or content.label_column
            train = dataclasses.replace(content.train, reading=source.reading)
            test = content.test and dataclasses.replace(content.test, reading=source.reading)
            return tabular.from_table(train, columns._replace(label_column=label), test)
        return tabular.from_table(content, columns) if isinstance(content, TextTable) else None

    @classmethod
    def fit(cls, dataset: Dataset, rows: np.ndarray, fitting: Fitting) -> "TableEncoder":
        examples = dataset.train if fitting.is_strict else _lenient(dataset.train)
        table, names, category_columns, label = examples.inputs
        has_typing_rows = dataset.reading > FIRST_READING and fitting.typing_rows is not None
        typing = table.take(fitting.typing_rows if has_typing_rows else rows)
        if fitting.is_strict and dataset.reading > SECOND_READING:
            held_out = [one.inputs.table for one in (dataset.test, dataset.validation) if one]
            cells = examples.inputs._replace(table=typing)
            tabular.require_plain_meaning(cells, fitting.task, held_out)
        schema = Schema.fit(table.take(rows), names, category_columns, typing)
        encoder = cls((schema.width,), (), schema=schema)
        if label is None:
            has_classes = task_of(examples.labels).has_classes
        else:
            is_category = label in map(table.find, category_columns)
            has_classes = _has_classes(typing, label, is_category, fitting.task)
            encoder = dataclasses.replace(encoder, convention=typing.convention(label))
        if has_classes:
            labels = encoder._labels(examples.take(rows_with_classes(rows, fitting)))
            return dataclasses.replace(encoder, classes=in_class_order(labels))

        encoder = dataclasses.replace(encoder, classes=None)
        values = encoder._labels(examples.take(rows))
        mean, scale = moments(values[~np.isnan(values)])
        if label is not None and isinstance(fitting.options.model, str):
            count = min(len(rows), _ROWS_SAMPLED, max(2, _VALUES_SAMPLED // schema.width))
            sample = table.take(rows[np.linspace(0, len(rows) - 1, count, dtype=int)])
            divisor = _shrinkage(schema.encode(sample))
            if divisor:
                encoder = dataclasses.replace(encoder, shift=(0.0,), divisor=divisor)
        return dataclasses.replace(encoder, mean=mean, scale=scale)

    def encode(self, examples: Examples, dataset: Any = None) -> Examples:
        # A leaver's rows may have a word in a column of numbers, which then counts as missing.
        is_table = isinstance(examples.inputs, Cells)
        return super().encode(_lenient(examples) if is_table else examples)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"kind": ArrayEncoder.kind, "schema": self.schema.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return super().from_json({**stored, "schema": Schema.from_json(stored["schema"])})

    def example_size(self, dataset: Dataset) -> int:
        self.schema.require_room(dataset.train.inputs.table)
        return super().example_size(dataset)

    def describe(self, population: Population, clients: Sequence[str]) -> list[str]:
        table = population.dataset.train.inputs.table
        target = "a number (see --task)"
        if self.classes is not None:
            target = f"{len(self.classes):,} classes: {name_some(self.classes)}"
        log.info(f"{self.schema.describe(table, len(population.owners))}\n  Label: {target}")
        found = self.schema.warnings(table.take(np.sort(population.rows_of(clients, "train"))))
        dataset = population.dataset
        for examples in filter(None, (dataset.test, dataset.validation)):
            self._inputs(examples.inputs)  # A missing column or a typo is refused now, not later.
        return found + self._about_classes(dataset)

    def review(self, dataset: Dataset, rows: np.ndarray) -> list[str]:
        self.schema.require_room(dataset.train.inputs.table)
        table = dataset.train.inputs.table.take(rows)
        self.schema.encode(table)  # Held-out rows must fit the types too.
        return self.schema.strangers(table)

    def changes_from(self, before: Self) -> list[str]:
        found = super().changes_from(before)
        if before.convention and self.convention and before.convention[0] != self.convention[0]:
            found.append(f"the labels' decimal mark is {self.convention[0]!r}")
        return found + self.schema.changes_from(before.schema)

    def input_map(self, before: Self, raw: Examples) -> Affine | None:
        if (before.schema, before.divisor) == (self.schema, self.divisor):
            return None
        (old_divisor,) = before.divisor or (1.0,)
        (new_divisor,) = self.divisor or (1.0,)
        table = raw.inputs.table.lenient()
        pairs = zip(before.schema.columns, self.schema.columns, strict=True)
        matrices, offsets = zip(*(_column_map(*pair, table) for pair in pairs), strict=True)
        matrix = sparse.block_diag(matrices, format="csr") * (new_divisor / old_divisor)
        return Affine(sparse.csr_array(matrix), np.concatenate(offsets) / old_divisor)

    def _given_inputs(self, inputs: Any) -> np.ndarray:
        encoded = self._inputs(Cells(inputs) if isinstance(inputs, TextTable) else inputs)
        for warning in self.schema.strangers(inputs):
            log.warning(warning)
        return encoded

    def _inputs(self, inputs: Any) -> np.ndarray:
        if not isinstance(inputs, Cells):
            names = name_some(column.name for column in self.schema.columns)
            raise InputError(f"This model was trained on a table. Give it one with {names}.")
        encoded = self.schema.encode(inputs.table)
        return np.divide(encoded, self.divisor[0], out=encoded) if self.divisor else encoded

    def _labels(self, examples: Examples) -> np.ndarray:
        cells = examples.inputs
        if cells.label is None:
            return examples.labels
        read_fn = tabular.label_values if self.classes is None else tabular.class_names
        return read_fn(cells.table, cells.label, self.convention)

    def _checked_labels(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        examples = dataset.train.take(rows)
        self._inputs(examples.inputs)  # A word among numbers is refused now, not later.
        return self._labels(examples)


def _lenient(examples: Examples) -> Examples:
    """The same examples, in which a cell that fits no type counts as missing."""
    cells = examples.inputs
    return examples._replace(inputs=cells._replace(table=cells.table.lenient()))


def _has_classes(table: TextTable, label: str, is_category: bool, task: str | None) -> bool:
    """Settles whether the label column holds classes, and refuses labels that do not fit."""
    task = task or ("classification" if is_category else tabular.guess_task(table, label))
    has_classes = task == "classification"
    if not (is_category and has_classes):
        table.labels(label)  # Refuses a typo among numbers.
    if not has_classes:
        tabular.label_values(table, label)
    return has_classes


def _shrinkage(inputs: np.ndarray) -> tuple[float, ...]:
    """A power of two to divide `[n, features]` by, if there are many or they move together.

    Gradient descent on a squared error diverges once its rate exceeds the inverse of the largest
    eigenvalue of a batch's second moments. That is about the data's, plus its trace over the batch.
    """
    gram = inputs.astype(np.float64) @ inputs.T / len(inputs)
    excess = (np.linalg.eigvalsh(gram)[-1] + np.trace(gram) / _USUAL_BATCH) / _STEEP
    return (2.0 ** math.ceil(math.log2(excess) / 2),) if excess > 1 else ()


def _column_map(old: Feature, new: Feature, table: TextTable) -> Affine:
    """A column's input map, which is exact unless its type or its tails' compression differs."""
    matrix = sparse.lil_array((new.width, old.width))
    offset = np.zeros(old.width)
    if old.has_gaps and new.has_gaps:
        matrix[-1, -1] = 1
    if old.categories is not None and new.categories is not None:
        kept = positions(old.categories, new.categories)
        matrix[np.flatnonzero(kept >= 0), kept[kept >= 0]] = 1
    elif old._replace(mean=new.mean, scale=new.scale, has_gaps=new.has_gaps) == new:
        own = np.arange(new.width - new.has_gaps)
        matrix[own, own] = 1
        matrix[0, 0] = new.scale / old.scale
        offset[0] = (new.mean - old.mean) / old.scale
        if new.has_gaps:  # A missing value is 0 under both scales.
            matrix[-1, 0] = -offset[0]
    else:
        encoded = [np.zeros((len(table), one.width)) for one in (old, new)]
        for column, inputs in zip((old, new), encoded, strict=True):
            if column.width:
                column.encode(table, inputs)
        with_constant = np.column_stack([encoded[1], np.ones(len(table))])
        solution = np.linalg.lstsq(with_constant, encoded[0])[0]
        return Affine(sparse.coo_array(solution[:-1]), solution[-1])
    return Affine(matrix.tocoo(), offset)
