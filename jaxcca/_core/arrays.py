"""One formula for three kinds of array.

NumPy arrays run on the host in float64, with nothing to compile. JAX arrays run on their device, compiled, with
float64 enabled; a TPU has none, and hands them to the host. Inside a user's jit, vmap or grad, the precision is the
user's.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxcca._core import platforms
from jaxcca._core.compiling import compiled
from jaxcca._core.meshes import on_any_mesh

F = TypeVar("F", bound=Callable[..., Any])


def on_device(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))


def to_host(arrays: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, arrays)


def is_torch(x: Any) -> bool:
    torch = sys.modules.get("torch")  # loaded already if x came from it
    return torch is not None and isinstance(x, torch.Tensor)


def as_array(x: Any) -> np.ndarray:
    """A PyTorch tensor may be on any device, have a gradient, or be of a type that NumPy lacks."""
    if not is_torch(x):
        return np.asarray(x)
    return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy(force=True)


def as_seed(seed: Any) -> Any:
    """Return the integer that stands for a JAX key, so that `jax.random.key(3)` gives 3; or another seed as it is."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.ndim:
        seed = jax.random.key_data(seed)
    if isinstance(seed, jax.Array | np.ndarray) and seed.dtype == np.uint32 and seed.shape in ((2,), (4,)):
        return int(np.bitwise_xor.reduce(np.asarray(seed)))
    return seed


def without_torch(tree: Any) -> Any:
    if "torch" not in sys.modules or not any(map(is_torch, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: as_array(x) if is_torch(x) else x, tree)


def converting(convert: Callable[[Any], Any], jitted: Any) -> Any:
    """JAX reads a jitted function's arguments before any of our code runs, and refuses types that it does not know."""

    @functools.wraps(jitted)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = convert((args, kwargs))
        return jitted(*args, **kwargs)

    vars(call).update({name: getattr(jitted, name) for name in ("trace", "lower", "eval_shape")})  # for jax.export
    return call


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    return jnp if on_device(*trees) else np


def constant(x: Any) -> Any:
    """No gradient passes through."""
    return jax.lax.stop_gradient(x) if is_traced(x) else x


def widest_float() -> Any:
    """float64 if the user has enabled it in JAX, else float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def working_dtype(views: Sequence[Any]) -> Any:
    """float64 if the user has enabled it in JAX and brought it, else float32."""
    return np.float64 if widest_float() == np.float64 and any(x.dtype == np.float64 for x in views) else np.float32


def precise(function: F) -> F:
    """Trace with products at full precision. GPUs otherwise round them to TF32, and TPUs to bfloat16."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **kwargs)

    return cast(F, call)


def pure(*static: str, offset_free: Sequence[str] = ()) -> Callable[[F], F]:
    """For a public function: jitted, so that the formulas under it run in the caller's precision.

    `static` names the arguments that fix shapes or code. `offset_free` names those whose columns may be shifted with no
    change to the result.
    """

    def decorate(function: F) -> F:
        names = list(inspect.signature(function).parameters)

        def converted(name: str | None, value: Any) -> Any:
            return jax.tree.map(lambda x: split_offset(x)[1], value) if name in offset_free else value

        def convert(arguments: tuple[tuple, dict]) -> tuple[tuple, dict]:
            args, kwargs = without_torch(arguments)
            args = tuple(converted(name, x) for x, name in zip(args, names + [None] * len(args), strict=False))
            return args, {name: converted(name, x) for name, x in kwargs.items()}

        return cast(F, converting(convert, jax.jit(precise(on_any_mesh(function)), static_argnames=static)))

    return decorate


def split_offset(x: Any) -> tuple[Any, Any]:
    """Return the first row of a 64-bit NumPy array, and the rows less that; or for any other input, 0 and itself.

    On the way to 32 bits, JAX would wrap large integers, and round away what varies about a large offset.
    """
    is_wide = isinstance(x, np.ndarray) and x.dtype.kind in "iuf" and x.dtype.itemsize == 8
    if not is_wide or not x.ndim or not len(x) or widest_float() == np.float64:
        return 0, x
    origin = np.nan_to_num(x[0].astype(float), posinf=0, neginf=0)
    return origin, x - origin


def formula(*static: str) -> Callable[[F], F]:
    """Run where the arguments are. `static` names those that fix shapes or code.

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
            with jax.core.eval_context(), jax.enable_x64(True):  # now, even inside the caller's jit
                return compiled(traceable, *static)(*args, **kwargs)

        return cast(F, call)

    return decorate


def astype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else _astype(x, dtype)


@formula("dtype")
def _astype(x: Any, dtype: Any) -> Any:
    return x.astype(jax.dtypes.canonicalize_dtype(dtype)) if on_device(x) else x.astype(dtype)


@formula()
def hstack(parts: Any) -> Any:
    return namespace(parts).hstack(parts)


@formula()
def vstack(parts: Any) -> Any:
    return namespace(parts).vstack(parts)


@formula()
def all_finite(tree: Any) -> Any:
    xp = namespace(tree)
    return xp.all(xp.array([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def iterate(going: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """A while loop, inside a formula."""
    if on_device(state):
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def fold(step: Callable[[Any, Any], Any], state: Any, items: Any) -> Any:
    """A loop over the first axis of some arrays, inside a formula."""
    if on_device(state, items):
        return jax.lax.scan(lambda own, item: (step(own, item), None), state, items)[0]
    for i in range(len(jax.tree.leaves(items)[0])):
        state = step(state, jax.tree.map(operator.itemgetter(i), items))
    return state
