"""Inverse square roots, whitening and the SVD. Every function works under jit, vmap and grad.

Ridges are relative: `ridge` adds that share of the mean eigenvalue to the diagonal, so results do not
depend on the units of the data.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from scipy.linalg import eigh_tridiagonal, get_lapack_funcs, lapack

from jaxcca._core import blas
from jaxcca._core.arrays import without_torch
from jaxcca._core.errors import InputError
from jaxcca._core.meshes import on_any_mesh
from jaxcca._core.platforms import by_platform

__all__ = ["add_ridge", "inv_cholesky", "inv_sqrt", "inv_sqrt_newton", "svd", "whiten"]

Whitening = Literal["eigh", "newton", "cholesky"]
Pair = tuple[Array, Array]
Factors = tuple[Array, Array, Array]

_LARGE, _HUGE = 128, 1500  # columns of a matrix that is worth several calls of LAPACK, and several threads

# GPUs otherwise round products to TF32, and TPUs to bfloat16.
matmul = functools.partial(jnp.matmul, precision="highest")


def unbatched(factorize: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Under vmap on a CPU, factorise one matrix at a time.

    A batched LAPACK call waits for XLA's threads while it holds one, so two at once can hang two cores for ever.
    """
    return functools.partial(by_platform, cpu=sequential_vmap(factorize), accelerator=factorize)


_eigh = unbatched(lambda matrix: tuple(jnp.linalg.eigh(matrix)))


def _plain_svd(matrix: Array) -> Factors:
    u, s, vt = jnp.linalg.svd(matrix, full_matrices=False)
    return u, s, vt.mT


def _svd_of_stack(stack: Array) -> Factors:
    """cuSOLVER takes SVDs of over 32 columns one at a time, and eigendecompositions all at once.

    Going through the Gram matrix loses the small singular values. So it serves in float64, and if none is tiny.
    """
    if stack.dtype != jnp.float64 or max(stack.shape[-2:]) <= 32:
        return _plain_svd(stack)
    if stack.shape[-2] > stack.shape[-1]:
        return _svd_of_stack(stack.mT)[::-1]
    squares, u = (part[..., ::-1] for part in jnp.linalg.eigh(matmul(stack, stack.mT)))
    s = jnp.sqrt(squares)
    is_resolved = (squares[..., -1] > 1e-10 * squares[..., 0]).all()
    return jax.lax.cond(is_resolved, lambda: (u, s, matmul(stack.mT, u) / s[..., None, :]), lambda: _plain_svd(stack))


def _when_mapped(alone: Callable[[Array], Factors]) -> Any:
    function = custom_vmap(alone)
    function.def_vmap(lambda _, __, stack: (_when_mapped(_svd_of_stack)(stack), (True,) * 3))
    return function


# The formulas factorise through the next four, which take a NumPy array to NumPy and a JAX array to its device.


def eigh(matrix: Any) -> tuple[Any, Any]:
    return _eigh(matrix) if isinstance(matrix, Array) else np.linalg.eigh(matrix)


def leading_eigenvectors(matrix: Any, count: int) -> Any:
    """Of a positive semi-definite matrix. They are its singular vectors, whose derivative is finite at ties."""
    return svd(matrix)[0][:, :count] if isinstance(matrix, Array) else _leading_eigh(matrix, count)[1]


def _leading_eigh(matrix: np.ndarray, count: int) -> tuple[Any, Any]:
    """Return all the eigenvalues in descending order, and the first vectors. The rest would triple the time."""
    size = len(matrix)
    if size < max(_LARGE, 8 * count) or matrix.dtype != np.float64 or not np.isfinite(matrix.diagonal()).all():
        values, vectors = np.linalg.eigh(matrix)
        return values[::-1], vectors[:, ::-1][:, :count].copy()
    # SciPy has a BLAS of its own, whose threads would have to compete with NumPy's while those still spin.
    with blas.one_thread if size < _HUGE else contextlib.nullcontext():
        reflectors, diagonal, beside, factors, _ = lapack.dsytrd(matrix.T, lower=True, lwork=64 * size)
        values = eigh_tridiagonal(diagonal, beside, eigvals_only=True, lapack_driver="sterf")
        vectors = eigh_tridiagonal(diagonal, beside, select="i", select_range=(size - count, size - 1))[1]
        vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], factors, vectors[1:], 64 * size)[0]
    return values[::-1], vectors[:, ::-1].copy()


