"""`Transform`, which is a chain of fitted steps, and the simple steps.

The other files of this package fit transforms. A fitted model keeps one for each of its inputs. The names of the steps,
and of their fields, are part of the saved format.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from scipy import sparse

from jaxcca._core.arrays import as_array, astype, formula, is_traced, namespace, on_device, widest_float
from jaxcca._core.batch import Batch, PerInput
from jaxcca._core.blocks import as_csr, by_chunks, dense
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.linalg import Affine

Step = TypeVar("Step")

_FLOAT32_ROUNDING = 2**-24
_TOLERATED_ERROR = 1e-3  # in an output of variance 1
_FLOAT32_LIMIT = 1e30  # This leaves room for sums and products below float32's greatest number.


@struct.dataclass(eq=False)  # A tuple could not be passed to jit as the function.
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
        if not sparse.issparse(rows) and not on_device(rows):
            rows = as_array(rows)
        first = self.steps[0]
        # The first field of these steps has an entry for each column. Other steps do not tell their width.
        width = len(first[0]) if isinstance(first, Affine | Clip | Erase | Scale) else rows.shape[-1]
        if rows.ndim == 1:
            return self(rows[:, None], dtype) if width == 1 else self(rows[None], dtype)[0]
        if rows.shape[1:] != (width,):
            raise InputError(f"this transform was fitted on {width} columns, and got shape {rows.shape}; pass those")
        if is_traced(rows) and not is_traced(self) and rows.dtype != np.float64:
            require_float32_suffices(not rounds_away(step_of(self, Affine)))

        scale = step_of(self, Scale) if sparse.issparse(rows) else None
        if scale is not None:  # This is the one transform that keeps rows sparse.
            return scale(rows.tocsr()).astype(np.float64 if dtype is None else dtype)
        if dtype is None:
            dtype = widest_float() if on_device(self, rows) else np.float64
        return _run_steps(self, rows, dtype)

    def then(self, *steps: Any) -> "Transform":
        """Chain more steps.

        Args:
            steps: Transforms, or other pytrees that map rows.

        Returns:
            The transform that applies them after this one.
        """
        chain = self.steps
        for step in steps:
            chain += step.steps if isinstance(step, Transform) else (step,)
        return Transform(chain)


Transforms = PerInput[Transform]


class Scale(NamedTuple):
    """A factor on each column. It does not centre, so sparse rows stay sparse."""

    factors: Vector

    def __call__(self, rows: Matrix) -> Matrix:
        if not sparse.issparse(rows):
            return rows * self.factors
        return type(rows)((rows.data * self.factors[rows.indices], rows.indices, rows.indptr), rows.shape)


class Clip(NamedTuple):
    """Bounds on the values of each column."""

    low: Vector
    high: Vector

    def __call__(self, rows: Matrix) -> Dense:
        return namespace(self, rows).clip(dense(rows), self.low, self.high)


class Erase(NamedTuple):
    """The map x -> x - (x - mean) @ detectors @ directions, which takes out a part of low rank."""

    mean: Vector
    detectors: Dense
    directions: Dense

    def __call__(self, rows: Matrix) -> Dense:
        x = dense(rows)
        return x - (x - self.mean) @ self.detectors @ self.directions


class Saturate(NamedTuple):
    """The map x -> tanh(gain × x)."""

    gain: Scalar

    def __call__(self, rows: Dense) -> Dense:
        return namespace(self, rows).tanh(self.gain * rows)


class Rescale(NamedTuple):
    """A scaling of each row to a `length`. One that is under `shortest` is scaled as if it were that long."""

    length: Scalar
    shortest: Scalar

    def __call__(self, rows: Dense) -> Dense:
        xp = namespace(self, rows)
        squared_lengths = (rows * rows).sum(1, keepdims=True)
        return self.length * rows / xp.sqrt(xp.maximum(squared_lengths, self.shortest**2))


@formula("dtype")
def _run_steps(transform: Transform, rows: Matrix, dtype: DTypeLike) -> Dense:
    """Apply the steps in turn: by one program on a device, and a chunk of rows at a time on the host."""

    def run(chunk: Matrix) -> Dense:
        for step in transform.steps:
            chunk = step(chunk)
        return chunk

    if on_device(transform, rows):
        return astype(run(rows), dtype)
    return by_chunks(run, rows, dtype)


def step_of(transform: Transform | None, kind: type[Step]) -> Step | None:
    """Return the transform's first step of this kind, or None."""
    if transform is None:
        return None
    return next((step for step in transform.steps if isinstance(step, kind)), None)


