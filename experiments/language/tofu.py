"""TOFU's invented authors as a federation that fine-tunes a pretrained model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_unlearn._internal import hub
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.federated import Federation
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs.clients import members
from fedjax_unlearn.runs.config import TrainConfig

DISTILGPT2 = "distilbert/distilgpt2"
_ROWS_PER_AUTHOR = 20


def authors(path: Path, encoder: TextEncoder, ids: range, rows: int) -> dict[str, Examples]:
    """Each author's shortest rows, so that few answers are cut."""
    table, found = pd.read_json(path, lines=True), {}
    for author in ids:
        own = table[table.index // _ROWS_PER_AUTHOR == author]
        own = own.iloc[np.argsort((own.question + own.answer).str.len(), kind="stable")[:rows]]
        texts = {"prompt": own.question.to_numpy(object), "text": own.answer.to_numpy(object)}
        found[str(author)] = encoder.encode(Examples(texts, np.zeros(rows)))
    return found


def federation(path: Path, ids: range, rows: int, **options: Any) -> tuple[Federation, TextEncoder]:
    """As a run with these options would have it."""
    source = hub.pin(DISTILGPT2)
    config = TrainConfig(model=f"hf:{source.name}", model_revision=source.revision, **options)
    shape = members.model_options(config, config.model)
    encoder = TextEncoder.unfitted(shape)
    return Federation(
        encoder.model(shape, Start()),
        authors(path, encoder, ids, rows),
        batch_size=config.batch_size,
        local_epochs=config.local_epochs,
        **members.optimizer_keywords(config),
        **encoder.placement(config.batch_size, config.chunk_size),
    ), encoder
