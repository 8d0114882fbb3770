"""Our selector: keep an example with the probability that its label is right."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy import stats

from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.selector import Block, Client, Selector, Server
from fedjax_unlearn.selection.validation import are_classes, pack_validation, validation_mean

_EM_STEPS = 4
# Keeps the teacher cheap beside a small federation's round.
_MAX_TUNING_EPOCHS = 12
# A client starts out believing that this share of its labels is wrong.
_INITIAL_RATE = 0.05
# In examples: the weight of that belief, and the pull of each label towards the client's rate.
_RATE_PRIOR, _LABEL_PRIOR = 5.0, 5.0
# Degrees of freedom: a right value has a moderate tail, and a wrong one can be anywhere.
_RIGHT_TAIL, _WRONG_TAIL = 8.0, 2.0
_TINY = 1e-12


class ClassTeacher(NamedTuple):
    """What the server sends to the clients in classification.

    Attributes:
        predict: The tuned model, as `inputs -> logits`.
        prior: `[classes]`, its mean prediction on the validation set.
        seen: `[classes]`, whether the validation set has an example of each.
    """

    predict: Callable[[PyTree], jax.Array]
    prior: jax.Array
    seen: jax.Array

    def likelihoods(self, block: Block) -> jax.Array:
        """Returns `[n, classes]` numbers in proportion to P(input | true class).

        Args:
            block: `n` of a client's examples.
        """
        ratios = jax.nn.softmax(self.predict(block.inputs).astype(jnp.float32))
        ratios = jnp.where(self.seen[None], ratios / (self.prior[None] + _TINY) + _TINY, 0)
        # The teacher has been tuned away from a class that it never saw, so it cannot judge it.
        trusted = jax.nn.one_hot(block.labels, len(self.seen), dtype=jnp.float32)
        return jnp.where(self.seen[block.labels][:, None], ratios, trusted)


class ValueTeacher(NamedTuple):
    """What the server sends to the clients in regression.

    Attributes:
        predict: The tuned model, as `inputs -> values`.
        error: Its root mean squared error on the validation set.
        mean: The mean of the validation labels.
        spread: Their standard deviation.
    """

    predict: Callable[[PyTree], jax.Array]
    error: jax.Array
    mean: jax.Array
    spread: jax.Array

    def likelihoods(self, block: Block) -> jax.Array:
        """Returns `[n, 2]` numbers in proportion to a label's density if right, and if wrong.

        Args:
            block: `n` of a client's examples.
        """
        labels = block.labels.astype(jnp.float32)
        values = self.predict(block.inputs).astype(jnp.float32).reshape(labels.shape)
        error = self.error + 1e-3 * self.spread + _TINY
        right = stats.t.logpdf(labels, _RIGHT_TAIL, values, error)
        wrong = stats.t.logpdf(labels, _WRONG_TAIL, self.mean, jnp.maximum(self.spread, error))
        return jax.nn.softmax(jnp.stack([right, wrong], -1)) + _TINY


def flrd(validation: tuple[PyTree, Any], *, tuning_examples: int = 1000) -> Selector:
    """Our selector, in which each client learns how its own labels go wrong.

    This is not the method of the FLRD paper (Nagalapatti, Mittal and Narayanam); for the
    paper's, see `flrd_published`. This selector keeps the paper's setting, and replaces REINFORCE.

    Each round the server tunes a copy of the model on its validation set and sends this teacher
    out. A client refines, by a few steps of expectation maximisation, its private matrix
    `M[y, c] = P(true class c | given label y)`, and keeps the example `(x, y)` with probability

        M[y, y] L_y(x) / Σ_c M[y, c] L_c(x),    L_c(x) = teacher(c | x) / mean teacher(c).

    A label of a class that the validation set lacks is always kept. For regression the two
    explanations of a label are the teacher's prediction plus its usual error, and an unrelated
    value. Beyond the published protocol, the server sends the teacher and a few of its validation
    statistics; a client sends one update instead of two, and gets no reward.

    Args:
        validation: The server's inputs `[n, ...]` and labels `[n]`, which can be trusted.
        tuning_examples: How many examples the teacher trains on in a round, with the client
            optimizer and batch size. A smaller validation set is passed over up to 12 times.

    Examples:
        >>> import optax
        >>> from fedjax_unlearn import federated, selection
        >>> loss_fn = federated.cross_entropy
        >>> model = federated.Model(lambda key: 4 * jnp.eye(2), lambda w, x: x @ w, loss_fn)
        >>> inputs, labels = jnp.eye(2)[jnp.array([0, 1, 0, 1])], jnp.array([0, 1, 0, 0])
        >>> clients = federated.pack_clients({"a": (inputs, labels)})  # The last label is wrong.
        >>> selector = selection.flrd(validation=(jnp.eye(2), jnp.arange(2)))
        >>> fed_avg = federated.fed_avg(
        ...     model, client_optimizer=optax.sgd(0.1), batch_size=2, selector=selector
        ... )
        >>> scores = jax.jit(fed_avg.scores)(fed_avg.init(0, clients), clients, selector.data)
        >>> (scores[:4] > 0.5).tolist()
        [True, True, True, False]
    """
    if tuning_examples < 0:
        raise ValueError(f"tuning_examples is {tuning_examples}; it must be at least 0.")
    broadcast_fn = _broadcast_fn(tuning_examples)
    return Selector(_score, _init, broadcast_fn, _measure, _fit, data=pack_validation(validation))


@functools.cache  # Equal settings then give equal functions, which share a compiled round.
def _broadcast_fn(tuning_examples: int) -> Callable[[Server], ClassTeacher | ValueTeacher]:
    def broadcast(server: Server) -> ClassTeacher | ValueTeacher:
        num_examples = jnp.minimum(tuning_examples, _MAX_TUNING_EPOCHS * server.data.sizes[0])
        teacher = server.train_fn(server, server.data, num_examples)
        if are_classes(server.data.labels):
            prior, shares = validation_mean(
                teacher,
                lambda logits, y: (jax.nn.softmax(logits), jax.nn.one_hot(y, len(logits.T))),
            )
            return ClassTeacher(teacher.predictor(), prior, shares > 0)
        error = validation_mean(teacher, lambda values, y: (values.reshape(y.shape) - y) ** 2)
        labels = server.data.labels.astype(jnp.float32)
        real = jnp.arange(len(labels)) < server.data.sizes[0]
        mean, spread = labels.mean(where=real), labels.std(where=real)
        return ValueTeacher(teacher.predictor(), jnp.sqrt(error), mean, spread)

    return broadcast


def _init(key: jax.Array, server: Server, block: Block) -> jax.Array:
    if not are_classes(block.labels):
        return _evenly_wrong(_INITIAL_RATE, 2)
    return _evenly_wrong(_INITIAL_RATE, jax.eval_shape(server.predictor(), block.inputs).shape[-1])


def _measure(teacher: ClassTeacher | ValueTeacher, block: Block) -> jax.Array:
    return teacher.likelihoods(block)


def _fit(matrix: jax.Array, teacher: PyTree, client: Client) -> jax.Array:
    def em_step(_: jax.Array, matrix: jax.Array) -> jax.Array:
        def expected_counts(block: Block) -> jax.Array:
            posterior = _posterior(matrix, block)
            usable = block.mask[:, None] & jnp.isfinite(posterior)
            return jnp.zeros_like(matrix).at[_given(block)].add(jnp.where(usable, posterior, 0))

        counts = client.sum(expected_counts)
        num_wrong = counts.sum() - jnp.trace(counts)
        rate = (num_wrong + _RATE_PRIOR * _INITIAL_RATE) / (counts.sum() + _RATE_PRIOR)
        counts += _LABEL_PRIOR * _evenly_wrong(rate, len(matrix))
        return counts / counts.sum(1, keepdims=True)

    return jax.lax.fori_loop(0, _EM_STEPS, em_step, matrix)


def _score(matrix: jax.Array, teacher: PyTree, block: Block) -> jax.Array:
    return jnp.take_along_axis(_posterior(matrix, block), _given(block)[:, None], 1)[:, 0]


def _posterior(matrix: jax.Array, block: Block) -> jax.Array:
    """`[n, classes]`, the probability of each true class, given the input and the label."""
    joint = matrix[_given(block)] * block.measured
    return joint / joint.sum(1, keepdims=True)


def _given(block: Block) -> jax.Array:
    """Each example's row of the matrix. In regression, every label claims to be 0: right."""
    return jnp.int32(block.labels if are_classes(block.labels) else jnp.zeros_like(block.labels))


def _evenly_wrong(rate: Any, size: int) -> jax.Array:
    """The matrix of labels that are wrong at this rate, in no direction more than another."""
    return jnp.where(jnp.eye(size, dtype=bool), 1 - rate, rate / max(size - 1, 1)).astype("float32")
