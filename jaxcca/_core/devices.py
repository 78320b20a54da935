"""Placing arrays: on the host or a device, across a mesh, and across the processes of `jax.distributed`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from jaxtyping import PyTree

from jaxcca._core import memory, platforms
from jaxcca._core.arrays import on_device, to_host, widest_float
from jaxcca._core.errors import InputError

SMALL_TABLE = 2**18  # with fewer numbers, the host has the answer before an accelerator has compiled anything
_COPIED_WHOLE = 2**21  # numbers. Copying so few to the host is quicker than compiling a program to pick from them
_WORKING_COPIES = 4  # of the rows, that a fit makes on a device
_PADDED_ROWS = 256  # processes exchange multiples of this, since each new shape is compiled


def wanted(arrays: PyTree, always: bool = False) -> bool:
    """Say whether formulas on these arrays belong on a device: one is there already, or an accelerator would pay.

    With `always`, an accelerator is wanted however small the arrays are.
    """
    platform = platforms.current()
    size = sum(x.size for x in jax.tree.leaves(arrays))
    pays = platform.is_accelerator and (always or size >= SMALL_TABLE)
    return platform.has_float64 and (pays or on_device(arrays))


def home(arrays: PyTree) -> Any:
    """Return the device that the user put the first of these on, or None for the default one."""
    pinned = (x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and x.committed)
    return next((x.addressable_shards[0].device for x in pinned), None)


def put(tree: PyTree, device: Any = None) -> Any:
    """Put a tree on a device, or on the default one. float64 stays float64, for the formulas."""
    # Given a bare device, JAX would keep any mesh in the array's type.
    sharding = None if device is None else make_single_device_sharding(device)
    with jax.enable_x64(True):
        return jax.device_put(tree, sharding)


def for_formulas(x: Any) -> Any:
    """Return a CPU's JAX array as a NumPy array, which shares its memory and needs no compiling; else return x."""
    if isinstance(x, jax.Array) and not platforms.current().is_accelerator:
        return np.asarray(x)
    return x


def place(arrays: PyTree, always: bool = False) -> Any:
    """Put all the arrays on one device if that is `wanted` and they fit, or else on the host, as sparse ones are."""
    are_dense = all(isinstance(x, np.ndarray | jax.Array) for x in jax.tree.leaves(arrays))
    if not are_dense or not wanted(arrays, always):
        return to_host(arrays)
    if on_device(arrays) or memory.fits_on_device(arrays, copies=_WORKING_COPIES):
        return put(arrays, home(arrays))
    return arrays


def peek(x: Any, rows: Any, columns: Any = slice(None)) -> Any:
    """Return some rows and columns of a matrix, on the host. Each is chosen by a slice or by numbers."""
    if isinstance(x, jax.Array) and x.size > _COPIED_WHOLE:
        row_numbers = np.arange(len(x))[rows]
        column_numbers = np.arange(x.shape[1])[columns]
        with jax.enable_x64(x.dtype == np.float64):
            return jax.device_get(_pick(x, *jax.device_put((row_numbers, column_numbers))))
    if isinstance(x, jax.Array):
        x = jax.device_get(x)
    if isinstance(rows, slice) or isinstance(columns, slice):
        return x[rows, columns]
    return x[rows][:, columns]


@jax.jit
def _pick(x: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return x[rows[:, None], columns]


def beside(arrays: PyTree, others: PyTree) -> Any:
    """Put the arrays where the others are. On a device, sparse ones become dense."""
    if not on_device(others):
        return to_host(arrays)
    dense = jax.tree.map(lambda x: x.toarray() if hasattr(x, "toarray") else x, arrays)
    return put(dense, home(others))


def in_this_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Bind a function to this thread's precision. Another thread does not inherit a `with jax.enable_x64`."""
    enabled = widest_float() == np.float64

    def call(*args: Any) -> Any:
        with jax.enable_x64(enabled):
            return function(*args)

    return call


def by_rows(mesh: Mesh | None, local: bool = False) -> NamedSharding | None:
    """Return the sharding that splits rows over all the mesh's devices. A `local` mesh must be of one process."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise InputError(f'mesh={mesh!r} is not a mesh; make one as in jax.make_mesh((jax.device_count(),), ("rows",))')
    if local and mesh.is_multi_process:
        raise InputError("this runs on the devices of one process; give each process its own share and a local mesh")
    return NamedSharding(Mesh(mesh.devices.ravel(), ("rows",)), PartitionSpec("rows"))


def spans_processes(sharding: NamedSharding | None) -> bool:
    """Say whether some of the sharding's devices belong to another process."""
    return sharding is not None and not sharding.is_fully_addressable


def replicate(tree: PyTree, sharding: NamedSharding | None) -> Any:
    """Put a copy of a tree on each device. Every process must pass the same values."""
    if sharding is None:
        return jax.device_put(tree)
    whole = NamedSharding(sharding.mesh, PartitionSpec())

    def copies(x: Any) -> jax.Array:
        local = [jax.device_put(x, device) for device in whole.mesh.local_devices]
        return jax.make_array_from_single_device_arrays(np.shape(x), whole, local)

    return jax.tree.map(copies, tree)


def one_copy(tree: PyTree, device: Any = None) -> Any:
    """Return one copy of a replicated tree. Work on it needs no other device or process."""
    if device is None:
        device = jax.local_devices()[0]
    return jax.tree.map(lambda x: jax.device_put(x.addressable_data(0), device), tree)


def from_every_process(x: np.ndarray) -> list[np.ndarray]:
    """Return the float matrix that each process passed. They must have one type and width."""
    x = np.ascontiguousarray(x)
    counts = multihost_utils.process_allgather(np.int32(len(x)))
    size = math.ceil(counts.max() / _PADDED_ROWS) * _PADDED_ROWS if counts.max() > 1 else 1
    padded = np.pad(x, ((0, size - len(x)), (0, 0)))
    parts = multihost_utils.process_allgather(padded.view(np.uint32))  # as bits, since JAX would round float64
    return [np.ascontiguousarray(part[:rows]).view(x.dtype) for part, rows in zip(parts, counts, strict=True)]


def sum_over_processes(tree: PyTree) -> Any:
    """Add up a tree of float arrays, in one order, so that every process gets the same bits."""
    return jax.tree.map(lambda x: _stacked_by_process(x).sum(0), jax.device_get(tree))


def of_first_process(tree: PyTree) -> Any:
    """Return the tree of float arrays that process 0 passed, so that all the processes agree."""
    return jax.tree.map(lambda x: _stacked_by_process(x)[0], jax.device_get(tree))


def _stacked_by_process(x: Any) -> np.ndarray:
    """Return every process's array, along a new first axis."""
    rows = from_every_process(np.reshape(x, (1, -1)))
    return np.reshape(rows, (-1, *np.shape(x)))
