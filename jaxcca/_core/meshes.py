"""Running inside a user's own mesh: on explicit axes, under `jax.set_mesh`, and across a named axis."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
from jax import Array
from jax.sharding import PartitionSpec

F = TypeVar("F", bound=Callable[..., Any])

AxisName = Hashable | None  # of a `shard_map` or `vmap` that splits the rows


def summed(x: Any, axis_name: AxisName) -> Any:
    """Add up x over the shards of a named axis, if there is one."""
    return x if axis_name is None else jax.lax.psum(x, axis_name)


def peaks(x: Array, axis_name: AxisName) -> Array:
    """Return each column's greatest size over all the shards. No gradient passes through it."""
    local = jax.lax.stop_gradient(abs(x).max(0))
    return local if axis_name is None else jax.lax.pmax(local, axis_name)


def on_any_mesh(function: F, by_row: bool = True) -> F:
    """Let a traced function take arrays on explicit axes, where JAX would ask each product for its sharding.

    The compiler chooses those instead. With `by_row`, a result with as many rows as a sharded argument is sharded as
    that is. Any other is whole on every device.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Array)}
        sharded = [kind for kind in map(jax.typeof, arrays.values()) if kind.sharding.mesh.explicit_axes]
        if not sharded:
            return function(*args, **kwargs)

        def of_arrays(arrays: dict[int, Array]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(place, leaf) for place, leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        # The mesh's axis that splits the rows, by their number.
        row_axes = {kind.shape[0]: kind.sharding.spec[0] for kind in sharded if kind.ndim and kind.sharding.spec[0]}

        def layout(result: jax.ShapeDtypeStruct) -> PartitionSpec:
            if by_row and result.ndim and result.shape[0] in row_axes:
                return PartitionSpec(row_axes[result.shape[0]])
            return PartitionSpec()

        traced_once = jax.jit(of_arrays)
        with jax.sharding.use_abstract_mesh(sharded[0].sharding.mesh):
            results = jax.eval_shape(jax.sharding.auto_axes(traced_once, out_sharding=PartitionSpec()), arrays)
            layouts = jax.tree.map(layout, results)
            return jax.sharding.auto_axes(traced_once, out_sharding=layouts)(arrays)

    return cast(F, call)


def outside_any_mesh(function: F) -> F:
    """Run a function that places its own arrays as if the caller had not used `jax.set_mesh`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty:
            return function(*args, **kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            return function(*args, **kwargs)
        with jax.core.eval_context(), jax.set_mesh(None):
            return function(*args, **kwargs)

    return cast(F, call)
