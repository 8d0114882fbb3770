"""A run's options as a model of arrays, tables or ratings."""

import functools
from typing import Any

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.encoders import ArrayEncoder, RatingsEncoder
from fedjax_unlearn.federated import Model
from fedjax_unlearn.models import ModelSpec, adapters, recommender, registry
from fedjax_unlearn.models.pretrained import Start


# Cached, so that equal options give the same objects, and nothing is compiled again.
@functools.lru_cache(maxsize=16)
def build(
    name: Any,
    hidden: tuple[int, ...],
    dtype: str,
    encoder: ArrayEncoder | RatingsEncoder,
    start: Start,
) -> Model:
    """The model that takes this encoder's inputs, from the run's starting weights."""
    if isinstance(encoder, RatingsEncoder):
        if name != "recommender":
            raise InputError("That --model does not take ratings. Use --model=recommender.")
        model = recommender.recommender(dict(encoder.vocabularies))
    else:
        spec = ModelSpec(encoder.input_shape, len(encoder.classes or [0]), encoder.task)  # type: ignore[arg-type]
        model = registry.build_model(name, spec, hidden, encoder.dtype)
    model = adapters.computing_in(dtype, adapters.scaled(model, encoder.mean, encoder.scale))
    return start.applied_to(model)
