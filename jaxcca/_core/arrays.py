"""Running one formula on NumPy arrays, on JAX arrays, and inside the user's own transformations and meshes.

A formula is written once, with `namespace` in place of `numpy` or `jax.numpy`, and decorated with `formula`:

- NumPy arrays run on the host in float64, with nothing to compile.
- JAX arrays run on their device, compiled, with float64 enabled. A TPU has no float64, and hands them to the host.
- Inside a user's jit, vmap or grad, the precision is the user's.

A public function is decorated with `pure` instead, and always runs under jit in the caller's precision.
"""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxcca._core import platforms
from jaxcca._core.platforms import compiled

F = TypeVar("F", bound=Callable[..., Any])


AxisName = Hashable | None  # of a `shard_map` or `vmap` that splits the rows


def on_device(*trees: PyTree) -> bool:
    """Say whether any leaf is a JAX array, traced or not."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))


def is_traced(*trees: PyTree) -> bool:
    """Say whether any leaf is being traced by jit, vmap or grad, and so has no value to read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: PyTree) -> Any:
    """Return the module that computes on these arrays: `jax.numpy` or `numpy`."""
    return jnp if on_device(*trees) else np


def to_host(arrays: PyTree) -> PyTree:
    """Return the tree with each JAX array as a NumPy array. Other leaves, such as sparse matrices, are kept."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, arrays)


def constant(x: PyTree) -> PyTree:
    """Return x, with no gradient passing through it."""
    return jax.lax.stop_gradient(x) if is_traced(x) else x


def widest_float() -> Any:
    """Return float64 if the user has enabled it in JAX, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def working_dtype(views: Sequence[Any]) -> Any:
    """Return float64 if the user has enabled it in JAX and some view has it, and float32 otherwise."""
    if widest_float() == np.float64 and any(x.dtype == np.float64 for x in views):
        return np.float64
    return np.float32


def is_torch(x: object) -> bool:
    """Say whether x is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def as_array(x: Any) -> np.ndarray:
    """Return x as a NumPy array. It may be a PyTorch tensor on any device, with a gradient."""
    if not is_torch(x):
        return np.asarray(x)
    if x.is_floating_point() and x.element_size() < 4:  # NumPy has no bfloat16
        x = x.float()
    return x.numpy(force=True)


def without_torch(tree: PyTree) -> PyTree:
    """Return the tree with each PyTorch tensor as a NumPy array."""
    if "torch" not in sys.modules or not any(map(is_torch, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: as_array(x) if is_torch(x) else x, tree)


def as_seed(seed: Any) -> Any:
    """Return the integer that stands for a JAX key, so that `jax.random.key(3)` gives 3; or another seed as it is."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.ndim:
        seed = jax.random.key_data(seed)
    is_raw_key = isinstance(seed, jax.Array | np.ndarray) and seed.dtype == np.uint32 and seed.shape in ((2,), (4,))
    if is_raw_key:
        return int(np.bitwise_xor.reduce(np.asarray(seed)))
    return seed


def split_offset(x: Any) -> tuple[Any, Any]:
    """Return the first row of a 64-bit NumPy array, and the rows less that; or for any other input, 0 and itself.

    On the way to 32 bits, JAX would wrap large integers, and round away what varies about a large offset.
    """
    has_64_bits = isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.dtype.itemsize == 8
    if not has_64_bits or not x.ndim or not len(x) or widest_float() == np.float64:
        return 0, x
    origin = np.nan_to_num(x[0].astype(float), posinf=0, neginf=0)
    return origin, x - origin


# Inside a user's own mesh: on explicit axes, under `jax.set_mesh`, and across a named axis.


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


# The decorators of formulas and of public functions, and the steps that formulas share.


