"""A chain of fitted steps, and the simple steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from scipy import sparse

from jaxcca._core.arrays import as_array, astype, formula, is_traced, namespace, on_device, widest_float
from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.stats.affine import Affine, as_csr, by_chunks, dense, require_float32_suffices, rounds_away

Step = TypeVar("Step")


@struct.dataclass(eq=False)  # a tuple could not be passed to jit as the function
class Transform:
    """A map of rows. It is a pytree, and works under jit, vmap and grad.

    Attributes:
        steps: Pytrees that each map rows × columns when they are called. With none, rows stay as they are.
    """

    steps: tuple[Any, ...] = ()

    def __call__(self, rows: Any, dtype: DTypeLike | None = None) -> Matrix:
        """Map rows × columns, or one row. Outside jit the arithmetic is float64, and the result has `dtype`.

        By default that is float64 for a NumPy array, a data frame or a sparse matrix, and JAX's widest for its own.
        """
        if not self.steps:
            return rows
        rows = rows if sparse.issparse(rows) or on_device(rows) else as_array(rows)
        first = self.steps[0]
        width = len(first[0]) if isinstance(first, Affine | Clip | Erase | Scale) else rows.shape[-1]
        if rows.ndim == 1:
            return self(rows[:, None], dtype) if width == 1 else self(rows[None], dtype)[0]
        if rows.shape[1:] != (width,):
            raise InputError(f"this transform was fitted on {width} columns, and got shape {rows.shape}; pass those")
        if is_traced(rows) and not is_traced(self) and rows.dtype != np.float64:
            require_float32_suffices(not rounds_away(step_of(self, Affine)))
        if sparse.issparse(rows) and (scale := step_of(self, Scale)):
            return scale(rows.tocsr()).astype(dtype or np.float64)
        return _apply(self, rows, dtype or (widest_float() if on_device(self, rows) else np.float64))

    def then(self, *steps: Any) -> "Transform":
        """Chain more steps.

        Args:
            steps: Transforms, or other pytrees that map rows.

        Returns:
            The transform that applies them after this one.
        """
        more = (part.steps if isinstance(part, Transform) else (part,) for part in steps)
        return Transform(sum(more, self.steps))


Transforms = PerInput[Transform]


class Scale(NamedTuple):
    """A factor on each column. It does not centre, so sparse rows stay sparse."""

    factors: Vector

    def __call__(self, rows: Matrix) -> Matrix:
        if not sparse.issparse(rows):
            return rows * self.factors
        return type(rows)((rows.data * self.factors[rows.indices], rows.indices, rows.indptr), rows.shape)


class Clip(NamedTuple):
    low: Vector
    high: Vector

    def __call__(self, rows: Matrix) -> Dense:
        return namespace(self, rows).clip(dense(rows), self.low, self.high)


class Erase(NamedTuple):
    """x - (x - mean) @ detectors @ directions, which is a projection of low rank."""

    mean: Vector
    detectors: Dense
    directions: Dense

    def __call__(self, rows: Matrix) -> Dense:
        return dense(rows) - (dense(rows) - self.mean) @ self.detectors @ self.directions


class Saturate(NamedTuple):
    """tanh(gain × value)."""

    gain: Scalar

    def __call__(self, rows: Dense) -> Dense:
        return namespace(self, rows).tanh(self.gain * rows)


class Rescale(NamedTuple):
    """Scale each row to a `length`. One that is under `shortest` is scaled as if it were that long."""

    length: Scalar
    shortest: Scalar

    def __call__(self, rows: Dense) -> Dense:
        xp = namespace(self, rows)
        return self.length * rows / xp.sqrt(xp.maximum((rows * rows).sum(1, keepdims=True), self.shortest**2))


@formula("dtype")
def _apply(transform: Transform, rows: Matrix, dtype: DTypeLike) -> Dense:
    def run(chunk: Matrix) -> Dense:
        for step in transform.steps:
            chunk = step(chunk)
        return chunk

    return astype(run(rows), dtype) if on_device(transform, rows) else by_chunks(run, rows, dtype)


def step_of(transform: Transform | None, kind: type[Step]) -> Step | None:
    """The first of a kind."""
    return next((step for step in transform.steps if isinstance(step, kind)), None) if transform else None


def identities(n_views: int, given: Transform | None = None) -> Transforms:
    return PerInput((Transform(),) * n_views, given)


def apply(transforms: Transforms, rows: Rows, dtype: DTypeLike = np.float64) -> Rows:
    """To each input that is there. On a device this is one program."""
    run = _apply_on_device if on_device(rows.views, rows.given) else _apply_each
    views, given = run(transforms, rows.views, rows.given, dtype)
    return rows._replace(views=views, given=given)


def _apply_each(transforms: Transforms, views: Sequence[Matrix], given: Matrix, dtype: DTypeLike) -> tuple[Any, Any]:
    mapped = tuple(
        x if x is None else transform(x, dtype) for transform, x in zip(transforms.views, views, strict=True)
    )
    return mapped, given if given is None or transforms.given is None else transforms.given(given, dtype)


_apply_on_device = formula("dtype")(_apply_each)


def as_matrix(x: Any, name: str = "x") -> Matrix:
    """What a public function was passed, as rows × columns of floats."""
    try:
        if isinstance(x, list | tuple) or (hasattr(x, "__array__") and not on_device(x)):
            x = as_array(x)
        if x.ndim in (1, 2) and x.shape[0] > 1 and x.dtype.kind != "c" and x.shape[-1]:
            is_half = x.dtype.name in ("float16", "bfloat16")
            x = x if x.dtype in (np.float32, np.float64) else astype(x, np.float32 if is_half else np.float64)
            return as_csr(x) if sparse.issparse(x) else x[:, None] if x.ndim == 1 else x
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(f"{name} is not rows × columns of real numbers; give at least two rows, with labels as indicators")


def require_finite(tree: Any, name: str = "x") -> None:
    """Of NumPy arrays."""
    if not all(np.isfinite(x.data if sparse.issparse(x) else x).all() for x in jax.tree.leaves(tree)):
        raise InputError(f"{name} holds NaN or infinity; fill those values in, or drop their rows")
