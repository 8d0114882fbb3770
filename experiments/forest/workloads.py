"""The forest experiments' data, one-hot as the authors' code needs it, and their results file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from fedjax_unlearn._internal import hashing
from fedjax_unlearn.tables import Schema, TextTable, named, read_table


class Workload(NamedTuple):
    """Training and test rows, as float32 inputs and labels of 0 and 1."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def load(name: str, data_dir: Path) -> Workload:
    """`adult` with its own test set, or `bank-marketing` with a fifth of its rows held out."""
    if name == "adult":
        train, test, label = named.read_adult(data_dir / name)
    else:
        table, label = read_table(data_dir / name / "bank-additional-full.csv"), "y"
        order, cut = hashing.permutation(len(table), name), len(table) // 5
        train, test = table.take(order[cut:]), table.take(order[:cut])
    assert test is not None
    schema = Schema.fit(train, train.names_without(label))

    def encode(rows: TextTable) -> tuple[np.ndarray, np.ndarray]:
        return schema.encode(rows), rows.categories(label)[1]

    return Workload(*encode(train), *encode(test))


def enlarged(data: Workload, times: int) -> Workload:
    """Synthetic rows like these, `times` as many. Copies would make a forest look too stable.

    A row swaps half its numbers for those of other rows, is jittered in the column with the most
    values, and draws its label from a boosted model of the real data.
    """
    rng = np.random.default_rng(times)
    model = HistGradientBoostingClassifier(random_state=0).fit(data.x, data.y)
    sizes = np.array([len(np.unique(column)) for column in data.x.T])
    x = np.tile(data.x, (times, 1))
    for column in np.flatnonzero(sizes > 2):
        swapped = rng.random(len(x)) < 0.5
        x[swapped, column] = rng.choice(data.x[:, column], swapped.sum())
    x[:, sizes.argmax()] += rng.normal(0, 0.01, len(x))
    y = rng.random(len(x)) < model.predict_proba(x)[:, 1]
    return data._replace(x=x, y=y.astype(np.int32))


def record(part: str, figures: dict[str, Any], path: str | None) -> None:
    """Prints one part's figures to four digits, and keeps them in a results file, if any."""
    figures = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(figures, indent=1))
    if path:
        results = json.loads(Path(path).read_text()) if Path(path).exists() else {}
        Path(path).write_text(json.dumps(results | {part: figures}, indent=1) + "\n")