def thin_svd(matrix: Any) -> tuple[Any, Any, Any]:
    """Return U, s and V, with even the small singular values accurate."""
    if isinstance(matrix, Array):
        return svd(matrix)
    u, values, vt = np.linalg.svd(matrix, full_matrices=False)
    return u, values, vt.T


def leading_svd(matrix: Any, count: int) -> tuple[Any, Any, Any]:
    """The first left vectors, all the singular values, and the first right vectors."""
    if isinstance(matrix, Array):
        u, values, v = svd(matrix)
        return u[:, :count], values, v[:, :count]
    if len(matrix) > matrix.shape[1]:
        return leading_svd(matrix.T, count)[::-1]
    squares, u = _leading_eigh(matrix @ matrix.T, count)  # a third of the time, but blind to tiny values
    if squares[:count][-1] > 1e-6 * squares[0]:
        roots = np.sqrt(np.maximum(squares, 0))
        return u, roots, matrix.T @ u / roots[:count]
    left, roots, right = thin_svd(matrix)
    return left[:, :count], roots, right[:, :count]


def is_positive_definite(matrix: Any) -> Any:
    if isinstance(matrix, Array):
        return jnp.isfinite(jnp.linalg.cholesky(matrix)).all()
    factor, failed = get_lapack_funcs("potrf", [matrix])(matrix.T, clean=False)  # NumPy's is always in float64
    return not failed and np.isfinite(factor.diagonal()).all()


def as_float(x: ArrayLike) -> Array:
    """Promote integers and half precision, in which statistics would overflow or round away."""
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


def inv_sqrt(matrix: ArrayLike, ridge: ArrayLike = 0.0, *, cutoff: ArrayLike | None = None) -> Array:
    """The symmetric inverse square root of a positive semi-definite matrix, by eigh.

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


def _spectrum(matrix: Array, cutoff: Array | None) -> tuple[Array, Array, Array]:
    """Square roots of the eigenvalues and their reciprocals, both zero below the cutoff; eigenvectors."""
    values, vectors = eigh(matrix)
    if cutoff is None:
        cutoff = 4 * jnp.finfo(matrix.dtype).eps * values[-1]
    # NaN, and eigenvalues too negative to be rounding error, must reach the caller.
    null = (values <= cutoff) & (values >= -1e-3 * values[-1])
    roots = jnp.sqrt(jnp.where(null, 1, values))
    return jnp.where(null, 0, roots), jnp.where(null, 0, 1 / roots), vectors


@jax.custom_jvp
def _inv_sqrt(matrix: Array, cutoff: Array | None) -> Array:
    _, inverse, vectors = _spectrum(matrix, cutoff)
    return matmul(vectors * inverse[None], vectors.T)


@_inv_sqrt.defjvp
def _inv_sqrt_jvp(primals: tuple[Array, Array | None], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    roots, inverse, vectors = _spectrum(*primals)
    total = roots[:, None] + roots[None]
    # The divided difference of 1/√λ, written so that it never divides by a gap between eigenvalues.
    within = -inverse[:, None] * inverse[None] / jnp.where(total == 0, 1, total)
    # Between a kept direction and a null one it is (1/√λ - 0) / (λ - 0).
    across = (inverse**3)[:, None] * (roots == 0)[None].astype(roots.dtype)
    rotated = matmul(matmul(vectors.T, (tangents[0] + tangents[0].T) / 2), vectors)
    tangent = matmul(matmul(vectors, (within + across + across.T) * rotated), vectors.T)
    return matmul(vectors * inverse[None], vectors.T), tangent


def inv_sqrt_newton(matrix: ArrayLike, ridge: ArrayLike = 0.0) -> Array:
    """`inv_sqrt` of a positive definite matrix from matrix products alone, for accelerators.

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


