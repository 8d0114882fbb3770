"""The two-tower recommender of He's study, with a text CNN over the title."""

from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Model, Table, squared_error

# A user's row is its own. Items and words are shared, and damped where few clients met them.
TABLES = (
    Table("embeddings/user", "user", private=True),
    Table("embeddings/item", "item", gain=20.0, prior=15.0),
    Table("embeddings/title", "title", prior=3.0),
)

# What a rare item or word starts with is noise that few ratings would ever correct.
_SPREADS = {"item": 0.01, "title": 0.03}


class TitleCNN(nn.Module):
    """Convolutions of several widths over word embeddings, and the maximum over time."""

    widths: tuple[int, ...] = (2, 3, 4, 5)
    num_filters: int = 8

    @nn.compact
    def __call__(self, words: jax.Array, mask: jax.Array) -> jax.Array:
        init = nn.initializers.normal(0.1)
        num_widths = len(self.widths)
        kernel = self.param("kernel", init, (words.shape[-1], sum(self.widths) * self.num_filters))
        bias = self.param("bias", nn.initializers.zeros, (num_widths, self.num_filters))
        size, length, _ = words.shape
        span = max(self.widths)

        # Narrow filters end in zeros, so that one product with whole windows serves them all.
        taps = kernel.reshape(len(kernel), -1, self.num_filters).swapaxes(0, 1)
        parts = jnp.split(taps, np.cumsum(self.widths)[:-1])
        filters = jnp.concatenate(
            [jnp.pad(x, ((0, span - len(x)), (0, 0), (0, 0))) for x in parts], -1
        )
        filters = filters.reshape(-1, bias.size)
        words = words.reshape(size * length, -1)

        def responses(starts: jax.Array) -> jax.Array:
            windows = jnp.take(words, starts[:, None] + np.arange(span)[None], 0, mode="clip")
            return windows.reshape(len(starts), -1) @ filters

        def everywhere() -> jax.Array:
            return responses(jnp.arange(mask.size))

        def at_words() -> jax.Array:
            places = jnp.where(mask.ravel(), jnp.cumsum(mask.ravel()) - 1, room)
            starts = jnp.zeros(room, int).at[places].set(jnp.arange(mask.size), mode="drop")
            return responses(starts).at[places].get(mode="clip")

        # Most of a title is padding, at which no window starts.
        room = 4 * size + 16
        if room < mask.size:
            found = jax.lax.cond(mask.sum() <= room, at_words, jax.checkpoint(everywhere))
        else:
            found = everywhere()
        fits = np.arange(length)[:, None] + np.repeat(self.widths, self.num_filters) <= length
        found = jnp.where(mask[..., None] & fits[None], found.reshape(size, length, -1), -jnp.inf)
        return nn.relu(found.max(1) + bias.reshape(1, -1))


class Towers(nn.Module):
    """A user tower and an item tower over embedded fields; the rating is their dot product."""

    dropout_rate: float = 0.5

    @nn.compact
    def __call__(
        self, embedded: Mapping[str, jax.Array], title_mask: jax.Array, train: bool
    ) -> jax.Array:
        def dense(field: str, x: jax.Array) -> jax.Array:
            # A positive bias lets the gradient reach a row that is still zero.
            return nn.relu(nn.Dense(32, bias_init=nn.initializers.constant(0.1), name=field)(x))

        user = [
            dense(field, x) for field, x in sorted(embedded.items()) if field.startswith("user")
        ]
        title = TitleCNN(name="title")(embedded["title"], title_mask)
        item = [
            dense("item", embedded["item"]),
            dense("genres", embedded["genres"].sum(1)),
            nn.Dropout(self.dropout_rate, deterministic=not train)(title),
        ]
        user_vector = nn.tanh(nn.Dense(200, name="user_tower")(jnp.concatenate(user, -1)))
        item_vector = nn.tanh(nn.Dense(200, name="item_tower")(jnp.concatenate(item, -1)))
        bias = self.param("bias", nn.initializers.zeros, ())
        return (user_vector * item_vector).sum(-1) + bias


def recommender(vocabularies: Mapping[str, Sequence[str]]) -> Model:
    """Builds the recommender, for ratings that are centred on 0.

    A row's initial value is keyed by the value that it stands for, so it does not depend on what
    else the vocabulary holds. Users start at zero, which is also row 0: a user who is unknown,
    has not trained yet or was reset gets the same predictions.

    Args:
        vocabularies: The values of each field of a `RatingsEncoder`.
    """
    # The hashes tell which values clients had, so they are arguments of compiled programs.
    hashes = {field: _hashes(field, values) for field, values in vocabularies.items()}
    return Model(jax.tree_util.Partial(_init, hashes), _apply, squared_error, TABLES, _train)


def _hashes(field: str, values: Sequence[str]) -> np.ndarray:
    """`[values, 2]`, the 64-bit hash of each as two `uint32`."""
    hashes = np.array([hashing.hash_of(field, value) for value in values], "<u8")
    return hashes.view("<u4").reshape(-1, 2)


def _embed(params: PyTree, inputs: PyTree) -> dict[str, jax.Array]:
    return {
        field: jnp.where((inputs[field] != 0)[..., None], table[inputs[field]], 0)
        for field, table in params["embeddings"].items()
    }


def _init(hashes: Mapping[str, jax.Array], key: jax.Array) -> PyTree:
    embeddings = {field: _initial_rows(key, field, own) for field, own in hashes.items()}
    inputs = {field: jnp.zeros(1, jnp.int32) for field in hashes}
    inputs |= {field: jnp.zeros((1, 15), jnp.int32) for field in ("genres", "title")}
    embedded = _embed({"embeddings": embeddings}, inputs)
    variables = Towers().init(key, embedded, inputs["title"] != 0, train=False)
    return {"embeddings": embeddings, "towers": variables["params"]}


def _apply(params: PyTree, inputs: PyTree, key: jax.Array | None = None) -> jax.Array:
    variables = {"params": params["towers"]}
    rngs = None if key is None else {"dropout": key}
    arguments = _embed(params, inputs), inputs["title"] != 0, key is not None
    return Towers().apply(variables, *arguments, rngs=rngs)  # type: ignore[return-value]


def _train(
    params: PyTree, stats: None, inputs: PyTree, mask: jax.Array, key: jax.Array
) -> tuple[jax.Array, None]:
    return _apply(params, inputs, key), stats


def _initial_rows(key: jax.Array, field: str, hashes: jax.Array) -> jax.Array:
    width = 16 if field.startswith("user_") else 32
    if field == "user":
        return jnp.zeros((1 + len(hashes), width), jnp.float32)

    def row(words: jax.Array) -> jax.Array:
        row_key = jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])
        return _SPREADS.get(field, 0.1) * jax.random.normal(row_key, (width,), jnp.float32)

    return jnp.pad(jax.vmap(row)(hashes), ((1, 0), (0, 0)))
