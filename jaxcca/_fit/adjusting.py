"""Is Z gone? After a partial fit, add the functions of Z that are missing and fit again, or stop."""

import functools
from collections.abc import Callable

import numpy as np

from jaxcca._core.batch import Rows
from jaxcca._core.errors import LeakError
from jaxcca._core.types import RowNumbers
from jaxcca._fit.assembling import with_diagnostics
from jaxcca._fit.evidence import NOTICEABLE
from jaxcca._fit.new_levels import find_codes
from jaxcca._fit.result import Fitted
from jaxcca._fit.scoring import features_of, scores_of
from jaxcca._formulas.affine import dense
from jaxcca._formulas.moments import nonzero, standardizer
from jaxcca._inputs.copies import has_copies, spaced
from jaxcca._inputs.inputs import Inputs
from jaxcca._resampling.dependence import Dependence
from jaxcca._resampling.sample import Sample, principal
from jaxcca._runtime.arrays import to_host
from jaxcca.transforms._curves import MOST_COLUMNS, CurveSearch, Errors
from jaxcca.transforms._transform import Transform

_COMPONENTS, _AXES, _FEW_ROWS, _REFITS = 16, 2, 1000, 4
_NEIGHBOURS, _SURE = 5, 4.5


def adjusted(fitted: Fitted, fit: Callable[[Transform], Fitted] | None, inputs: Inputs) -> Fitted:
    """`fit` takes further features of Z, and regresses on those too. Text and images are not searched.

    With no `fit`, Z is known to be gone, and only its codes are noted.
    """
    schema, is_wanted = inputs.schemas.given, fitted.model.traits.splines != ()
    if not (schema and is_wanted and inputs.is_dense) or inputs.on_disk or schema.vocabulary or schema.shape:
        return fitted
    if len(schema.spans) > MOST_COLUMNS or schema.is_labels:
        return fitted
    picked = Sample.rows_of(inputs)
    rows = to_host(inputs.rows if len(picked) == inputs.rows.size else inputs.rows.take(picked))
    if (codes := find_codes(rows, schema)) is not None and rows.size < inputs.rows.size:  # a sample may lack a rare one
        z = dense(to_host(inputs.rows.given))
        codes = np.array([(j, value) for j in np.unique(codes[:, 0]) for value in np.unique(z[:, int(j)])])
    return with_diagnostics(_without_leak(fitted, fit, inputs, rows, picked) if fit else fitted, codes=codes)


def _without_leak(
    fitted: Fitted, fit: Callable[[Transform], Fitted], inputs: Inputs, rows: Rows, picked: RowNumbers
) -> Fitted:
    search = CurveSearch(rows.given, inputs.schemas.flat[-1])
    for refits in range(_REFITS + 1):
        # A strong confound hides how the rows depend, and that in turn a weak confound. So find both afresh each time.
        sample = Sample.of(inputs, functools.partial(features_of, fitted))
        dependence, scores = Dependence.of(inputs, sample), _scores(fitted, rows)
        errors = Errors(*(functools.partial(part, rows=picked) for part in (dependence.evened, dependence.inflation)))
        # With few rows, or a series, the scores are partly chance. A confound then shows better on the views' own axes.
        count = _AXES * (rows.size < _FEW_ROWS or dependence.series is not None)
        axes = [principal(x, count, errors.evened(x)) for x in sample.residuals()]
        views = list(map(np.hstack, zip(scores, axes, strict=True)))
        if refits == _REFITS or not search.extend(views, np.mean(scores, 0), sample.basis, errors):
            break
        fitted = with_diagnostics(fit(search.transform), added=tuple(search.names))
    if dependence.is_by_row and not has_copies(rows):  # or else neighbours are alike for that reason
        scores = _scores(fitted, rows, given=True)
        for z in search.spaces:
            _require_no_leak(fitted, scores, z)
    return fitted


def dependence_of(fitted: Fitted, inputs: Inputs, blocks: np.ndarray | None = None) -> Dependence:
    """Of what the model's features of Z leave. A curve that was left in could pass for a series, or for a spread."""
    is_curved = fitted.curves is not None or fitted.model.traits.splines
    sample = Sample.of(inputs, functools.partial(features_of, fitted)) if is_curved and not inputs.on_disk else None
    return Dependence.of(inputs, sample, blocks)


def _scores(fitted: Fitted, rows: Rows, given: bool = False) -> list[np.ndarray]:
    """A row that lacks a view has 0 there."""
    scores = [x[:, :_COMPONENTS] for x in scores_of(fitted, rows)[given]]
    return scores if rows.present is None else [x * rows.present[:, [view]] for view, x in enumerate(scores)]


def _require_no_leak(fitted: Fitted, scores: list[np.ndarray], z: np.ndarray) -> None:
    """One view's score goes with the other's in rows of like Z only by way of Z, in whatever shape that acts."""
    from scipy.spatial import KDTree  # slow to import

    picked = spaced(len(z), 20_000 if z.shape[1] <= 3 else 5000 if z.shape[1] <= 8 else 1500)
    if len(picked) <= 4 * _NEIGHBOURS:
        return
    # Or ties would share their neighbours. A common seed could repeat the very numbers of a user's simulation.
    z = z[picked] + 1e-6 * np.random.default_rng(2**61 - 1).normal(size=z[picked].shape)
    neighbours = KDTree(z).query(z, _NEIGHBOURS + 1)[1][:, 1:]
    scores = [standardizer(x)(x[picked]) for x in scores]
    pairs = fitted.model.pairs(fitted.n_views)

    def products(scores: list[np.ndarray]) -> np.ndarray:
        return np.mean([scores[i] * scores[j][neighbours].mean(1) for i, j in pairs], 0)

    # Clipped scores are the surer evidence, but would understate a leak that lies in the tails.
    clipped = products([x.clip(-3, 3) for x in scores])
    is_sure = clipped.mean(0) / nonzero(clipped.std(0)) * (len(z) / 2) ** 0.5 > _SURE
    share = is_sure * np.maximum(clipped.mean(0), products(scores).mean(0))
    if share.max() > NOTICEABLE:
        raise leak_error(fitted, f"it gives component {share.argmax() + 1} a correlation of about {share.max():.2f}")


def leak_error(fitted: Fitted, finding: str) -> LeakError:
    added = f", with {', '.join(fitted.diagnostics.added[:5])}" * bool(fitted.diagnostics.added)
    other = "" if fitted.model.traits.closed_form else ", or the default DPCCA"
    return LeakError(
        f"Z still predicts both views once its effect is removed{added}: {finding}; use a Z of only the columns that "
        f"matter, or more rows{other}. To accept that, and add no curves, set splines=() (--set 'splines=()')",
        fitted,
    )