def _newton(matrix: Array) -> Array:
    """Of one matrix, or of a stack. Under vmap both runs would always be made."""
    unit = jax.lax.stop_gradient(matrix.max((-2, -1), keepdims=True))  # keeps the norm's squares in range
    norm = unit * jnp.linalg.norm(matrix / unit, axis=(-2, -1), keepdims=True)
    eye = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)

    def refine(pair: Pair, stretch: Array) -> tuple[Pair, None]:
        root, inverse = pair
        correction = stretch * (1.5 * eye - 0.5 * stretch**2 * matmul(inverse, root))
        return (matmul(root, correction), matmul(correction, inverse)), None

    def run(pair: Pair, stretches: list[float], unroll: bool = False) -> Pair:
        return jax.lax.scan(refine, pair, jnp.array(stretches, matrix.dtype), unroll=unroll)[0]

    second_run = functools.partial(run, stretches=_stretches(low=0.003, tolerance=1e-12))
    first, *rest = _stretches(low=0.04, tolerance=2e-4)
    correction = first * (1.5 * eye - 0.5 * first**2 * matrix / norm)  # the inverse starts as I: one product, not three
    root, inverse = run((matmul(matrix / norm, correction), correction), rest, unroll=True)
    gap = eye - matmul(inverse, root)
    return jax.lax.cond(
        jnp.linalg.norm(gap) < (5e-3 if matrix.dtype == jnp.float32 else 1e-8),
        lambda: inverse + 0.5 * matmul(gap, inverse),  # one plain step squares the error
        # A loop would fall out of a CUDA graph, and make the host wait. A CPU compiles it faster as a loop.
        lambda: by_platform((root, inverse), cpu=second_run, accelerator=functools.partial(second_run, unroll=True))[1],
    ) / jnp.sqrt(norm)


def _stretches(low: float, tolerance: float) -> list[float]:
    """Factors a for which s -> as(3 - a²s²)/2 takes all of [low, 1] to 1 in the fewest steps."""
    stretches = []
    while 1 - low > tolerance:
        # The cap keeps the top of the spectrum away from zero, where rounding would swamp it.
        stretches.append(min(1.65, (3 / (1 + low + low**2)) ** 0.5))
        low = stretches[-1] * low * (3 - (stretches[-1] * low) ** 2) / 2
    return stretches


def inv_cholesky(matrix: ArrayLike, ridge: ArrayLike = 0.0) -> Array:
    """`inv_sqrt` up to a rotation, at a fraction of the cost.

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
    return by_platform(matrix, cpu=_by_blocks, accelerator=_by_factor)


@_inv_cholesky.defjvp
def _inv_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """From differentiating WᵀΣW = I. Three products cost far less than going back through the factorisation."""
    root, (change,) = _inv_cholesky(*primals), tangents
    white = matmul(matmul(root.T, (change + change.T) / 2), root)
    return root, -matmul(root, jnp.triu(white, 1) + jnp.diag(jnp.diagonal(white)) / 2)


@jax.custom_jvp
def inverse_factor(matrix: Array) -> Array:
    """Some W with W Wᵀ = matrix⁻¹, for uses that a rotation of W leaves alone. No CUDA graph can hold a Cholesky."""
    return by_platform(matrix, cpu=_by_gram_schmidt, accelerator=_by_newton)


def _by_newton(matrix: Array) -> Array:
    return _polished(matrix, _newton(matrix), steps=3)


def _by_gram_schmidt(matrix: Array) -> Array:
    """A small matrix is that of a network's outputs, which nearly repeat each other; and a step costs it little."""
    return _polished(matrix, _by_blocks(matrix), steps=int(len(matrix) <= 128))


