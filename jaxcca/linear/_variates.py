"""Dense rows for models that cannot take sparse ones: each sparse view's leading canonical variates."""

from scipy import sparse

from jaxcca._core.batch import MIN_PAIRED, Rows
from jaxcca._core.model import Model
from jaxcca.linear import _by_passes, _lanczos
from jaxcca.linear._base import Solution
from jaxcca.linear._iterative import Problem
from jaxcca.transforms.scaling import standardize_view
from jaxcca.transforms.transform import Saturate, Transform

# Variates of sparse features have heavy tails, in which one rare word outweighs the rest of its sentence.
# A steep tanh lets each count about once. The gain was chosen on held-out Multi30K sentences.
SATURATION_GAIN = 3.0


def variates(model: Model, rows: Rows, gain: float | None = None) -> tuple[Transform, ...]:
    """Twice as many variates as components, from ridge CCA with the first view that the model pairs it with."""
    transforms = [Transform()] * len(rows.views)
    for pair in model.pairs(len(rows.views)):
        wanted = [i for i in pair if sparse.issparse(rows.views[i]) and not transforms[i].steps]
        if not wanted or rows.n_paired(*pair) < MIN_PAIRED:
            continue
        both = rows._replace(views=tuple(rows.views[i] for i in pair), present=None).take(rows.paired(*pair))
        count = min([model.n_components, *(view.shape[1] for view in both.views if not sparse.issparse(view))])
        solution = ridge_cca(both, count, spare=max(count, 32))
        for i in wanted:
            project, order = solution.projections[pair.index(i)], (-solution.correlations).argsort(stable=True)
            transforms[i] = Transform((project._replace(weights=project.weights[:, order]),))
            transforms[i] = transforms[i].then(Saturate(gain)) if gain else transforms[i]
    return tuple(transforms)


def ridge_cca(rows: Rows, count: int, spare: int) -> Solution:
    """With the default ridges. Variates only reduce the columns, so the last of them need not have converged."""
    if _lanczos.suits(rows, count + spare, [None, None]):
        return _lanczos.solve(rows, count, spare=spare)[0]
    solution = _by_passes.solve(Problem.of(rows, [None, None]), count, [None, None], spare=spare)
    assert solution
    return solution._replace(moments=None)


def saturated_variates(model: Model, rows: Rows) -> tuple[Transform, ...]:
    """As `variates`, and dense views are standardised."""
    reduced = variates(model, rows, SATURATION_GAIN)
    return tuple(transform if transform.steps else standardize_view(rows, i) for i, transform in enumerate(reduced))
