"""The iterative solver: the leading components of generalised CCA, from products with the covariances alone.

For each view i, the weights solve Σⱼ Lᵢⱼ Σᵢⱼ aⱼ = μ (Σᵢᵢ + λᵢ I) aᵢ, where L links the views and λ is the ridge. Each
view keeps a small basis, which spans its weights and their last step. A pass adds the preconditioned residuals to that
basis, and the problem is then solved exactly within the bases. This is LOBPCG (Knyazev 2001), view by view.

The image of some directions of view j is Σᵢⱼ times them. `_wide.py` sets the problem up, and reads the result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxcca._core.arrays import formula, is_traced, iterate, namespace
from jaxcca._core.types import AnyArray, Dense, Scalar, Vector
from jaxcca.linear._solution import PAIR, Integer, Links, Weights, cca, gcca
from jaxcca.stats.covariances import Blocks, inverse_sqrt, nonzero
from jaxcca.stats.whitening import Whitener, whitener

Turn = tuple[int, ...]  # the views that get new directions in one pass
Products = Callable[[list[Weights]], Blocks]  # from each view's directions Dⱼ, to every Σᵢⱼ Dⱼ

_ROUNDING = 100  # times the precision: a direction with less of a unit variance than that is noise
_WEAK = 0.01  # of the first eigenvalue. A weaker component's residual is measured against this


class Metric(NamedTuple):
    """A view's side of the problem, B = share × Σ + ridge × I. For PLS, the share is 0 and the ridge is 1.

    The preconditioner is root × rootᵀ, which is near B⁻¹. A vector stands for a diagonal root.
    """

    share: Scalar
    ridge: Scalar
    root: Dense | Vector

    def times(self, x: Weights, image: Weights) -> Weights:
        """Return Bx, given the image Σx."""
        return self.share * image + self.ridge * x

    def whiten(self, x: Weights) -> Weights:
        """Return rootᵀ x."""
        return self.root[:, None] * x if self.root.ndim == 1 else self.root.T @ x

    def unwhiten(self, x: Weights) -> Weights:
        """Return root x."""
        return self.root[:, None] * x if self.root.ndim == 1 else self.root @ x


class Estimate(NamedTuple):
    """The state of the iteration. Each list has an entry for each view.

    Attributes:
        bases: Columns × twice the components, orthonormal under B.
        images: Σᵢⱼ times basis j.
        blocks: Σᵢⱼ within the bases, or None for views that are not linked.
        grams: B within the bases.
        coordinates: The weights within the bases.
        values: The eigenvalue of each component.
        errors: The length of each component's residual, as a share of its eigenvalue.
        directions: What the next pass multiplies by. A view that rests has none.
        passes: How many have been made.
    """

    bases: list[Weights]
    images: Blocks
    blocks: Blocks
    grams: list[Dense]
    coordinates: list[Dense]
    values: Vector
    errors: list[Vector]
    directions: list[Weights]
    passes: Integer


class Components(NamedTuple):
    """The result of `solve`.

    Attributes:
        weights: Each view's weights, with the spare components last.
        images: Σᵢⱼ times weights j.
        values: The eigenvalue of each component.
        error: The largest residual of the components that had to converge, as a share of its eigenvalue.
        passes: How many were made.
    """

    weights: list[Weights]
    images: Blocks
    values: Vector
    error: Scalar
    passes: Integer


@formula("size")
def random_start(metrics: Sequence[Metric], size: int) -> list[Weights]:
    """Return preconditioned noise, which has no part in the directions that the preconditioner leaves out."""
    rng = np.random.default_rng(0)
    start = []
    for metric in metrics:
        noise = rng.random((len(metric.root), size), np.float32) - np.float32(0.5)
        start.append(metric.unwhiten(_orthonormal(noise)))
    return start


def solve(
    products: Products,
    metrics: Sequence[Metric],
    links: Links,
    start: list[Weights],
    count: int,
    *,
    tolerance: float,
    most_passes: int,
    turns: Sequence[Turn],
) -> Components:
    """Iterate until the first `count` components have residuals within the tolerance, or the passes are used up.

    Args:
        products: Makes one pass over the rows.
        metrics: One for each view.
        links: How much each pair of views counts.
        start: Each view's weights in another solution, or a `random_start`. Those beyond `count` speed up the rest.
        count: How many components must converge.
        tolerance: For the length of a residual, as a share of its eigenvalue.
        most_passes: It may be overrun by the rest of a round of turns.
        turns: Views that take turns need the least arithmetic. One turn for all needs the fewest passes.
    """

    def advance(estimate: Estimate, next_turn: Turn) -> Estimate:
        improved = _rayleigh_ritz(estimate, products(estimate.directions), metrics, links)
        return _with_next_directions(improved, metrics, links, next_turn)

    def one_round(estimate: Estimate) -> Estimate:
        for next_turn in [*turns[1:], turns[0]]:
            estimate = advance(estimate, next_turn)
        return estimate

    def is_going(estimate: Estimate) -> np.bool_ | AnyArray:
        return (_largest_error(estimate.errors, count) > np.float32(tolerance)) & (estimate.passes < most_passes)

    estimate = advance(_empty_estimate(start), turns[0])
    if is_traced(estimate):
        estimate = iterate(is_going, one_round, estimate)
    else:  # a Python loop even on a device, since the chunks may come from the host
        while is_going(estimate):
            estimate = one_round(estimate)
    return _components(estimate, count)


@formula()
def _empty_estimate(start: list[Weights]) -> Estimate:
    """Return an estimate with bases of zeros, whose first directions span the start."""
    xp = namespace(start)
    n_views = len(start)
    size = start[0].shape[1]
    bases = [xp.zeros((len(x), 2 * size), x.dtype) for x in start]
    square = xp.zeros((2 * size, 2 * size))
    return Estimate(
        bases=bases,
        images=[[basis] * n_views for basis in bases],
        blocks=[[square] * n_views] * n_views,
        grams=[square] * n_views,
        coordinates=[square[:, :size]] * n_views,
        values=xp.zeros(size),
        errors=[xp.full(size, np.inf, np.float32)] * n_views,
        directions=start,
        passes=np.int32(0),  # type: ignore[arg-type]
    )


@formula("links")
def _rayleigh_ritz(old: Estimate, products: Blocks, metrics: Sequence[Metric], links: Links) -> Estimate:
    """Add the directions to the bases, solve exactly within those, and cut them back to their size."""
    xp = namespace(old, products)
    views = range(len(metrics))
    size = len(old.values)
    dtype = old.bases[0].dtype
    active = [i for i in views if old.directions[i].size]

    # Widen the bases, and with them the problem within the bases.
    bases = list(old.bases)
    for i in active:
        bases[i] = xp.hstack([bases[i], old.directions[i]])
    borders = {(i, j): bases[i].T @ products[i][j] for i in views for j in views if links[i][j]}
    blocks: Blocks = [[None for _ in views] for _ in views]
    for i, j in borders:
        blocks[i][j] = _bordered(old.blocks[i][j], borders[i, j], borders[j, i])
    grams = []
    for i in views:
        border = bases[i].T @ metrics[i].times(old.directions[i], products[i][i])
        grams.append(_bordered(old.grams[i], border, border))

    roots, ranks = zip(*(_gram_whitener(gram, dtype) for gram in grams), strict=True)
    vectors, values = _eigenvectors(_transformed(blocks, roots), links, ranks, size)
    coordinates = [roots[i] @ vectors[i] for i in views]

    # A basis that grew keeps what spans its new weights and its earlier ones.
    cuts = [xp.eye(2 * size)] * len(views)
    images = [list(row) for row in old.images]
    for j in active:
        earlier_vectors = roots[j].T @ grams[j][:, :size]
        kept, triangle = xp.linalg.qr(xp.hstack([vectors[j], earlier_vectors]))
        coordinates[j] = triangle[:, :size]
        cuts[j] = roots[j] @ kept
        cut = cuts[j].astype(dtype)
        bases[j] = bases[j] @ cut
        for i in views:
            images[i][j] = old.images[i][j] @ cut[: 2 * size]
            images[i][j] += products[i][j] @ cut[2 * size :]
    return old._replace(
        bases=bases,
        images=images,
        blocks=_transformed(blocks, cuts),
        grams=[cuts[i].T @ grams[i] @ cuts[i] for i in views],
        coordinates=coordinates,
        values=values,
        passes=old.passes + 1,
    )


@formula("links", "turn")
def _with_next_directions(estimate: Estimate, metrics: Sequence[Metric], links: Links, turn: Turn) -> Estimate:
    """Measure the residuals of the views whose turn it is, and precondition them for the next pass."""
    xp = namespace(estimate)
    dtype = estimate.bases[0].dtype
    values = estimate.values
    directions = [basis[:, :0] for basis in estimate.bases]
    errors = list(estimate.errors)
    for i in turn:
        basis = estimate.bases[i]
        metric_image = metrics[i].times(basis, estimate.images[i][i])
        residuals = metric_image @ (estimate.coordinates[i] * -values).astype(dtype)
        for j in np.flatnonzero(links[i]):
            residuals += estimate.images[i][j] @ (links[i][j] * estimate.coordinates[j]).astype(dtype)
        white = metrics[i].whiten(residuals)
        lengths = xp.sqrt(xp.einsum("ij,ij->j", white, white))
        errors[i] = (lengths / nonzero(xp.maximum(values, _WEAK * values[0]))).astype(np.float32)
        directions[i] = metrics[i].unwhiten(_orthonormal(white))
        # Directions that leaned on the basis would let its rounding errors grow in every pass.
        directions[i] -= basis @ (metric_image.T @ directions[i])
    return estimate._replace(directions=directions, errors=errors)


def _eigenvectors(white: Blocks, links: Links, ranks: Sequence[Integer], size: int) -> tuple[list[Weights], Vector]:
    """Return each view's part of the leading eigenvectors of the whitened problem, and the eigenvalues."""
    xp = namespace(white)
    if links == PAIR:  # the SVD is of half the size
        vectors, values = cca(white[0][1], size, xp.minimum(*ranks))
        return vectors, values[:size]
    views = range(len(white))
    widths = [next(len(block) for block in row if block is not None) for row in white]
    whole = [[white[i][j] if links[i][j] else xp.zeros((widths[i], widths[j])) for j in views] for i in views]
    vectors = gcca(whole, size, links, ranks)
    terms = [links[i][j] * (vectors[i] * (whole[i][j] @ vectors[j])).sum(0) for i in views for j in views]
    return vectors, xp.stack(terms).sum(0)


