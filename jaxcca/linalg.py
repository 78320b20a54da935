"""Inverse square roots, whitening and the SVD. Every public function works under jit, vmap and grad.

Ridges are relative: `ridge` adds that share of the mean eigenvalue to the diagonal, so results do not depend on the
units of the data. The rest of the package also takes from here its affine map, and the factorisations that accept
either a NumPy array, which stays on the host, or a JAX array, which stays on its device.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike, DTypeLike
from scipy import sparse
from scipy.linalg import eigh_tridiagonal, get_lapack_funcs, lapack

from jaxcca._core.arrays import astype, formula, on_any_mesh, on_device, without_torch
from jaxcca._core.blocks import by_chunks, dense, one_blas_thread
from jaxcca._core.errors import InputError
from jaxcca._core.platforms import by_platform
from jaxcca._core.types import Dense, Matrix, Vector

__all__ = ["add_ridge", "inv_cholesky", "inv_sqrt", "inv_sqrt_newton", "svd", "whiten"]

Whitening = Literal["eigh", "newton", "cholesky"]
Factors = tuple[Any, Any, Any]  # U, s and V, which are NumPy's or JAX's as the matrix is

_PARTIAL_EIGH_WIDTH = 128  # From here, finding only a few eigenvectors repays the several calls of LAPACK.
_THREADED_WIDTH = 1500  # From here, LAPACK's threads repay their waiting.
_BATCHED_SVD_WIDTH = 32  # cuSOLVER takes wider SVDs one at a time.
_GRAM_SCHMIDT_WIDTH = 128  # Wider matrices are quicker by halves, which take matrix products.
# A Gram matrix loses small singular values. It serves only if the least square is over this share of the greatest.
_RESOLVED_IN_STACK = 1e-10
_RESOLVED_ON_HOST = 1e-6
_INDEFINITE = 1e-3  # A negative eigenvalue of this share of the largest cannot be rounding error.
_GREATEST_STRETCH = 1.65  # At √3 Newton's step would send the top of the spectrum to 0, where rounding swamps it.

# GPUs otherwise round products to TF32, and TPUs to bfloat16.
matmul = functools.partial(jnp.matmul, precision="highest")


class Affine(NamedTuple):
    """The map x -> (x - mean) @ weights + offset, of dense or sparse rows. One-dimensional weights scale each column.

    The mean comes off first and in float64, because float32 would erase what varies about a large offset.
    """

    mean: Any
    weights: Any
    offset: Any = np.zeros(1, np.float32)

    @formula("dtype")
    def __call__(self, x: Matrix, dtype: DTypeLike = np.float64) -> Any:
        """Map rows × columns, and return the result as `dtype`."""
        if on_device(self, x):
            return astype(self._apply(x), dtype)
        return by_chunks(self._apply, x, dtype)

    @formula()
    def then(self, weights: Dense) -> "Affine":
        """Return this map, which must have no offset, followed by a product with `weights`."""
        if self.weights.ndim == 1:
            return Affine(self.mean, self.weights[:, None] * weights)
        return Affine(self.mean, self.weights @ weights)

    def _apply(self, x: Matrix) -> Dense:
        """Return (x - mean) times the weights, plus the offset. Weights with one axis scale the columns."""
        if self.weights.ndim == 1:
            return (dense(x) - self.mean) * self.weights + self.offset
        if sparse.issparse(x):  # Centring would make the rows dense.
            return x @ self.weights - (self.mean @ self.weights - self.offset)
        return (x - self.mean) @ self.weights + self.offset


def as_float(x: ArrayLike) -> Array:
    """Return x as JAX floats. Integers and half precision are promoted, since statistics would overflow in them."""
    x = jnp.asarray(without_torch(x))
    if x.dtype.kind == "c":
        raise InputError("complex numbers are not supported; put the real and imaginary parts in columns of their own")
    return x if x.dtype in (jnp.float32, jnp.float64) else x.astype(jnp.float32)


def add_ridge(matrix: ArrayLike, ridge: ArrayLike) -> Array:
    """Regularise a covariance.

    Args:
        matrix: Square.
        ridge: A share of the mean eigenvalue.

    Returns:
        matrix + ridge × mean eigenvalue × I.
    """
    matrix = as_float(matrix)
    chex.assert_shape(matrix, (matrix.shape[-1],) * 2)
    return matrix + ridge * jnp.diagonal(matrix).mean() * jnp.eye(len(matrix), dtype=matrix.dtype)


def whiten(x: ArrayLike, covariance: ArrayLike, ridge: ArrayLike = 0.0, method: Whitening = "eigh") -> Array:
    """Multiply rows by an inverse square root of their covariance.

    Args:
        x: Centred rows.
        covariance: Theirs, or a running estimate of it.
        ridge: As in `add_ridge`.
        method: "eigh" for `inv_sqrt`, "newton" for `inv_sqrt_newton`, or "cholesky" for `inv_cholesky`.

    Returns:
        Rows whose covariance is the identity.
    """
    roots = {"eigh": inv_sqrt, "newton": inv_sqrt_newton, "cholesky": inv_cholesky}
    if method not in roots:
        raise ValueError(f"method={method!r} is not known; use one of {', '.join(map(repr, roots))}")
    return matmul(as_float(x), roots[method](covariance, ridge))


def whiten_each(xs: Sequence[Array], covariances: Sequence[Array], ridge: ArrayLike, method: Whitening) -> list[Array]:
    """Whiten several arrays of one shape. Newton's iteration takes them as a stack, which spares a GPU's launches."""
    if method != "newton":
        return [whiten(x, covariance, ridge, method) for x, covariance in zip(xs, covariances, strict=True)]
    ridged = jnp.stack([add_ridge(covariance, ridge) for covariance in covariances])
    return list(matmul(as_float(jnp.stack(xs)), _newton(ridged)))


def inv_sqrt(matrix: ArrayLike, ridge: ArrayLike = 0.0, *, cutoff: ArrayLike | None = None) -> Array:
    """Return the symmetric inverse square root of a positive semi-definite matrix, by eigh.

    Args:
        matrix: Symmetric.
        ridge: As in `add_ridge`.
        cutoff: Eigenvalues up to this count as zero and stay zero, as in a pseudo-inverse. By default, the rounding
            error of the largest.

    Returns:
        matrix^(-1/2), with a derivative that is finite at repeated eigenvalues. An indefinite matrix has no root,
        and traced code cannot raise, so it gives NaN.
    """
    matrix = add_ridge(matrix, ridge)
    return _inv_sqrt(matrix, None if cutoff is None else jnp.asarray(cutoff, matrix.dtype))


def _root_spectrum(matrix: Array, cutoff: Array | None) -> tuple[Array, Array, Array]:
    """Return the eigenvalues' square roots, their reciprocals, and the eigenvectors. Both are 0 up to the cutoff."""
    values, vectors = eigh(matrix)
    if cutoff is None:
        cutoff = 4 * jnp.finfo(matrix.dtype).eps * values[-1]
    # NaN, and eigenvalues too negative to be rounding error, must reach the caller.
    is_null = (values <= cutoff) & (values >= -_INDEFINITE * values[-1])
    roots = jnp.sqrt(jnp.where(is_null, 1, values))
    return jnp.where(is_null, 0, roots), jnp.where(is_null, 0, 1 / roots), vectors


