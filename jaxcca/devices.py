"""Arrays across the devices of a mesh, and host values across the processes of `jax.distributed`."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcca.errors import InputError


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
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), whole, np.asarray(x).__getitem__), tree)


def from_every_process(x: np.ndarray) -> list[np.ndarray]:
    """Each process's float matrix, of one type and width. It travels as bytes, since JAX would round float64."""
    x = np.ascontiguousarray(x)
    counts = multihost_utils.process_allgather(np.int32(len(x)))
    size = -(-counts.max() // 256) * 256 if counts.max() > 1 else 1  # each new shape is compiled
    parts = multihost_utils.process_allgather(np.pad(x, ((0, size - len(x)), (0, 0))).view(np.uint32))
    return [np.ascontiguousarray(part[:rows]).view(x.dtype) for part, rows in zip(parts, counts, strict=True)]
