"""Probabilistic partial CCA, by maximum likelihood or by variational Bayes.

Maximum likelihood is partial CCA. Both Bayesian forms start from it, and drop the components that chance explains. The
default form works on the canonical correlations alone. The authors' form, at the end, works on the whole correlation
matrix.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import scipy

from jaxcca._core.arrays import hstack
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.model import register, static
from jaxcca._core.types import Dense, Vector
from jaxcca.linear._base import LinearModel
from jaxcca.linear._joint import Joint, cca_of_joint, checked_against
from jaxcca.linear._solution import Solution, Weights
from jaxcca.linear._variates import variates
from jaxcca.stats.covariances import nonzero, total
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.whitening import cholesky_whitener, least_squares, regression
from jaxcca.transforms.transform import Transform

_LARGEST_CORRELATION = 1 - 1e-7  # at 1 the noise would have no variance
_SURVIVES = 0.01  # a component is dropped if the prior shrinks it to under this share of its correlation
_TOLERANCE = 1e-6  # for the change in the loadings in one step
_VAGUE = 1e-6  # the shape and rate of each Gamma prior in the default form
_MOST_STEPS = 5000  # a loading that is being dropped shrinks slowly

# The authors' form
_AUTHORS_VAGUE = 1e-14
_AUTHORS_MOST_STEPS = 1000
_LARGEST_START = 0.999  # of a correlation, which leaves the noise some variance to start from
_FLOOR = 1e-6  # of a column's noise variance, for one that repeats another
_LEAST_SQUARE = 1e-9  # gives a column of W that starts at 0 a finite precision
_LEAST_SHARED = 1e-6  # where the views share less than this, a change is measured against it
_ROTATION_STEPS = 10  # a rough rotation serves, since every step makes another


@register("ppcca", "Probabilistic partial CCA, by maximum likelihood")
@register(
    "ppcca-bayes", "Probabilistic partial CCA, Bayesian: drops the components that chance explains", bayesian=True
)
class PPCCA(LinearModel):
    """Each view is Z Bᵀ + t Wᵀ + noise of any covariance, for one latent t ~ N(0, I) (Mukuta and Harada 2014).

    `fitted.params` has, for "view0" and "view1", the `loadings` W, and the `posterior` factor on each score
    that gives the mean of t given that view and Z.

    Args:
        n_components: The size of t; with `bayesian`, the most that come back.
        bayesian: Prune components by variational Bayes, with a precision for each column of W. Otherwise this is
            maximum likelihood, which spans PCCA's subspace.
        like_authors: With `bayesian`, the authors' model and updates. Each view has a precision for each column of
            B and of W, on standardised columns. The default shares one between whitened views, and removes Z by least
            squares, which is far faster.
        splines: As in `PCCA`.
        terms: As in `PCCA`.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.PPCCA(n_components=25, bayesian=True), (left, right), given=digit)
    >>> len(fitted.correlations) < 25
    True
    """

    bayesian: bool = static(default=False)
    like_authors: bool = static(default=False, kw_only=True)
    splines: tuple[str | int, ...] | None = static(default=None, kw_only=True)
    terms: str | None = static(default=None, kw_only=True)

    needs_given: ClassVar[bool] = True
    paper: ClassVar[dict[str, Any]] = {"bayesian": True, "like_authors": True}

    def validate(self) -> None:
        super().validate()
        require_choice("like_authors", self.like_authors, (False, True) if self.bayesian else (False,))

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        return variates(self, rows)

    def solve(self, rows: Batch) -> Solution:
        """Solve partial CCA, and find from its correlations the loadings of the latent variable t."""
        joint = Joint.of(rows)
        solution = checked_against(joint, cca_of_joint(joint, self.n_components), self.n_components)
        ranks = solution.ranks
        assert ranks is not None
        if sum(ranks) > int(joint.dof):
            raise InputError(
                f"{rows.size} rows are too few for views of rank {ranks[0]} and {ranks[1]}: correlations "
                "of 1 are forced, and the likelihood has no maximum; use fewer columns, or PCCA with a ridge"
            )
        rho = np.clip(solution.correlations.astype(np.float64), 0, _LARGEST_CORRELATION)
        n = int(joint.dof) + round(total(rows.views[0], rows.weights)) - rows.size  # a weight counts as so many rows

        # A strength is the loading of a view's canonical score on its component of t. They are views × components.
        if self.like_authors:
            solution, strengths = _authors_solution(rows, joint, solution, n)
        elif self.bayesian:
            strengths = _surviving_strengths(rho, ranks, n)
            solution = _first_components(solution, strengths.shape[1])
        else:
            strengths = np.sqrt([rho, rho])
        if not strengths.size:
            raise InputError("given Z, the views share no component beyond chance; bayesian=False fits them anyway")

        params = {}
        for view, x in enumerate(rows.views):
            predictors = hstack([solution.projections[view](x), rows.given])
            slopes = np.asarray(regression(x, predictors, rows.weights).weights)[: strengths.shape[1]]
            params[f"view{view}"] = {"loadings": slopes.T * strengths[view], "posterior": strengths[view]}
        return solution._replace(params=params)


def _first_components(solution: Solution, count: int) -> Solution:
    """Return a solution of two views, cut to its first `count` components."""
    structure = solution.structure
    is_kept = np.tile(np.arange(len(solution.correlations)) < count, 2)
    scores = np.asarray(structure.scores)[np.ix_(is_kept, is_kept)]
    by_column = jax.tree.map(lambda x: x[:, :count], structure._replace(scores=None, spectrum=None, sizes=None))
    return solution._replace(
        projections=tuple(project._replace(weights=project.weights[:, :count]) for project in solution.projections),
        correlations=solution.correlations[:count],
        structure=by_column._replace(scores=scores, spectrum=structure.spectrum, sizes=structure.sizes),
    )


def _surviving_strengths(rho: np.ndarray, ranks: tuple[int, ...], n: int) -> np.ndarray:
    """Return the strengths of the components that variational Bayes keeps, given canonical correlations of n rows."""
    strengths, _ = _variational(rho, ranks, n)
    count = int((strengths.prod(0) > _SURVIVES * rho).sum())
    strengths, bound = _variational(rho[:count], ranks, n)
    # A weak component can be a local optimum, so drop the last for as long as that raises the bound.
    for fewer in reversed(range(count)):
        fewer_strengths, fewer_bound = _variational(rho[:fewer], ranks, n)
        if not fewer_bound > bound:
            break
        strengths, bound = fewer_strengths, fewer_bound
    return strengths


def _variational(rho: np.ndarray, ranks: tuple[int, ...], n: int) -> tuple[np.ndarray, float]:
    """Return each view's mean loading on each component, and the evidence bound up to a constant.

    This is coordinate ascent on q(t) q(W) q(α) q(noise precision). The priors are on whitened views. Once those are
    rotated to their canonical directions, and the ascent starts from maximum likelihood, every matrix of the updates
    stays diagonal, and the data enters only through `rho`.
    """
    count = len(rho)
    w = np.sqrt([rho, rho])
    noise = [np.r_[1 / (1 - rho), np.ones(rank - count)] for rank in ranks]  # the precision in each direction
    w_variances = [np.zeros((rank, count)) for rank in ranks]
    for _ in range(_MOST_STEPS):
        before = w
        canonical_noise = np.array([precision[:count] for precision in noise])

        t_precision = 1 + (canonical_noise * w**2).sum(0) + sum(map(np.dot, noise, w_variances))
        gain = canonical_noise * w / t_precision  # from a view's canonical scores to the mean of t
        with_t = gain + rho * gain[::-1]  # E[x t]
        t_square = 1 / t_precision + (gain * with_t).sum(0)  # E[t²]

        w_square = (w**2).sum(0) + sum(variances.sum(0) for variances in w_variances)
        alpha = (_VAGUE + sum(ranks) / 2) / (_VAGUE + w_square / 2)
        w_variances = [1 / (alpha + n * np.outer(precision, t_square)) for precision in noise]
        w = n * canonical_noise * with_t * np.array([variances.diagonal() for variances in w_variances])

        explained = 2 * w * with_t - w**2 * t_square
        for view, rank in enumerate(ranks):
            residual = 1 + w_variances[view] @ t_square - np.pad(explained[view], (0, rank - count))
            noise[view] = (rank + n) / (rank + n * residual)
        if np.abs(w - before).max(initial=0) < _TOLERANCE:
            break
    fit = sum((len(precision) + n) * np.log(precision).sum() for precision in noise)
    cost_of_t = n * (t_square - 1 + np.log(t_precision)).sum()
    cost_of_w = -sum(np.log(alpha * variances).sum() for variances in w_variances)
    return w, float(fit - (cost_of_t + cost_of_w)) / 2


# The authors' form (Mukuta and Harada 2014, section 4.1). A view is [Z, t] Wᵀ + noise. Its noise precision has a
# Wishart prior, and each column of its W a Gaussian prior with a precision α of its own. The posterior factorises over
# t, the noise, α and the rows of W.


class _Posterior(NamedTuple):
    """One view's posterior.

    Attributes:
        w: The mean of W, which has a row for each column of the view, and a column for each of Z and then of t.
        noise: The mean of the noise precision.
        alpha: The mean precision of each column of W.
        spread: What the variance of W adds to the mean of WᵀW.
        weighted_spread: What it adds to the mean of Wᵀ noise W.
    """

    w: np.ndarray
    noise: np.ndarray
    alpha: np.ndarray
    spread: np.ndarray
    weighted_spread: np.ndarray

    @classmethod
    def with_best_alpha(
        cls, w: np.ndarray, noise: np.ndarray, spread: np.ndarray, weighted_spread: np.ndarray
    ) -> "_Posterior":
        """Return the posterior with the expected precision α of each column of W."""
        squares = np.square(w).sum(0) + spread.diagonal()
        alpha = (_AUTHORS_VAGUE + len(w) / 2) / (_AUTHORS_VAGUE + squares / 2)
        return cls(w, noise, alpha, spread, weighted_spread)

    def turned(self, turn: np.ndarray) -> "_Posterior":
        """Return the posterior of W times `turn`."""
        spread = turn.T @ self.spread @ turn
        weighted_spread = turn.T @ self.weighted_spread @ turn
        return self.with_best_alpha(self.w @ turn, self.noise, spread, weighted_spread)

    def updated(self, correlation: Dense, cross: np.ndarray, square: np.ndarray, n: int) -> "_Posterior":
        """Update W, the noise and α, given the view's mean products with itself and with [Z, t], and those of [Z, t].

        The authors sweep over the rows of W. This solves for where those sweeps end, which is a Sylvester equation.
        """
        # In this basis α is the identity, and the square is diagonal.
        scale = self.alpha**-0.5
        values, vectors = np.linalg.eigh(n * scale[:, None] * square * scale)
        values = values.clip(0)
        basis = scale[:, None] * vectors
        precisions, axes = np.linalg.eigh(self.noise)
        on_axes = n * precisions[:, None] * (axes.T @ cross @ basis) / (1 + np.outer(precisions, values))
        w = axes @ on_axes @ basis.T
        variances = 1 / (1 + np.outer(self.noise.diagonal(), values))  # of each row of W, in that basis

        residual = correlation - w @ cross.T - cross @ w.T + w @ square @ w.T
        residual += np.diag(variances @ values / n + _FLOOR)
        noise = (len(w) + n) / n * np.linalg.inv(residual)
        spread = basis * variances.sum(0) @ basis.T
        weighted_spread = basis * (noise.diagonal() @ variances) @ basis.T
        return self.with_best_alpha(w, noise, spread, weighted_spread)


def _authors_solution(rows: Batch, joint: Joint, start: Solution, n: int) -> tuple[Solution, np.ndarray]:
    """Return the solution whose scores lie along the mean of t given a view and Z, and their strengths."""
    joint = jax.device_get(joint)
    scatter = Scatter.of(rows)
    _, scale, correlation = jax.device_get(scatter.standardized())
    # Constant columns take no part. `spans` number the others among all the columns, and `places` within their view.
    spans = [np.array(span)[scale[span] > 0] for span in (*scatter.columns.views, scatter.columns.given)]
    places = [spans[i] - scatter.columns.views[i].start for i in (0, 1)]
    standardized = [start.projections[i].weights[places[i]] / scale[spans[i], None] for i in (0, 1)]
    posteriors = _posteriors(correlation, spans, standardized, np.clip(start.correlations, 0, _LARGEST_START), n)

    # The CCA of the covariance that the model implies gives the directions in which both views have loadings left.
    roots, white_loadings = [], []
    for posterior in posteriors:
        loadings = posterior.w[:, len(spans[2]) :]
        root = cholesky_whitener(loadings @ loadings.T + np.linalg.inv(posterior.noise))
        roots.append(root)
        white_loadings.append(root.T @ loadings)
    u, rho, vt = np.linalg.svd(white_loadings[0] @ white_loadings[1].T, full_matrices=False)
    count = int((rho[: len(start.correlations)] > _SURVIVES * start.correlations).sum())
    if not count:
        return start, np.zeros((2, 0))

    weights = [np.zeros((len(basis.mean), count)) for basis in joint.bases]
    for i, vectors in enumerate((u, vt.T)):
        to_coordinates = scale[spans[i]] / nonzero(joint.bases[i].weights[places[i]])
        weights[i][places[i]] = roots[i] @ vectors[:, :count] * to_coordinates[:, None]
    solution = joint.solution(weights, start.ranks or (), [(0, 1)], ridge=1)  # with a ridge, they keep their order
    return solution, np.sqrt([rho[:count]] * 2)


def _posteriors(
    correlation: np.ndarray, spans: list[np.ndarray], weights: list[Weights], rho: Vector, n: int
) -> list[_Posterior]:
    """Return each view's posterior, by coordinate ascent from maximum likelihood.

    Args:
        correlation: That of all the columns.
        spans: The numbers of each view's columns in it, and then those of Z's.
        weights: Each view's canonical weights, on those columns.
        rho: The canonical correlations.
        n: The number of rows.
    """
    *columns, z = spans
    t = slice(len(z), None)
    posteriors = [_maximum_likelihood(correlation, x, z, w, rho) for x, w in zip(columns, weights, strict=True)]
    for step in range(_AUTHORS_MOST_STEPS):
        before = posteriors[0].w[:, t] @ posteriors[1].w[:, t].T

        # Update t, and find the mean products of [Z, t] with the columns and with itself.
        precision: Any = sum(view.w.T @ view.noise @ view.w + view.weighted_spread for view in posteriors)
        t_covariance = np.linalg.inv(np.eye(len(rho)) + precision[t, t])
        gain = np.zeros((len(correlation), len(precision)))  # from a row to the mean of [Z, t]
        gain[z] = np.hstack([np.eye(len(z)), -precision[: len(z), t] @ t_covariance])
        for x, view in zip(columns, posteriors, strict=True):
            gain[x, t] = view.noise @ view.w[:, t] @ t_covariance
        cross = correlation @ gain
        square = gain.T @ cross
        square[t, t] += t_covariance

        if step:  # W has no variance until its first update
            turn = scipy.linalg.block_diag(np.eye(len(z)), _rotation(square[t, t], posteriors, t, n))
            posteriors = [view.turned(turn) for view in posteriors]
            turn_back = np.linalg.inv(turn)
            cross = cross @ turn_back.T
            square = turn_back @ square @ turn_back.T
        for i, x in enumerate(columns):
            posteriors[i] = posteriors[i].updated(correlation[np.ix_(x, x)], cross[x], square, n)

        shared = posteriors[0].w[:, t] @ posteriors[1].w[:, t].T
        if np.abs(shared - before).max() < _TOLERANCE * max(np.abs(shared).max(), _LEAST_SHARED):
            break
    return posteriors


def _maximum_likelihood(
    correlation: np.ndarray, x: np.ndarray, z: np.ndarray, weights: Weights, rho: Vector
) -> _Posterior:
    """Return the point at which the posterior starts, for the view whose columns have the numbers x."""
    z_with_x = correlation[np.ix_(z, x)]
    slopes = least_squares(correlation[np.ix_(z, z)], z_with_x).T
    given_z = correlation[np.ix_(x, x)] - slopes @ z_with_x
    loadings = given_z @ weights * np.sqrt(rho)
    noise = np.linalg.inv(given_z - loadings @ loadings.T + _FLOOR * np.eye(len(x)))
    w = np.hstack([slopes, loadings])
    alpha = len(x) / (np.square(w).sum(0) + _LEAST_SQUARE)
    no_spread = np.zeros((len(alpha), len(alpha)))
    return _Posterior(w, noise, alpha, no_spread, no_spread)


def _rotation(square: np.ndarray, posteriors: list[_Posterior], t: slice, n: int) -> np.ndarray:
    """Return an R that raises the bound when W becomes WR and t becomes R⁻¹t. The other steps make that move slowly."""
    grams = [(view.w.T @ view.w + view.spread)[t, t] for view in posteriors]
    shares = [len(view.w) / n for view in posteriors]

    def cost_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        turn = flat.reshape(square.shape)
        inverse = np.linalg.inv(turn)
        turned = inverse @ square @ inverse.T
        cost = np.trace(turned) / 2 + (1 - sum(shares)) * np.linalg.slogdet(turn)[1]
        gradient = (1 - sum(shares)) * inverse.T - inverse.T @ turned
        for share, gram in zip(shares, grams, strict=True):
            product = gram @ turn
            squares = (turn * product).sum(0)
            cost += share / 2 * np.log(squares).sum()
            gradient += share * product / squares
        return cost, gradient.ravel()

    identity = np.eye(len(square)).ravel()
    options = {"maxiter": _ROTATION_STEPS}
    best = scipy.optimize.minimize(cost_and_gradient, identity, jac=True, method="L-BFGS-B", options=options)
    return best.x.reshape(square.shape)