@jax.custom_jvp
def _inv_sqrt(matrix: Array, cutoff: Array | None) -> Array:
    _, inverses, vectors = _root_spectrum(matrix, cutoff)
    return matmul(vectors * inverses[None], vectors.T)


@_inv_sqrt.defjvp
def _inv_sqrt_jvp(primals: tuple[Array, Array | None], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Scale the change, in the eigenvectors' basis, by the divided differences of 1/√λ (Daleckii and Krein)."""
    roots, inverses, vectors = _root_spectrum(*primals)
    change = (tangents[0] + tangents[0].T) / 2
    # Between two kept directions, this form never divides by a gap between eigenvalues.
    sums = roots[:, None] + roots[None]
    within = -inverses[:, None] * inverses[None] / jnp.where(sums == 0, 1, sums)
    # Between a kept direction and a null one, the divided difference is (1/√λ - 0) / (λ - 0).
    across = jnp.where((roots == 0)[None], (inverses**3)[:, None], 0)
    rotated = matmul(matmul(vectors.T, change), vectors)
    tangent = matmul(matmul(vectors, (within + across + across.T) * rotated), vectors.T)
    return matmul(vectors * inverses[None], vectors.T), tangent


def inv_sqrt_newton(matrix: ArrayLike, ridge: ArrayLike = 0.0) -> Array:
    """Return `inv_sqrt` of a positive definite matrix from matrix products alone, for accelerators.

    This is the coupled Newton-Schulz iteration, with each step stretched for the interval that still
    holds the spectrum. A short run settles a well-conditioned matrix. Any other gets a second run, which
    reaches eigenvalues of 1e-8 of the Frobenius norm: all that float32 resolves.

    Args:
        matrix: Positive definite once the ridge is added.
        ridge: As in `add_ridge`.

    Returns:
        matrix^(-1/2).
    """
    return _newton(add_ridge(matrix, ridge))


def _stretches(low: float, tolerance: float) -> list[float]:
    """Return the factors a for which s -> as(3 - a²s²)/2 takes all of [low, 1] to 1 in the fewest steps."""
    stretches = []
    while 1 - low > tolerance:
        stretch = min(_GREATEST_STRETCH, (3 / (1 + low + low**2)) ** 0.5)
        low = stretch * low * (3 - (stretch * low) ** 2) / 2
        stretches.append(stretch)
    return stretches


_FIRST_RUN = _stretches(low=0.04, tolerance=2e-4)
_SECOND_RUN = _stretches(low=0.003, tolerance=1e-12)
# One more step squares the error, so an error under these ends near the precision of the type.
_SETTLED_IN_FLOAT32 = 5e-3
_SETTLED_IN_FLOAT64 = 1e-8


def _newton(matrix: Array) -> Array:
    """Return the inverse square root of one matrix, or of each in a stack. Under vmap both runs are always made."""
    peak = jax.lax.stop_gradient(matrix.max((-2, -1), keepdims=True))  # Dividing by it keeps the squares in range.
    norm = peak * jnp.linalg.norm(matrix / peak, axis=(-2, -1), keepdims=True)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)

    def step(pair: tuple[Array, Array], stretch: Array) -> tuple[tuple[Array, Array], None]:
        root, inverse = pair
        correction = stretch * (1.5 * identity - 0.5 * stretch**2 * matmul(inverse, root))
        return (matmul(root, correction), matmul(correction, inverse)), None

    def run(root: Array, inverse: Array, stretches: list[float], unroll: bool) -> tuple[Array, Array]:
        return jax.lax.scan(step, (root, inverse), jnp.array(stretches, matrix.dtype), unroll=unroll)[0]

    # The inverse starts as the identity, so the first step needs one product and not three.
    first = _FIRST_RUN[0]
    correction = first * (1.5 * identity - 0.5 * first**2 * matrix / norm)
    root, inverse = run(matmul(matrix / norm, correction), correction, _FIRST_RUN[1:], unroll=True)
    error = identity - matmul(inverse, root)

    def last_step() -> Array:
        return inverse + 0.5 * matmul(error, inverse)

    def second_run() -> Array:
        # A loop would fall out of a CUDA graph, and make the host wait. A CPU compiles a loop faster.
        looped = functools.partial(run, stretches=_SECOND_RUN, unroll=False)
        unrolled = functools.partial(run, stretches=_SECOND_RUN, unroll=True)
        return by_platform(root, inverse, cpu=looped, accelerator=unrolled)[1]

    tolerance = _SETTLED_IN_FLOAT32 if matrix.dtype == jnp.float32 else _SETTLED_IN_FLOAT64
    return jax.lax.cond(jnp.linalg.norm(error) < tolerance, last_step, second_run) / jnp.sqrt(norm)


