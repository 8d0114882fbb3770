"""Where clients run: chunks of a cohort, dealt out over a mesh of devices."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_unlearn._internal import hosts
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.clients import Shards
from fedjax_unlearn.federated.schedule import NOBODY

AXIS = "clients"

# A guess at all that a client holds, for a bare round. A `Federation` asks the compiler.
_COPIES_PER_CLIENT = 16


class Tactics(NamedTuple):
    """How a platform keeps clear of slow convolutions, such as the grouped ones that `vmap` makes.

    Attributes:
        patches: Whether `models.convolve` is a product of patches and the kernel.
        most_with_convolutions: The most clients side by side whose model has XLA's convolutions.
        shared_first_step: Whether a chunk's first local step uses the one model that was sent.
    """

    patches: bool = False
    most_with_convolutions: int | None = None
    shared_first_step: bool = False


# A fixed rule and no trial, so that runs repeat. On a CPU, XLA's convolution takes over ten times
# as long as patches do within a loop. The GPU's line has not been timed.
_TACTICS = {"cpu": Tactics(True), "gpu": Tactics(True, 8, True)}


def tactics() -> Tactics:
    """The tactics of the platform that JAX runs on."""
    return _TACTICS.get(jax.default_backend(), Tactics())


def client_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh with one axis, along which a cohort's clients are split.

    Args:
        devices: The devices to use. By default, all.

    Examples:
        >>> dict(client_mesh(jax.devices()[:1]).shape)
        {'clients': 1}
    """
    return Mesh(np.array(jax.devices() if devices is None else devices), (AXIS,))


def is_cpu(mesh: Mesh) -> bool:
    """Whether the devices share the host's cores and memory.

    Args:
        mesh: The devices that share a cohort.
    """
    return mesh.local_devices[0].platform == "cpu"


def is_lockstep(mesh: Mesh) -> bool:
    """Whether a sum over these devices must run alone.

    A CPU's devices share a few threads. With other programs in flight, one device can wait in the
    sum for another that gets no thread, until XLA aborts the process.

    Args:
        mesh: The devices that share a cohort.
    """
    return mesh.size > 1 and mesh.local_devices[0].platform == "cpu"


def agreed(tree: PyTree, mesh: Mesh) -> PyTree:
    """The first process's copy of a tree, since hosts' own results may differ in the last bits.

    Args:
        tree: A pytree of arrays.
        mesh: The devices that share a cohort.
    """
    if not mesh.is_multi_process:
        return tree
    leaves, structure = jax.tree.flatten(jax.device_get(tree))
    arrays = [np.asarray(leaf) for leaf in leaves]
    content = b"".join(one.tobytes() for one in arrays)
    digest = hashlib.sha256(content).hexdigest()
    if not hosts.any_of(digest != hosts.by_writer(lambda: digest))[0]:
        return tree
    first = np.asarray(multihost_utils.broadcast_one_to_all(np.frombuffer(content, np.uint8)))
    parts = np.split(first.astype(np.uint8), np.cumsum([one.nbytes for one in arrays]))
    pairs = zip(parts, arrays, strict=False)
    leaves = [np.frombuffer(part.tobytes(), one.dtype).reshape(one.shape) for part, one in pairs]
    return jax.tree.unflatten(structure, leaves)


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Copies a tree to every device of the mesh.

    Args:
        tree: A pytree of arrays.
        mesh: The devices that share a cohort.
    """
    sharding = NamedSharding(mesh, PartitionSpec())
    if not mesh.is_multi_process:
        return jax.device_put(tree, sharding)

    # `device_put` would send every host's copy to all the others, to compare them.
    def place(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
            return leaf
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    return jax.tree.map(place, tree)


def sum_over_devices(fn: Callable[..., PyTree], mesh: Mesh, slots: jax.Array, *args: Any) -> PyTree:
    """Runs a function on every device, and sums the results.

    Args:
        fn: `(*args, slots) -> arrays`, for one device's `[chunks, width]` slots.
        mesh: The devices that share a cohort.
        slots: From `deal`.
        *args: Passed on to `fn`. Each device gets all of them, but only its own part of `Shards`.
    """
    if mesh.size == 1:
        return fn(*args, slots[0])

    def on_device(args: tuple[Any, ...], slots: jax.Array) -> PyTree:
        return jax.lax.psum(fn(*args, slots[0]), AXIS)

    # With check_vma on, gradients of the replicated parameters would be summed over devices.
    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    specs = jax.tree.map(lambda x: split if _is_split(x) else whole, args, is_leaf=_is_split)
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(specs, split), out_specs=whole, check_vma=False
    )(args, slots)


def _is_split(node: PyTree) -> bool:
    return isinstance(node, Shards)


def side_by_side(fn: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """Vmaps over a chunk. A chunk of one client avoids batched products, which are slow on a CPU.

    Args:
        fn: A function for one client.
        *stacked: Its arguments, with `[width, ...]` leaves.
    """
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(fn)(*stacked)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], fn(*jax.tree.map(lambda x: x[0], stacked)))


def memory_of(device: Any) -> int:
    """The bytes that a device lets JAX use.

    This is not what is free now, since a chunk size that followed that would change the order of
    sums.

    Args:
        device: A local device.
    """
    return (device.memory_stats() or {}).get("bytes_limit", 8 << 30)


def chunk_width(chunk_size: int | None, params: PyTree, num_slots: int, mesh: Mesh) -> int:
    """How many clients train side by side on a device.

    By default, a CPU takes one at a time, which keeps that client in cache. An accelerator takes as
    many as fit.

    Args:
        chunk_size: The user's choice, or `None`.
        params: The model's parameters.
        num_slots: The size of the cohort.
        mesh: The devices that share a cohort.
    """
    device = mesh.local_devices[0]
    if chunk_size or is_cpu(mesh):
        return min(chunk_size or 1, num_slots)
    client_bytes = _COPIES_PER_CLIENT * 4 * sum(leaf.size for leaf in jax.tree.leaves(params))
    return max(1, min(-(-num_slots // mesh.size), memory_of(device) // 2 // client_bytes))


def deal(sizes: Any, chunk_size: int, num_devices: int) -> Any:
    """Deals the slots of a cohort into chunks, largest clients first.

    Neighbours in size share a chunk, so that few steps are padding, and chunks go to the devices
    back and forth, so that all finish together.

    Args:
        sizes: `[slots]`, zero for an empty slot. A NumPy array is dealt on the host.
        chunk_size: Clients trained side by side.
        num_devices: Devices that share the work.

    Returns:
        `[devices, chunks, chunk_size]` slot numbers; `NOBODY` fills each device's last chunks.
    """
    xp = sizes.__array_namespace__()
    order = xp.argsort(-sizes, stable=True)
    order = xp.where(sizes[order] > 0, order, NOBODY)
    order = xp.pad(order, (0, -len(order) % (chunk_size * num_devices)), constant_values=NOBODY)
    turns = order.reshape(-1, num_devices, chunk_size)
    is_back = xp.arange(len(turns))[:, None, None] % 2 == 1
    return xp.where(is_back, turns[:, ::-1], turns).swapaxes(0, 1)