def identities(n_views: int, given: Transform | None = None) -> Transforms:
    """Return transforms that leave the views as they are, with `given` for Z."""
    return PerInput((Transform(),) * n_views, given)


def apply(transforms: Transforms, rows: Batch, dtype: DTypeLike = np.float64) -> Batch:
    """Apply each input's transform to it, if that input is there. On a device this is one program."""
    run = _apply_on_device if on_device(rows.views, rows.given) else _apply_each
    views, given = run(transforms, rows.views, rows.given, dtype)
    return rows._replace(views=views, given=given)


def _apply_each(
    transforms: Transforms, views: Sequence[Matrix], given: Matrix, dtype: DTypeLike
) -> tuple[tuple[Matrix, ...], Matrix]:
    """Return the views and Z, each through its own transform. An input that is None stays so."""

    def mapped(transform: Transform | None, x: Matrix) -> Matrix:
        return x if x is None or transform is None else transform(x, dtype)

    pairs = zip(transforms.views, views, strict=True)
    return tuple(mapped(transform, x) for transform, x in pairs), mapped(transforms.given, given)


_apply_on_device = formula("dtype")(_apply_each)


def rounds_away(affine: Affine | None) -> bool:
    """Say whether rounding the map's input to float32 would visibly move an output of variance 1, or overflow."""
    if affine is None:
        return False
    mean = np.asarray(affine.mean)
    weights = np.asarray(affine.weights)
    with np.errstate(over="ignore"):
        if weights.ndim == 1:
            offsets = np.abs(mean * weights)
        else:  # The columns' rounding errors are independent, so their squares add.
            offsets = np.sqrt(np.einsum("i,ij,i,ij->j", mean, weights, mean, weights))
    error = _FLOAT32_ROUNDING * offsets.max(initial=0)
    largest = max(np.abs(weights).max(initial=0), np.abs(mean).max())
    return bool(error > _TOLERATED_ERROR or largest > _FLOAT32_LIMIT)


def require_float32_suffices(suffices: bool) -> None:
    """Stop, unless `suffices`, with the message for a map that `rounds_away`."""
    if not suffices:
        raise InputError(
            "an input's offset is so much larger than its spread, as with Unix times, that JAX's float32 would "
            "round the detail away; subtract the offset before fit, enable jax_enable_x64, or keep the model "
            "and the rows out of jit"
        )


def as_matrix(x: Any, name: str = "x") -> Matrix:
    """Return what a public function was passed as rows × columns of floats, dense or sparse."""
    try:
        if isinstance(x, list | tuple) or (hasattr(x, "__array__") and not on_device(x)):
            x = as_array(x)
        if x.ndim not in (1, 2) or x.shape[0] < 2 or not x.shape[-1] or x.dtype.kind == "c":
            raise ValueError
        if x.dtype not in (np.float32, np.float64):
            x = astype(x, np.float32 if x.dtype.name in ("float16", "bfloat16") else np.float64)
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"{name} is not rows × columns of real numbers; give at least two rows, with labels as indicators"
        ) from None
    if sparse.issparse(x):
        return as_csr(x)
    return x[:, None] if x.ndim == 1 else x


def require_finite(tree: Any, name: str = "x") -> None:
    """Stop if any NumPy array or sparse matrix in the tree holds NaN or infinity."""
    if not all(np.isfinite(x.data if sparse.issparse(x) else x).all() for x in jax.tree.leaves(tree)):
        raise InputError(f"{name} holds NaN or infinity; fill those values in, or drop their rows")