def inv_cholesky(matrix: ArrayLike, ridge: ArrayLike = 0.0) -> Array:
    """Return `inv_sqrt` up to a rotation, at a fraction of the cost.

    Args:
        matrix: Positive definite once the ridge is added; otherwise the result is NaN.
        ridge: As in `add_ridge`.

    Returns:
        The upper triangular W with Wᵀ matrix W = I.
    """
    return _inv_cholesky(add_ridge(matrix, ridge))


@jax.custom_jvp
def _inv_cholesky(matrix: Array) -> Array:
    # On a CPU, LAPACK's threads keep spinning after each call and halve the speed of XLA's own.
    return by_platform(matrix, cpu=_inv_cholesky_by_halves, accelerator=_inv_cholesky_by_factor)


@_inv_cholesky.defjvp
def _inv_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate WᵀΣW = I. Three products cost far less than going back through the factorisation."""
    root = _inv_cholesky(*primals)
    change = (tangents[0] + tangents[0].T) / 2
    white = matmul(matmul(root.T, change), root)
    return root, -matmul(root, jnp.triu(white, 1) + jnp.diag(jnp.diagonal(white)) / 2)


def _inv_cholesky_by_factor(matrix: Array) -> Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True).T


def _inv_cholesky_by_halves(matrix: Array) -> Array:
    """Whiten the first half of the columns, and then what they leave of the second half."""
    if len(matrix) <= _GRAM_SCHMIDT_WIDTH:
        return _gram_schmidt(matrix)
    half = len(matrix) // 2
    first = _inv_cholesky_by_halves(matrix[:half, :half])
    shared = matmul(first.T, matrix[:half, half:])
    second = _inv_cholesky_by_halves(matrix[half:, half:] - matmul(shared.T, shared))
    corner = -matmul(first, matmul(shared, second))
    return jnp.block([[first, corner], [jnp.zeros_like(corner.T), second]])


def _gram_schmidt(matrix: Array) -> Array:
    """Return as columns the unit vectors, made orthonormal in turn with the matrix as the inner product."""
    positions = jnp.arange(len(matrix))

    def add_vector(j: int, vectors: Array) -> Array:
        shared = matmul(vectors, matrix[j])
        length = jnp.sqrt(matrix[j, j] - matmul(shared, shared))
        unit_vector = (positions == j).astype(vectors.dtype)
        return vectors.at[j].set((unit_vector - matmul(shared, vectors)) / length)

    return jax.lax.fori_loop(0, len(matrix), add_vector, jnp.zeros_like(matrix)).T


@jax.custom_jvp
def inverse_factor(matrix: Array) -> Array:
    """Return some W with W Wᵀ = matrix⁻¹ by the platform's quickest route, for uses that a rotation leaves alone."""

    def polished(root: Array, steps: int) -> Array:
        # Rounding errors add up in a root that is built on itself. Newton steps that read the matrix again mend them.
        for _ in range(steps):
            root = 1.5 * root - 0.5 * matmul(root, matmul(root.T, matmul(matrix, root)))
        return root

    # A small matrix is that of a network's outputs, which nearly repeat each other; and a step costs it little.
    cpu_steps = 1 if len(matrix) <= _GRAM_SCHMIDT_WIDTH else 0
    return by_platform(
        cpu=lambda: polished(_inv_cholesky_by_halves(matrix), cpu_steps),
        accelerator=lambda: polished(_newton(matrix), steps=3),  # No CUDA graph can hold a Cholesky factorisation.
    )


