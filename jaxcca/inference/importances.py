"""Which columns a model's components depend on, and in what shape. It works for any model, by changing a column."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxcca._core.arrays import outside_any_mesh, to_host
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError, require_count
from jaxcca._core.model import require_inputs
from jaxcca.confounds.leaks import MIN_ROWS
from jaxcca.confounds.new_levels import without_offsets
from jaxcca.data.inputs import Schemas, Views, read_weights
from jaxcca.fitting.reading import Source, read_design
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import features_of, read_given, view_scores
from jaxcca.inference.held_out import are_seen, require_fitted
from jaxcca.stats.covariances import column_correlations
from jaxcca.stats.whitening import regression

MOST_COLUMNS = 2000  # the work grows with their square
_MOST_WORK = 1e9  # rows × columns², which a view's shuffles take seconds over
_LEAST_SAMPLE = 300  # rows, however wide the views. With fewer, chance would swamp a fall in correlation
_MOST_SAMPLE = 5000
_MOST_REPEATS = 10  # of each shuffle, where the rows are fewer than the sample could be
_NEIGHBOURS = 20  # rows, in which Z predicts about the same of a column, that are shuffled together
_ROWS_PER_FEATURE = 3  # with fewer, what Z predicts of a column would be the column itself
_BIN_EDGES = np.linspace(0.01, 0.99, 21)  # quantiles. The farthest rows would stretch a curve's picture


class ByView(dict[int, pd.DataFrame]):
    """A data frame for each view, which can be looked up by the view's number or by its name."""

    def __init__(self, tables: Iterable[pd.DataFrame], schemas: Schemas) -> None:
        super().__init__(enumerate(tables))
        self._schemas = schemas

    def __missing__(self, name: str) -> pd.DataFrame:
        return self[self._schemas.number(name)]


@outside_any_mesh
def importance(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    seed: int = 0,
) -> ByView:
    """Measure how much each component's correlation falls when one column is shuffled.

    Unlike a loading, this sees any shape. For a partial model, a column is shuffled among rows in which Z predicts the
    same of it. Columns that repeat each other share the credit. A column of labels counts as one.

    Args:
        fitted: Any model of tables of at most 2,000 columns.
        views: Rows that the model has not seen. At most 5,000 are used, and fewer of wide tables.
        given: Their Z, for a partial model.
        sample_weight: As in `fit`. The correlations are weighted.
        groups: As in `fit`. No importance depends on them.
        blocks: As in `fit`. No importance depends on them.
        coordinates: As in `fit`. No importance depends on them.
        seed: Fixes the shuffles.

    Returns:
        For each view, by number or name, a data frame of its columns × the components.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.CCA(n_components=2), (left[:1000], right[:1000]))
    >>> importance(fitted, (left[1000:], right[1000:]))[0].shape
    (32, 2)
    """
    require_count("seed", seed, 0)
    probe = ColumnProbe(fitted, views, given, sample_weight)
    first_view = fitted.schemas.matched(views)[0]
    design = Source(views, groups=groups, blocks=blocks, coordinates=coordinates)
    read_design(design, [first_view])  # only to check it
    if are_seen(fitted, views):
        raise InputError("the model was fitted to some of these rows, and on those even noise matters; pass other rows")
    return ByView((probe.importance(view, seed) for view in range(fitted.n_views)), fitted.schemas)


