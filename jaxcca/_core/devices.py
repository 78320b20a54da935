"""Placing arrays: on the host or a device, across a mesh, and across the processes of `jax.distributed`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxcca._core import device_memory, platforms
from jaxcca._core.arrays import on_device, to_host, widest_float
from jaxcca._core.errors import InputError

SMALL_TABLE = 2**18  # with fewer numbers, the host has the answer before an accelerator has compiled anything


def wanted(arrays: Any, always: bool = False) -> bool:
    """Whether formulas on these belong on a device: if one is there already, or an accelerator would pay."""
    platform, size = platforms.current(), sum(x.size for x in jax.tree.leaves(arrays))
    pays = platform.is_accelerator and (always or size >= SMALL_TABLE)
    return platform.has_float64 and (pays or on_device(arrays))


def home(arrays: Any) -> Any:
    """The device that the user put the first of these on, or None for the default one."""
    pinned = (x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and x.committed)
    return next((x.addressable_shards[0].device for x in pinned), None)


def put(tree: Any, device: Any = None) -> Any:
    """float64 stays float64, for the formulas."""
    with jax.enable_x64(True):  # given a bare device, JAX would keep a mesh in the array's type
        return jax.device_put(tree, device and make_single_device_sharding(device))


def for_formulas(x: Any) -> Any:
    """On a CPU, NumPy reads a JAX array where it lies, and then has nothing to compile."""
    return np.asarray(x) if isinstance(x, jax.Array) and not platforms.current().is_accelerator else x


def place(arrays: Any, always: bool = False) -> Any:
    """All on one device if that is `wanted`, else all on the host, which is where sparse matrices are."""
    leaves = jax.tree.leaves(arrays)
    if not all(isinstance(x, np.ndarray | jax.Array) for x in leaves) or not wanted(arrays, always):
        return to_host(arrays)
    return put(arrays, home(arrays)) if on_device(arrays) or device_memory.fits(arrays, copies=4) else arrays


def peek(x: Any, rows: Any, columns: Any = slice(None)) -> Any:
    """Some rows and columns, on the host. A small array goes there whole, which spares the device a program."""
    if not isinstance(x, jax.Array) or x.size <= 8 * SMALL_TABLE:
        x = jax.device_get(x) if isinstance(x, jax.Array) else x
        return x[rows, columns] if isinstance(rows, slice) or isinstance(columns, slice) else x[rows][:, columns]
    with jax.enable_x64(x.dtype == np.float64):
        return jax.device_get(_pick(x, *jax.device_put((np.arange(len(x))[rows], np.arange(x.shape[1])[columns]))))


@jax.jit
def _pick(x: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return x[rows[:, None], columns]


def beside(arrays: Any, others: Any) -> Any:
    """Where the others are."""
    if not on_device(others):
        return to_host(arrays)
    return put(jax.tree.map(lambda x: x.toarray() if hasattr(x, "toarray") else x, arrays), home(others))


def in_this_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread, which does not inherit a `with jax.enable_x64`."""
    enabled = widest_float() == np.float64

    def call(*args: Any) -> Any:
        with jax.enable_x64(enabled):
            return function(*args)

    return call


def by_rows(mesh: Mesh | None, local: bool = False) -> NamedSharding | None:
    """Split an array's first axis over all the mesh's devices, whatever its shape."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise InputError(f'mesh={mesh!r} is not a mesh; make one as in jax.make_mesh((jax.device_count(),), ("rows",))')
    if local and mesh.is_multi_process:
        raise InputError("this runs on the devices of one process; give each process its own share and a local mesh")
    return NamedSharding(Mesh(mesh.devices.ravel(), ("rows",)), PartitionSpec("rows"))


def spans_processes(sharding: NamedSharding | None) -> bool:
    return sharding is not None and not sharding.is_fully_addressable


def replicate(tree: Any, sharding: NamedSharding | None) -> Any:
    """A copy on each device. Every process must pass the same values."""
    if sharding is None:
        return jax.device_put(tree)
    whole = NamedSharding(sharding.mesh, PartitionSpec())

    def copies(x: Any) -> jax.Array:
        local = [jax.device_put(x, device) for device in whole.mesh.local_devices]
        return jax.make_array_from_single_device_arrays(np.shape(x), whole, local)

    return jax.tree.map(copies, tree)


def one_copy(tree: Any, device: Any = None) -> Any:
    """The reverse of `replicate`. Work on the copy needs no other device or process."""
    return jax.tree.map(lambda x: jax.device_put(x.addressable_data(0), device or jax.local_devices()[0]), tree)


def from_every_process(x: np.ndarray) -> list[np.ndarray]:
    """Each process's float matrix, of one type and width. It travels as bytes, since JAX would round float64."""
    x = np.ascontiguousarray(x)
    counts = multihost_utils.process_allgather(np.int32(len(x)))
    size = -(-counts.max() // 256) * 256 if counts.max() > 1 else 1  # each new shape is compiled
    parts = multihost_utils.process_allgather(np.pad(x, ((0, size - len(x)), (0, 0))).view(np.uint32))
    return [np.ascontiguousarray(part[:rows]).view(x.dtype) for part, rows in zip(parts, counts, strict=True)]


def sum_over_processes(tree: Any) -> Any:
    """Add up a tree of float arrays, in one order, so that every process gets the same bits."""

    return jax.tree.map(lambda x: _stacked_by_process(x).sum(0), jax.device_get(tree))


def of_first_process(tree: Any) -> Any:
    return jax.tree.map(lambda x: _stacked_by_process(x)[0], jax.device_get(tree))


def _stacked_by_process(x: Any) -> np.ndarray:
    return np.reshape(from_every_process(np.reshape(x, (1, -1))), (-1, *np.shape(x)))
