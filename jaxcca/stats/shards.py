"""Means and sums of products of rows that are split into shards, with one exchange between the shards.

Each shard centres its own rows, so that no offset can cancel. The shards then add up their products and swap their
means, from which each works out the part that lies between them (Chan, Golub and LeVeque 1979).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxcca._core.meshes import AxisName
from jaxcca.stats.sums import center, total

Products = Callable[..., Array]  # from the rows' weights and some centred tables, to a sum over the rows
Sums = tuple[Array, list[Array], Array]  # the total weight, each table's mean, and the products

_BLOCKS = "blocks of rows"


def are_split(x: Array, axis_name: AxisName) -> bool:
    """Say whether the rows may lie on several shards."""
    return axis_name is not None or _blocks(x) > 1


def sums(products: Products, tables: Sequence[Array], weights: Array | None, axis_name: AxisName) -> Sums:
    """Return the total weight, the means, and the `products` of the centred tables."""
    if axis_name is None and _blocks(tables[0]) > 1:
        return _by_blocks(functools.partial(sums, products), tables, weights, out_axes=None)
    means, centred = zip(*(center(x, weights) for x in tables), strict=True)
    weight, within = jnp.asarray(total(tables[0], weights), tables[0].dtype), products(weights, *centred)
    if axis_name is None:
        return weight, list(means), within
    within, (shard_weights, shard_means) = _exchanged(within, (weight, means), axis_name)
    means, gaps = zip(*(center(x, shard_weights) for x in shard_means), strict=True)
    return shard_weights.sum(), list(means), within + products(shard_weights, *gaps)


def centred(x: Array, weights: Array | None, axis_name: AxisName) -> Array:
    """Return this shard's rows, less the mean of all the shards'."""
    if axis_name is None and _blocks(x) > 1:
        return _by_blocks(centred, x, weights, out_axes=0).reshape(x.shape)
    mean, within = center(x, weights)
    if axis_name is None:
        return within
    weight = jnp.asarray(total(x, weights), x.dtype)
    _, (shard_weights, shard_means) = _exchanged((), (weight, mean), axis_name)
    return within + (mean - center(shard_means, shard_weights)[0])


def _exchanged(added: Array | tuple, stacked: tuple, axis_name: AxisName) -> tuple[Array, tuple]:
    """Return the shards' sum of one part, and their stack of the other, by one all-reduce."""
    is_own = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
    in_own_row = jax.tree.map(lambda x: jnp.where(is_own.reshape(-1, *[1] * x.ndim), x, 0), stacked)
    message, unpack = ravel_pytree((added, in_own_row))
    return unpack(jax.lax.psum(message, axis_name))


def _blocks(x: Array) -> int:
    """Return the number of devices that may split these rows. On automatic axes, only the compiler knows if they do."""
    mesh = jax.typeof(x).sharding.mesh
    return mesh.size if mesh.are_all_axes_auto and len(x) % mesh.size == 0 else 1


def _by_blocks(function: Callable, tables: Array | Sequence[Array], weights: Array | None, out_axes: int | None) -> Any:
    """Map over a block of rows for each device, as a named axis. The compiler then keeps each block where it is."""
    count = _blocks(jax.tree.leaves(tables)[0])
    blocks = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), (tables, weights))
    return jax.vmap(functools.partial(function, axis_name=_BLOCKS), axis_name=_BLOCKS, out_axes=out_axes)(*blocks)