@inverse_factor.defjvp
def _inverse_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Return the change that keeps WᵀΣW = I without turning W."""
    root = inverse_factor(*primals)
    half_change = (tangents[0] + tangents[0].T) / 4
    return root, -matmul(root, matmul(matmul(root.T, half_change), root))


@on_any_mesh
def svd(matrix: Array) -> Factors:
    """Return the thin SVD, with a derivative that is always finite.

    Vectors that share a singular value can turn freely among themselves. The derivative holds them still.

    Args:
        matrix: Of any two dimensions.

    Returns:
        U, s and V, with matrix = U diag(s) Vᵀ and s in descending order.
    """
    return _svd(matrix)


@jax.custom_jvp
def _svd(matrix: Array) -> Factors:
    return by_platform(as_float(matrix), cpu=sequential_vmap(_plain_svd), accelerator=_stacked_under_vmap(_plain_svd))


@_svd.defjvp
def _svd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factors, Factors]:
    """Return the usual derivative of the SVD, without its terms that divide by a gap or a value of nearly 0."""
    u, s, v = _svd(*primals)
    (change,) = tangents
    eps = float(jnp.finfo(s.dtype).eps)

    def reciprocal(x: Array, margin: ArrayLike = 0.0) -> Array:
        is_zero = jnp.abs(x) <= 16 * eps * s[0] + margin
        return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))

    left = matmul(change, v)
    right = matmul(change.T, u)
    core = matmul(u.T, left)
    # Over a smaller gap the turn is so fast that its rounding error would swamp whatever it cancels out of.
    least_gap = eps**0.6 * jnp.maximum(s[None], s[:, None])
    shared_turn = (core + core.T) / 2 * reciprocal(s[None] - s[:, None], least_gap)
    opposite_turn = (core - core.T) / 2 * reciprocal(s[None] + s[:, None])
    du = matmul(u, shared_turn + opposite_turn) + (left - matmul(u, core)) * reciprocal(s)[None]
    dv = matmul(v, shared_turn - opposite_turn) + (right - matmul(v, core.T)) * reciprocal(s)[None]
    return (u, s, v), (du, jnp.diagonal(core), dv)


def _plain_svd(matrix: Array) -> Factors:
    u, s, vt = jnp.linalg.svd(matrix, full_matrices=False)
    return u, s, vt.mT


def _stacked_under_vmap(function: Callable[[Array], Factors]) -> Callable[[Array], Factors]:
    """Return an SVD that calls `function`, and that under vmap calls `_svd_of_stack` on all the matrices at once."""
    mapped = custom_vmap(function)
    mapped.def_vmap(lambda _, __, stack: (_stacked_under_vmap(_svd_of_stack)(stack), (True, True, True)))
    return mapped


def _svd_of_stack(stack: Array) -> Factors:
    """Go through the Gram matrices where float64 allows it, since cuSOLVER takes eigendecompositions all at once."""
    if stack.dtype != jnp.float64 or max(stack.shape[-2:]) <= _BATCHED_SVD_WIDTH:
        return _plain_svd(stack)
    if stack.shape[-2] > stack.shape[-1]:
        return _svd_of_stack(stack.mT)[::-1]
    squares, u = (part[..., ::-1] for part in jnp.linalg.eigh(matmul(stack, stack.mT)))
    s = jnp.sqrt(squares)
    is_resolved = (squares[..., -1] > _RESOLVED_IN_STACK * squares[..., 0]).all()
    return jax.lax.cond(is_resolved, lambda: (u, s, matmul(stack.mT, u) / s[..., None, :]), lambda: _plain_svd(stack))


def unbatched(factorize: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Return a factorisation that, under vmap on a CPU, takes one matrix at a time.

    A batched LAPACK call waits for XLA's threads while it holds one, so two at once can hang two cores for ever.
    """
    return functools.partial(by_platform, cpu=sequential_vmap(factorize), accelerator=factorize)