def _bordered(block: Dense, columns: Dense, mirrored: Dense) -> Dense:
    """Extend Σᵢⱼ by its new `columns`, and by its new rows, which are the `mirrored` new columns of Σⱼᵢ."""
    height, width = block.shape
    return namespace(block, columns).block([[block, columns[:height]], [mirrored[:width].T, columns[height:]]])


def _transformed(blocks: Blocks, maps: Sequence[Dense]) -> Blocks:
    """Return the covariances after each view is multiplied by its map. A block that is None stays so."""
    result = [list(row) for row in blocks]
    for i in range(len(maps)):
        for j in range(i, len(maps)):
            if blocks[i][j] is not None:
                block = maps[i].T @ blocks[i][j] @ maps[j]
                result[j][i] = block.T
                result[i][j] = block
    return result


def _gram_whitener(gram: Dense, dtype: DTypeLike) -> Whitener:
    """Whiten the Gram matrix of some directions that were computed in the precision `dtype`.

    Long ones are scaled down first. A short one is what rounding left of a direction that the basis had already.
    """
    scale = namespace(gram).maximum(gram.diagonal(), 1) ** -0.5
    root, rank = whitener(scale[:, None] * gram * scale, null=_ROUNDING * np.finfo(dtype).eps)
    return Whitener(scale[:, None] * root, rank)


def _orthonormal(x: Weights) -> Weights:
    """Return orthonormal columns that span those of x, and zeros in place of any that it lacks."""
    gram = (x.T @ x).astype(float)
    scale = inverse_sqrt(gram.diagonal())
    root = _gram_whitener(scale[:, None] * gram * scale, x.dtype).matrix
    return x @ (scale[:, None] * root).astype(x.dtype)


@formula("count")
def _largest_error(errors: list[Vector], count: int) -> Scalar:
    return namespace(errors).stack(errors)[:, :count].max()


@formula("count")
def _components(estimate: Estimate, count: int) -> Components:
    """Return the components that the estimate holds within its bases."""
    coordinates = [x.astype(estimate.bases[0].dtype) for x in estimate.coordinates]

    def combined(bases: list[Weights]) -> list[Weights]:
        return [basis @ x for basis, x in zip(bases, coordinates, strict=True)]

    images = [combined(row) for row in estimate.images]
    error = _largest_error(estimate.errors, count)
    return Components(combined(estimate.bases), images, estimate.values, error, estimate.passes)
