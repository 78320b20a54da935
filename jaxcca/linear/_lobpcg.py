"""The leading components of generalised CCA, from products with the covariances alone.

For each view i, the weights solve Σⱼ Lᵢⱼ Σᵢⱼ aⱼ = μ (Σᵢᵢ + λᵢ I) aᵢ, where L links the views and λ is the ridge. Each
view keeps a small basis, which spans its weights and their last step. A pass adds the preconditioned residuals to that
basis, and the problem is then solved exactly within the bases. This is LOBPCG (Knyazev 2001), view by view.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.arrays import formula, is_traced, iterate, namespace
from jaxcca._core.types import Dense, Scalar, Vector
from jaxcca.linear import _canonical as canonical
from jaxcca.stats.sums import Blocks, inverse_sqrt, nonzero
from jaxcca.stats.whitening import Whitener, whitener

Links = tuple[tuple[float, ...], ...]
Turn = tuple[int, ...]  # the views that get new directions in one pass
Products = Callable[[list[Dense]], Blocks]  # from each view's directions Dⱼ, to every Σᵢⱼ Dⱼ

_ROUNDING = 100  # times the precision: a direction with less of a unit variance than that is noise
_WEAK = 0.01  # of the first eigenvalue. A weaker component's residual is measured against this


class Metric(NamedTuple):
    """A view's side of the problem, B = share × Σ + ridge × I. For PLS, the share is 0 and the ridge is 1.

    The preconditioner is root × rootᵀ, which is near B⁻¹. A vector stands for a diagonal root.
    """

    share: Scalar
    ridge: Scalar
    root: Dense

    def times(self, x: Dense, image: Dense) -> Dense:
        """Return Bx, given the image Σx."""
        return self.share * image + self.ridge * x

    def whiten(self, x: Dense) -> Dense:
        return self.root[:, None] * x if self.root.ndim == 1 else self.root.T @ x

    def unwhiten(self, x: Dense) -> Dense:
        return self.root[:, None] * x if self.root.ndim == 1 else self.root @ x


class Estimate(NamedTuple):
    """The state of the iteration. Each list has an entry for each view.

    Attributes:
        bases: Columns × twice the components, orthonormal under B.
        images: Σᵢⱼ times basis j.
        blocks: Σᵢⱼ within the bases, for the views that are linked.
        grams: B within the bases.
        coordinates: The weights within the bases.
        values: The eigenvalue of each component.
        errors: The length of each component's residual, as a share of its eigenvalue.
        directions: What the next pass multiplies by. A view that rests has none.
        passes: How many have been made.
    """

    bases: list[Dense]
    images: Blocks
    blocks: Blocks
    grams: list[Dense]
    coordinates: list[Dense]
    values: Vector
    errors: list[Vector]
    directions: list[Dense]
    passes: Any


class Components(NamedTuple):
    """Each view's weights, each Σᵢⱼ times weights j, the eigenvalues, and the largest error of an `Estimate`."""

    weights: list[Dense]
    images: Blocks
    values: Vector
    error: Scalar
    passes: Any


@formula("size")
def random_start(metrics: Sequence[Metric], size: int) -> list[Dense]:
    """Return preconditioned noise, which has no part in the directions that the preconditioner leaves out."""
    rng = np.random.default_rng(0)
    noise = [rng.random((len(metric.root), size), np.float32) - np.float32(0.5) for metric in metrics]
    return [metric.unwhiten(_orthonormal(x)) for metric, x in zip(metrics, noise, strict=True)]