_eigh = unbatched(lambda matrix: tuple(jnp.linalg.eigh(matrix)))


def eigh(matrix: Dense) -> tuple[Any, Any]:
    """Return the eigenvalues of a symmetric matrix in ascending order, and its eigenvectors as columns."""
    return _eigh(matrix) if isinstance(matrix, Array) else np.linalg.eigh(matrix)


def descending_eigh(matrix: Dense) -> tuple[Any, Any]:
    """Return `eigh` with the largest eigenvalue first."""
    values, vectors = eigh(matrix)
    return values[::-1], vectors[:, ::-1]


def leading_eigenvectors(matrix: Dense, count: int) -> Any:
    """Return the first `count` eigenvectors of a positive semi-definite matrix."""
    if isinstance(matrix, Array):  # They are its singular vectors, whose derivative is finite at ties.
        return svd(matrix)[0][:, :count]
    return _leading_eigh(matrix, count)[1]


def _leading_eigh(matrix: np.ndarray, count: int) -> tuple[Vector, Dense]:
    """Return all the eigenvalues in descending order, and the first vectors. The rest would triple the time."""
    size = len(matrix)
    is_small = size < max(_PARTIAL_EIGH_WIDTH, 8 * count)
    if is_small or matrix.dtype != np.float64 or not np.isfinite(matrix.diagonal()).all():
        values, vectors = descending_eigh(matrix)
        return values, vectors[:, :count].copy()
    workspace = 64 * size
    # SciPy has a BLAS of its own, whose threads would have to compete with NumPy's while those still spin.
    with one_blas_thread if size < _THREADED_WIDTH else contextlib.nullcontext():
        # Reduce the matrix to a tridiagonal one, solve that, and reflect its eigenvectors back.
        reflectors, diagonal, off_diagonal, factors, _ = lapack.dsytrd(matrix.T, lower=True, lwork=workspace)
        values = eigh_tridiagonal(diagonal, off_diagonal, eigvals_only=True, lapack_driver="sterf")
        vectors = eigh_tridiagonal(diagonal, off_diagonal, select="i", select_range=(size - count, size - 1))[1]
        vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], factors, vectors[1:], workspace)[0]
    return values[::-1], vectors[:, ::-1].copy()


def thin_svd(matrix: Dense) -> Factors:
    """Return U, s and V, with even the small singular values accurate."""
    if isinstance(matrix, Array):
        return svd(matrix)
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    return u, s, vt.T


def leading_svd(matrix: Dense, count: int) -> Factors:
    """Return the first `count` left vectors, all the singular values, and the first `count` right vectors."""
    if isinstance(matrix, np.ndarray):
        if len(matrix) > matrix.shape[1]:
            return leading_svd(matrix.T, count)[::-1]
        squares, u = _leading_eigh(matrix @ matrix.T, count)  # This takes a third of the time of an SVD.
        if squares[:count][-1] > _RESOLVED_ON_HOST * squares[0]:
            s = np.sqrt(np.maximum(squares, 0))
            return u, s, matrix.T @ u / s[:count]
    u, s, v = thin_svd(matrix)
    return u[:, :count], s, v[:, :count]


def is_positive_definite(matrix: Dense) -> Any:
    """Say whether a symmetric matrix has a Cholesky factor, in its own precision."""
    if isinstance(matrix, Array):
        return jnp.isfinite(jnp.linalg.cholesky(matrix)).all()
    factor, failed = get_lapack_funcs("potrf", [matrix])(matrix.T, clean=False)  # NumPy's always works in float64.
    return not failed and np.isfinite(factor.diagonal()).all()
