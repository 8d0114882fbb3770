"""From a decoder's last states to each true token's scores, which is half of a small model's work.

Under a frozen head, only the tokens that carry a loss get their logits, and clients that train side
by side pool theirs. The derivative comes out of the same pass, so no logits are kept for later.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

# The counted tokens are rounded up to one of so many shares of them all.
_SHARES = 8


def scores(states: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    """Gives `[..., 2]` scores of the targets, as `tasks.NEXT_TOKEN` describes them.

    Args:
        states: `[..., width]`, from the last layer.
        head: `[vocabulary, width]`.
        targets: `[...]` tokens, with -1 where there is no loss.
    """
    return _scores(states, head, targets)[0]


@jax.custom_jvp
def frozen_scores(states: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
    """Gives `scores`, with no derivative for the head.

    Args:
        states: `[..., width]`, from the last layer.
        head: `[vocabulary, width]`.
        targets: `[...]` tokens, with -1 where there is no loss.
    """
    return _pooled(False)(states, head, targets)[0]


@frozen_scores.defjvp
def _frozen_scores_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    found, slopes = _pooled(True)(*map(jax.lax.stop_gradient, primals))
    change = (slopes * tangents[0]).sum(-1)
    return found, jnp.stack([change, jnp.zeros_like(change)], -1)


def _scores(states: jax.Array, head: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scores, and the gradient of the log-probability with respect to the states."""
    logits = jnp.inner(states, head).astype(jnp.float32)
    counts = (targets >= 0)[..., None]
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    odds = jnp.exp(logits - top)
    total = odds.sum(-1, keepdims=True)
    lead = jnp.take_along_axis(logits, targets.clip(0)[..., None], -1) - top
    found = jnp.concatenate([lead - jnp.log(total), jax.lax.stop_gradient(lead)], -1)
    return found * counts, (head[targets] - odds.astype(states.dtype) @ head / total) * counts


@functools.cache
def _pooled(with_slopes: bool) -> Any:
    @jax.custom_batching.custom_vmap
    def pooled(states: jax.Array, head: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
        rows = states.reshape(targets.size, -1)
        wanted = targets.ravel()
        order = jnp.argsort(wanted < 0)

        def first(count: int) -> list[jax.Array]:
            at = order[:count]
            parts = _scores(rows[at], head, wanted[at])[: 1 + with_slopes]
            return [jnp.zeros((len(rows), x.shape[1]), x.dtype).at[at].set(x) for x in parts]

        step = -(-len(rows) // _SHARES)
        branches = [functools.partial(first, n + step) for n in range(0, len(rows), step)]
        parts = jax.lax.switch((jnp.sum(wanted >= 0) - 1) // step, branches)
        return tuple(x.reshape(*targets.shape, -1) for x in parts)

    @pooled.def_vmap
    def side_by_side(size: int, is_batched: list[bool], *args: jax.Array) -> Any:
        states, targets = (
            x if batched else jnp.broadcast_to(x, (size, *x.shape))
            for x, batched in zip(args[::2], is_batched[::2], strict=True)
        )
        if is_batched[1]:
            found = jax.vmap(_scores)(states, args[1], targets)[: 1 + with_slopes]
        else:
            found = pooled(states, args[1], targets)
        return found, (True,) * len(found)

    return pooled