def precise(function: F) -> F:
    """Trace a function with products at full precision. GPUs otherwise round them to TF32, and TPUs to bfloat16."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **kwargs)

    return cast(F, call)


def converting(convert: Callable[[Any], Any], jitted: Any) -> Any:
    """Return a jitted function whose `(args, kwargs)` first go through `convert`.

    JAX reads a jitted function's arguments before any of our code runs, and refuses types that it does not know.
    """

    @functools.wraps(jitted)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = convert((args, kwargs))
        return jitted(*args, **kwargs)

    for name in ("trace", "lower", "eval_shape"):  # `jax.export` needs these
        setattr(call, name, getattr(jitted, name))
    return call


def pure(*static: str, offset_free: Sequence[str] = ()) -> Callable[[F], F]:
    """Decorate a public function. It is jitted, so that the formulas under it run in the caller's precision.

    `static` names the arguments that fix shapes or code. `offset_free` names those whose columns may be shifted with no
    change to the result; their offsets come off before JAX rounds them.
    """

    def decorate(function: F) -> F:
        names = list(inspect.signature(function).parameters)

        def shifted(name: str | None, value: PyTree) -> PyTree:
            if name not in offset_free:
                return value
            return jax.tree.map(lambda x: split_offset(x)[1], value)

        def convert(arguments: tuple[tuple, dict]) -> tuple[tuple, dict]:
            args, kwargs = without_torch(arguments)
            positions = itertools.chain(names, itertools.repeat(None))
            args = tuple(map(shifted, positions, args))
            kwargs = {name: shifted(name, value) for name, value in kwargs.items()}
            return args, kwargs

        jitted = jax.jit(precise(on_any_mesh(function)), static_argnames=static)
        return cast(F, converting(convert, jitted))

    return decorate


def formula(*static: str) -> Callable[[F], F]:
    """Decorate a function to run where its arguments are. `static` names those that fix shapes or code.

    On a device the results may be float64, which JAX would round in any other operation. Pass them only to other
    formulas, index them, or read them back.
    """

    def decorate(function: F) -> F:
        traceable = precise(on_any_mesh(function))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not on_device(args, kwargs):
                return function(*args, **kwargs)
            if is_traced(args, kwargs):
                return traceable(*args, **kwargs)
            if not platforms.current().has_float64:
                return function(*to_host(args), **to_host(kwargs))
            # The arguments are constants, so compute now, even inside the caller's jit.
            with jax.core.eval_context(), jax.enable_x64(True):
                return compiled(traceable, *static)(*args, **kwargs)

        return cast(F, call)

    return decorate


def astype(x: Any, dtype: DTypeLike) -> Any:
    """Return x with this type, and with no copy if it has it already."""
    return x if x.dtype == dtype else _astype(x, dtype)


@formula("dtype")
def _astype(x: Any, dtype: DTypeLike) -> Any:
    if on_device(x):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return x.astype(dtype)


@formula()
def hstack(parts: Sequence[Any]) -> Any:
    """Put matrices side by side, keeping float64 on a device."""
    return namespace(parts).hstack(parts)


@formula()
def vstack(parts: Sequence[Any]) -> Any:
    """Put matrices one below another, keeping float64 on a device."""
    return namespace(parts).vstack(parts)


@formula()
def all_finite(tree: PyTree) -> Any:
    """Say whether no leaf has a NaN or an infinity."""
    xp = namespace(tree)
    return xp.all(xp.array([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def iterate(going: Callable[[PyTree], Any], step: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Apply `step` to the state while `going(state)` holds. This is a formula's while loop."""
    if on_device(state):
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def fold(step: Callable[[PyTree, PyTree], PyTree], state: PyTree, items: PyTree) -> PyTree:
    """Apply `step(state, item)` along the first axis of `items`. This is a formula's for loop."""
    if on_device(state, items):
        final, _ = jax.lax.scan(lambda carried, item: (step(carried, item), None), state, items)
        return final
    n_items = len(jax.tree.leaves(items)[0])
    for i in range(n_items):
        state = step(state, jax.tree.map(operator.itemgetter(i), items))
    return state
