"""Starts a model from given arrays, and holds some of its leaves."""

import dataclasses
import fnmatch
import hashlib
import logging
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, freeze

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run's model starts. Equal starts share their compiled programs.

    Attributes:
        patterns: Globs for the paths of the leaves that are never trained.
        seed: Gives a frozen leaf its values, if the `arrays` do not.
        arrays: By path, as `export` writes them.
        digest: Stands for the arrays in a comparison.
    """

    patterns: tuple[str, ...] = ()
    seed: int = 0
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)
    digest: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        digest = hashlib.sha256()
        for path, array in sorted(self.arrays.items()):
            digest.update(f"{path} {array.dtype} {array.shape}".encode() + array.tobytes())
        object.__setattr__(self, "digest", digest.hexdigest())

    def applied_to(self, model: Model) -> Model:
        """Gives a model these starting weights. A leaf that no array fits starts as usual.

        Args:
            model: The model.
        """
        if not self.arrays and not self.patterns:
            return model
        # The arrays may have been trained on clients' data, so they are not compiled in.
        given = self._fitting(model)
        held = model
        if self.patterns:
            key = jax.random.key(np.uint32(self.seed), impl="threefry2x32")
            held = freeze(model, _whole_start(model, given, key), *self.patterns)
        gaps = dict.fromkeys(held.frozen or ())
        given = {path: array for path, array in given.items() if path not in gaps}
        stats = {path: array for path, array in given.items() if path.split("/")[0] == "stats"}
        bare = model._replace(frozen=None)
        return held._replace(
            init_fn=Partial(_start_params, bare, given, gaps),
            init_stats_fn=model.init_stats_fn
            and Partial(_start_stats, bare.without_start(), stats),
        )

    def check(self, model: Model, num_outputs: int) -> None:
        """Refuses the arrays of another model. Only the head may differ, and it starts afresh.

        Args:
            model: The model.
            num_outputs: The width of the model's head.
        """
        shapes = _shapes(model)
        foreign = [path for path in self.arrays if path not in shapes]
        if foreign:
            raise InputError(
                f"--init_from has {name_some(foreign)}, and the model has no such parameter. Its "
                f"own are {name_some(shapes)}."
            )
        for path, array in self.arrays.items():
            if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
                raise InputError(f"--init_from has values at {path} that are not finite numbers.")
            is_head = shapes[path] == (*array.shape[:-1], num_outputs)
            if array.shape != shapes[path] and not is_head:
                raise InputError(
                    f"--init_from has {path} of shape {array.shape}, and the model's is "
                    f"{shapes[path]}. Use the same --model and inputs, or leave that array out."
                )
        fresh = self.fresh(model) if self.arrays else []
        if fresh:
            log.warning(f"--init_from gives no {name_some(fresh)}, which start afresh.")
            held = [x for one in self.patterns for x in fnmatch.filter(fresh, one)]
            if held:
                log.warning(f"--freeze holds {name_some(held)} at random values.")

    def fresh(self, model: Model) -> list[str]:
        """Lists the paths of the leaves that no array starts.

        Args:
            model: The model.
        """
        return sorted(_shapes(model).keys() - self._fitting(model).keys())

    def _fitting(self, model: Model) -> dict[str, np.ndarray]:
        shapes = _shapes(model)
        return {
            path: array for path, array in self.arrays.items() if array.shape == shapes.get(path)
        }


def _filled(tree: PyTree, given: Mapping[str, np.ndarray], prefix: str = "") -> PyTree:
    return trees.map_named(
        lambda path, x: jnp.asarray(given.get(_key(prefix, path), x), jnp.result_type(x)), tree
    )


@jax.jit
def _whole_start(model: Model, given: Mapping[str, np.ndarray], key: jax.Array) -> PyTree:
    return _filled(model.init_fn(key), given)


def _start_params(
    model: Model, given: Mapping[str, np.ndarray], gaps: Mapping[str, None], key: jax.Array
) -> PyTree:
    return _filled(trees.replace(model.init_fn(key), gaps), given)


def _start_stats(model: Model, given: Mapping[str, np.ndarray], key: jax.Array) -> PyTree:
    assert model.init_stats_fn is not None
    return _filled(model.init_stats_fn(key), given, "stats")


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    key = jax.random.key(0)
    params = jax.eval_shape(lambda: model.whole(model.init_fn(key)))
    stats = model.init_stats_fn and jax.eval_shape(model.init_stats_fn, key)
    return {
        _key(prefix, path): leaf.shape
        for prefix, tree in (("", params), ("stats", stats))
        for path, leaf in trees.flatten(tree).items()
    }


def _key(prefix: str, path: str) -> str:
    return "/".join(filter(None, (prefix, path))) or "params"