def _polished(matrix: Array, root: Array, steps: int) -> Array:
    """Rounding errors add up in a root that is built on itself. Steps that read the matrix again mend them."""
    for _ in range(steps):
        root = 1.5 * root - 0.5 * matmul(root, matmul(root.T, matmul(matrix, root)))
    return root


@inverse_factor.defjvp
def _inverse_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The change that keeps WᵀΣW = I without turning W."""
    root, (change,) = inverse_factor(*primals), tangents
    return root, -matmul(root, matmul(matmul(root.T, (change + change.T) / 4), root))


def _by_factor(matrix: Array) -> Array:
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jnp.linalg.cholesky(matrix), eye, lower=True).T


def _by_blocks(matrix: Array) -> Array:
    """Whiten the first half of the columns, then what they leave of the second half."""
    if len(matrix) <= 128:
        return _by_rows(matrix)
    half = len(matrix) // 2
    first = _by_blocks(matrix[:half, :half])
    shared = matmul(first.T, matrix[:half, half:])
    second = _by_blocks(matrix[half:, half:] - matmul(shared.T, shared))
    corner = -matmul(first, matmul(shared, second))
    return jnp.block([[first, corner], [jnp.zeros_like(corner.T), second]])


def _by_rows(matrix: Array) -> Array:
    """Gram-Schmidt on the unit vectors, with the matrix as the inner product."""
    index = jnp.arange(len(matrix))

    def extend(j: int, done: Array) -> Array:
        shared = matmul(done, matrix[j])
        length = jnp.sqrt(matrix[j, j] - matmul(shared, shared))
        return done.at[j].set(((index == j).astype(done.dtype) - matmul(shared, done)) / length)

    return jax.lax.fori_loop(0, len(matrix), extend, jnp.zeros_like(matrix)).T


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
    """`whiten` for outputs of one shape. A GPU spends its time launching small products, so these go together."""
    if method != "newton":
        return [whiten(x, covariance, ridge, method) for x, covariance in zip(xs, covariances, strict=True)]
    return list(matmul(as_float(jnp.stack(xs)), _newton(jnp.stack([add_ridge(c, ridge) for c in covariances]))))


@on_any_mesh
def svd(matrix: Array) -> Factors:
    """The thin SVD, with a derivative that is always finite.

    Vectors that share a singular value can turn freely among themselves. The derivative holds them still.

    Args:
        matrix: Of any two dimensions.

    Returns:
        U, s and V, with matrix = U diag(s) Vᵀ and s in descending order.
    """
    return _svd(matrix)


@jax.custom_jvp
def _svd(matrix: Array) -> Factors:
    return by_platform(as_float(matrix), cpu=sequential_vmap(_plain_svd), accelerator=_when_mapped(_plain_svd))


@_svd.defjvp
def _svd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factors, Factors]:
    (u, s, v), (change,) = _svd(*primals), tangents
    eps = float(jnp.finfo(s.dtype).eps)

    def reciprocal(x: Array, near: ArrayLike = 0.0) -> Array:
        tied = jnp.abs(x) <= 16 * eps * s[0] + near
        return jnp.where(tied, 0, 1 / jnp.where(tied, 1, x))

    left, right = matmul(change, v), matmul(change.T, u)
    core = matmul(u.T, left)
    # Over a smaller gap the turn is so fast that its rounding error would swamp whatever it cancels out of.
    together = (core + core.T) / 2 * reciprocal(s[None] - s[:, None], eps**0.6 * jnp.maximum(s[None], s[:, None]))
    apart = (core - core.T) / 2 * reciprocal(s[None] + s[:, None])
    du = matmul(u, together + apart) + (left - matmul(u, core)) * reciprocal(s)[None]
    dv = matmul(v, together - apart) + (right - matmul(v, core.T)) * reciprocal(s)[None]
    return (u, s, v), (du, jnp.diagonal(core), dv)
