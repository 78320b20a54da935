"""Dense rows for the models that cannot take sparse ones: each sparse view's leading canonical variates."""

from scipy import sparse

from jaxcca._core.batch import MIN_PAIRED, Batch
from jaxcca._core.model import Model
from jaxcca.linear import _lanczos
from jaxcca.linear._solution import Solution
from jaxcca.linear._wide import Problem, solve_by_passes
from jaxcca.transforms.scaling import standardize_view
from jaxcca.transforms.transform import Saturate, Transform

# Variates of sparse features have heavy tails, in which one rare word outweighs the rest of its sentence.
# A steep tanh lets each count about once. The gain was chosen on held-out Multi30K sentences.
SATURATION_GAIN = 3.0
_LEAST_SPARE = 32  # variates beyond the components, so that a model of few components still has a choice


def variates(model: Model, rows: Batch, gain: float | None = None) -> tuple[Transform, ...]:
    """Return the map from each sparse view to its variates, and the identity for each dense view.

    The variates come from ridge CCA with the first view that the model pairs it with, and there are at least twice as
    many as components. With a `gain` they are saturated.
    """
    transforms = [Transform()] * len(rows.views)
    for pair in model.pairs(len(rows.views)):
        unreduced = [i for i in pair if sparse.issparse(rows.views[i]) and not transforms[i].steps]
        if not unreduced or rows.n_paired(*pair) < MIN_PAIRED:
            continue
        views = tuple(rows.views[i] for i in pair)
        paired = rows._replace(views=views, present=None).take(rows.paired(*pair))
        dense_widths = [x.shape[1] for x in views if not sparse.issparse(x)]
        count = min([model.n_components, *dense_widths])
        solution = ridge_cca(paired, count, spare=max(count, _LEAST_SPARE))
        order = (-solution.correlations).argsort(stable=True)
        for i in unreduced:
            projection = solution.projections[pair.index(i)]
            transforms[i] = Transform((projection._replace(weights=projection.weights[:, order]),))
            if gain:
                transforms[i] = transforms[i].then(Saturate(gain))
    return tuple(transforms)


def ridge_cca(rows: Batch, count: int, spare: int) -> Solution:
    """Solve CCA of two views with the default ridges, for `count` components and up to `spare` more."""
    ridges = [None, None]
    if _lanczos.suits(rows, count + spare, ridges):
        # Variates only reduce the columns, so the last of them need not have converged.
        return _lanczos.solve(rows, count, spare=spare)[0]
    solution = solve_by_passes(Problem.of(rows, ridges), count, ridges, spare=spare)
    assert solution
    return solution._replace(moments=None)


def saturated_variates(model: Model, rows: Batch) -> tuple[Transform, ...]:
    """Return the maps that give saturated variates of the sparse views, and standardise the dense ones."""
    reduced = variates(model, rows, SATURATION_GAIN)
    return tuple(transform if transform.steps else standardize_view(rows, i) for i, transform in enumerate(reduced))