def solve(
    products: Products,
    metrics: Sequence[Metric],
    links: Links,
    start: list[Dense],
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
        count: Of the components that must converge.
        tolerance: For the length of a residual, as a share of its eigenvalue.
        most_passes: It may be overrun by the rest of a round of turns.
        turns: Views that take turns need the least arithmetic. One turn for all needs the fewest passes.
    """

    def advance(estimate: Estimate, next_turn: Turn) -> Estimate:
        improved = _improved(estimate, products(estimate.directions), metrics, links)
        return _with_directions(improved, metrics, links, next_turn)

    def one_round(estimate: Estimate) -> Estimate:
        for next_turn in [*turns[1:], turns[0]]:
            estimate = advance(estimate, next_turn)
        return estimate

    def is_going(estimate: Estimate) -> Any:
        return (_largest_error(estimate.errors, count) > np.float32(tolerance)) & (estimate.passes < most_passes)

    estimate = advance(_empty(start), turns[0])
    if is_traced(estimate):
        return _components(iterate(is_going, one_round, estimate), count)
    while is_going(estimate):  # the chunks may come from the host
        estimate = one_round(estimate)
    return _components(estimate, count)


@formula()
def _empty(start: list[Dense]) -> Estimate:
    """Return an estimate with bases of zeros, whose first directions span the start."""
    xp, size, views = namespace(start), start[0].shape[1], range(len(start))
    bases = [xp.zeros((len(x), 2 * size), x.dtype) for x in start]
    square, unknown = xp.zeros((2 * size, 2 * size)), xp.full(size, np.inf, np.float32)
    return Estimate(
        bases=bases,
        images=[[basis for _ in views] for basis in bases],
        blocks=[[square for _ in views] for _ in views],
        grams=[square for _ in views],
        coordinates=[square[:, :size] for _ in views],
        values=xp.zeros(size),
        errors=[unknown for _ in views],
        directions=start,
        passes=np.int32(0),
    )


@formula("links")
def _improved(old: Estimate, products: Blocks, metrics: Sequence[Metric], links: Links) -> Estimate:
    """Add the directions to the bases, solve within those, and cut them back to their size (Rayleigh-Ritz)."""
    xp, views, size = namespace(old, products), range(len(metrics)), len(old.values)
    dtype, active = old.bases[0].dtype, [i for i in views if old.directions[i].size]
    bases = [xp.hstack([old.bases[i], old.directions[i]]) if i in active else old.bases[i] for i in views]

    new: Blocks = [[bases[i].T @ products[i][j] if links[i][j] else None for j in views] for i in views]
    blocks = [
        [_bordered(old.blocks[i][j], new[i][j], new[j][i]) if links[i][j] else None for j in views] for i in views
    ]
    new_grams = [bases[i].T @ metrics[i].times(old.directions[i], products[i][i]) for i in views]
    grams = [_bordered(gram, columns, columns) for gram, columns in zip(old.grams, new_grams, strict=True)]

    roots, ranks = zip(*(_whitener(gram, dtype) for gram in grams), strict=True)
    vectors, values = _eigenvectors(_within(blocks, roots), links, ranks, size)

    cuts = [xp.eye(2 * size) for _ in views]
    coordinates = [root @ own for root, own in zip(roots, vectors, strict=True)]
    images = [list(row) for row in old.images]
    for j in active:
        earlier_weights = roots[j].T @ grams[j][:, :size]
        kept, triangle = xp.linalg.qr(xp.hstack([vectors[j], earlier_weights]))
        cuts[j], coordinates[j] = roots[j] @ kept, triangle[:, :size]
        cut = cuts[j].astype(dtype)
        bases[j] = bases[j] @ cut
        for i in views:
            images[i][j] = old.images[i][j] @ cut[: 2 * size]
            images[i][j] += products[i][j] @ cut[2 * size :]
    return old._replace(
        bases=bases,
        images=images,
        blocks=_within(blocks, cuts),
        grams=[cut.T @ gram @ cut for cut, gram in zip(cuts, grams, strict=True)],
        coordinates=coordinates,
        values=values,
        passes=old.passes + 1,
    )


@formula("links", "turn")
def _with_directions(estimate: Estimate, metrics: Sequence[Metric], links: Links, turn: Turn) -> Estimate:
    """Measure the residuals of the views whose turn it is, and precondition them."""
    xp, dtype, values = namespace(estimate), estimate.bases[0].dtype, estimate.values
    directions, errors = [basis[:, :0] for basis in estimate.bases], list(estimate.errors)
    for i in turn:
        basis, images, metric = estimate.bases[i], estimate.images[i], metrics[i]
        metric_image = metric.times(basis, images[i])
        residuals = metric_image @ (estimate.coordinates[i] * -values).astype(dtype)
        for j in np.flatnonzero(links[i]):
            residuals += images[j] @ (links[i][j] * estimate.coordinates[j]).astype(dtype)
        white = metric.whiten(residuals)
        lengths = xp.sqrt(xp.einsum("ij,ij->j", white, white))
        errors[i] = (lengths / nonzero(xp.maximum(values, _WEAK * values[0]))).astype(np.float32)
        # Directions that leaned on the basis would let its rounding errors grow in every pass.
        directions[i] = metric.unwhiten(_orthonormal(white))
        directions[i] -= basis @ (metric_image.T @ directions[i])
    return estimate._replace(directions=directions, errors=errors)


def _eigenvectors(white: Blocks, links: Links, ranks: Sequence[Any], size: int) -> tuple[list[Dense], Vector]:
    xp, views = namespace(white), range(len(white))
    if links == ((0, 1), (1, 0)):  # the SVD is of half the size
        vectors, values = canonical.cca(white[0][1], size, xp.minimum(*ranks))
        return vectors, values[:size]
    widths = [next(len(block) for block in row if block is not None) for row in white]
    whole = [[white[i][j] if links[i][j] else xp.zeros((widths[i], widths[j])) for j in views] for i in views]
    vectors = canonical.gcca(whole, size, links, ranks)
    each = [links[i][j] * (vectors[i] * (whole[i][j] @ vectors[j])).sum(0) for i in views for j in views]
    return vectors, xp.stack(each).sum(0)


def _bordered(block: Dense, columns: Dense, mirrored: Dense) -> Dense:
    """Extend Σᵢⱼ by its new columns, and by its new rows, which are the new columns of Σⱼᵢ."""
    xp, (height, width) = namespace(block, columns), block.shape
    return xp.block([[block, columns[:height]], [mirrored[:width].T, columns[height:]]])


def _within(blocks: Blocks, maps: Sequence[Dense]) -> Blocks:
    views = range(len(maps))
    upper = {(i, j): maps[i].T @ blocks[i][j] @ maps[j] for i in views for j in views[i:] if blocks[i][j] is not None}
    lower = {(j, i): block.T for (i, j), block in upper.items()}
    return [[(lower | upper).get((i, j)) for j in views] for i in views]


def _whitener(gram: Dense, dtype: Any) -> Whitener:
    """Long columns are scaled down. A short one is what rounding left of a direction that the basis had already."""
    scale = namespace(gram).maximum(gram.diagonal(), 1) ** -0.5
    root, rank = whitener(scale[:, None] * gram * scale, null=_ROUNDING * np.finfo(dtype).eps)
    return Whitener(scale[:, None] * root, rank)


def _orthonormal(x: Dense) -> Dense:
    gram = (x.T @ x).astype(float)
    scale = inverse_sqrt(gram.diagonal())
    root = _whitener(scale[:, None] * gram * scale, x.dtype).matrix
    return x @ (scale[:, None] * root).astype(x.dtype)


@formula("count")
def _largest_error(errors: list[Vector], count: int) -> Scalar:
    return namespace(errors).stack(errors)[:, :count].max()


@formula("count")
def _components(estimate: Estimate, count: int) -> Components:
    coordinates = [own.astype(estimate.bases[0].dtype) for own in estimate.coordinates]
    weights = [basis @ own for basis, own in zip(estimate.bases, coordinates, strict=True)]
    images = [[image @ own for image, own in zip(row, coordinates, strict=True)] for row in estimate.images]
    return Components(weights, images, estimate.values, _largest_error(estimate.errors, count), estimate.passes)