class ColumnProbe:
    """A fitted model and a sample of rows of all its views, whose scores can be taken again with a column changed."""

    def __init__(self, fitted: Fitted, views: Views, given: Any, weights: Any = None) -> None:
        require_fitted(fitted, "rows of its views")
        schemas = fitted.schemas
        if any(schema.vocabulary or schema.shape or len(schema.spans) > MOST_COLUMNS for schema in schemas.views):
            raise InputError(f"this needs views that are tables of at most {MOST_COLUMNS:,} columns; use loadings")
        require_inputs(fitted.model, fitted.n_views, given is not None)
        parts = schemas.matched(views, range(fitted.n_views), Z=given)
        z, new_levels = (None, np.zeros(0)) if given is None else read_given(fitted, parts["Z"])
        if weights is not None:
            weights = read_weights(weights, parts[0])
        rows = Batch(tuple(schema.read(parts[view]) for view, schema in enumerate(schemas.views)), z, weights=weights)
        if rows.size < MIN_ROWS:
            raise InputError(f"there are too few rows to judge by; pass at least {MIN_ROWS}, and hundreds if you can")

        widest = max(schema.width for schema in schemas.views)
        sample_size = int(np.clip(_MOST_WORK / widest**2, _LEAST_SAMPLE, _MOST_SAMPLE))
        picked = np.random.default_rng(0).permutation(rows.size)[:sample_size]
        rows = to_host(rows.take(picked))
        self.fitted = to_host(fitted)
        self._rows = rows._replace(views=tuple(np.asarray(dense(x), float) for x in rows.views))
        self._new_levels = new_levels[picked] if new_levels.size else new_levels  # of Z, as indicators
        self._repeats = min(math.ceil(sample_size / rows.size), _MOST_REPEATS)

    def importance(self, view: int, seed: int = 0) -> pd.DataFrame:
        """Return the fall in each component's correlation when each column is shuffled, as columns × components."""
        schema = self.fitted.schemas.views[view]
        pairs = self.fitted.model.pairs(self.fitted.n_views)
        partners = [j if i == view else i for i, j in pairs if view in (i, j) and i != j]
        partner_scores = [without_offsets(self._scores(partner), self._new_levels) for partner in partners]

        def mean_correlation(scores: np.ndarray) -> np.ndarray:
            adjusted = without_offsets(scores, self._new_levels)
            return np.mean([column_correlations(adjusted, other, self._rows.weights) for other in partner_scores], 0)

        x = self._rows.views[view]
        predicted = self._predict_from_z(x)
        intact = mean_correlation(self._scores(view))
        rng = np.random.default_rng(seed)
        falls = []
        for span in schema.spans:
            shuffles = (_shuffle(x, span, predicted, rng) for _ in range(self._repeats))
            falls.append(np.mean([intact - mean_correlation(self._scores(view, span, new)) for new in shuffles], 0))
        names = schema.columns or [f"column {j + 1}" for j in range(len(schema.spans))]
        return pd.DataFrame(falls, pd.Index(names, name="column"), pd.RangeIndex(1, len(intact) + 1, name="component"))

    def effect(self, view: int, column: int) -> pd.DataFrame:
        """Return a column's accumulated local effects on each score, by its value or level (Apley and Zhu 2020).

        Each row moves only to the ends of its own bin, so none becomes unlike real rows where columns correlate.
        """
        schema = self.fitted.schemas.views[view]
        span = schema.spans[column]
        x = self._rows.views[view]
        if schema.levels and schema.levels[column]:
            means = np.array([self._scores(view, span, indicator).mean(0) for indicator in np.eye(len(span))])
            shares = x[:, span].mean(0)
            return pd.DataFrame(means - shares @ means, schema.levels[column])

        values = x[:, span.start]
        edges = np.unique(np.quantile(values, _BIN_EDGES, method="nearest"))
        if len(edges) == 1:
            return pd.DataFrame(np.zeros((1, len(self.fitted.correlations))), edges)
        upper = np.searchsorted(edges, values).clip(1, len(edges) - 1)  # the edge above each row
        steps = self._scores(view, span, edges[upper, None]) - self._scores(view, span, edges[upper - 1, None])
        mean_steps = pd.DataFrame(steps).groupby(upper).mean().reindex(range(len(edges)), fill_value=0)
        curve = mean_steps.cumsum()
        centre = (curve.iloc[upper].mean() + curve.iloc[upper - 1].mean()) / 2
        return (curve - centre).set_axis(edges)

    def _scores(self, view: int, span: range = range(0), values: ArrayLike = 0) -> Float[np.ndarray, "rows components"]:
        """Return a view's scores, with these values put in a span of its columns."""
        x = self._rows.views[view].copy()
        x[:, span] = values
        return np.asarray(view_scores(self.fitted, x, self._rows.given, view, None, np.float64))

    def _predict_from_z(self, x: np.ndarray) -> np.ndarray | None:
        """Return what Z predicts of each column, or None if there is no Z or it has too many features for that."""
        if self._rows.given is None:
            return None
        z = np.column_stack([features_of(self.fitted, self._rows.given), *self._new_levels.T])
        if len(z) <= _ROWS_PER_FEATURE * z.shape[1]:
            return None
        return regression(x, z, ridge=z.shape[1] / len(z))(z)


def _shuffle(x: np.ndarray, span: range, predicted: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Return a span of the columns with its rows shuffled, among those whose `predicted` values are near if given."""
    size = len(x)
    columns = x[:, span]
    if predicted is None:
        return columns[rng.permutation(size)]
    by_prediction = np.lexsort((rng.random(size), predicted[:, span.start]))
    neighbourhoods = np.arange(size) * max(size // _NEIGHBOURS, 1) // size
    within_neighbourhoods = np.lexsort((rng.random(size), neighbourhoods))
    shuffled = np.empty(columns.shape)
    shuffled[by_prediction] = columns[by_prediction[within_neighbourhoods]]
    return shuffled
