"""Which columns a model's components depend on, and how."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, brief, require_count
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import require_inputs
from jaxcca.confounds.leaks import MIN_ROWS
from jaxcca.confounds.new_levels import without_offsets
from jaxcca.data.inputs import Views, read_weights
from jaxcca.data.schemas import Schemas
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import features_of, read_given, view_scores
from jaxcca.inference.held_out import are_seen
from jaxcca.stats.affine import dense
from jaxcca.stats.sums import correlation
from jaxcca.stats.whitening import regression

MOST_COLUMNS = 2000  # the work grows with their square
_MOST_ROWS, _NEIGHBOURS = 5000, 20


class ByView(dict[int, pd.DataFrame]):
    """Keyed by each view's number. Its name serves too."""

    def __init__(self, tables: Iterator[pd.DataFrame], schemas: Schemas) -> None:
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
    """How much each component's correlation falls when one column is shuffled. Unlike a loading, this sees any shape.

    For a partial model, a column is shuffled among rows in which Z predicts the same of it. Columns that repeat each
    other share the credit. A column of labels counts as one.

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
    table = Tables(fitted, views, given, sample_weight)
    Source(views, groups=groups, blocks=blocks, coordinates=coordinates).design([fitted.schemas.matched(views)[0]])
    if are_seen(fitted, views):
        raise InputError("the model was fitted to some of these rows, and on those even noise matters; pass other rows")
    return ByView((table.importance(view, seed) for view in range(fitted.n_views)), fitted.schemas)


class Tables:
    """A model and some rows of all its views, whose scores can be taken again with a column changed."""

    def __init__(self, fitted: Fitted, views: Views, given: Any, weights: Any = None) -> None:
        if not isinstance(fitted, Fitted):
            raise InputError(f"{brief(fitted)} is not fitted; pass the result of fit, and then rows of its views")
        schemas = fitted.schemas
        if any(schema.vocabulary or schema.shape or len(schema.spans) > MOST_COLUMNS for schema in schemas.views):
            raise InputError(f"this needs views that are tables of at most {MOST_COLUMNS:,} columns; use loadings")
        require_inputs(fitted.model, fitted.n_views, given is not None)
        parts = schemas.matched(views, range(fitted.n_views), Z=given)
        z, new = (None, np.zeros(0)) if given is None else read_given(fitted, parts["Z"])
        weights = None if weights is None else read_weights(weights, parts[0])
        rows = Rows(tuple(schema.read(parts[view]) for view, schema in enumerate(schemas.views)), z, weights=weights)
        if rows.size < MIN_ROWS:
            raise InputError(f"there are too few rows to judge by; pass at least {MIN_ROWS}, and hundreds if you can")
        self.work = int(np.clip(1e9 / max(schema.width for schema in schemas.views) ** 2, 300, _MOST_ROWS))
        picked = np.random.default_rng(0).permutation(rows.size)[: self.work]
        self.fitted, self.new = to_host(fitted), new[picked] if new.size else new
        self.rows = to_host(rows.take(picked))
        self.rows = self.rows._replace(views=tuple(np.asarray(dense(x), float) for x in self.rows.views))

    def names(self, view: int) -> list[str]:
        schema = self.fitted.schemas.views[view]
        return schema.columns or [f"column {j + 1}" for j in range(len(schema.spans))]

    def scores(self, view: int, span: range = range(0), values: Any = 0) -> np.ndarray:
        """With these values in a span of the columns."""
        x = self.rows.views[view].copy()
        x[:, span] = values
        return np.asarray(view_scores(self.fitted, x, self.rows.given, view, None, np.float64))

    def importance(self, view: int, seed: int = 0) -> pd.DataFrame:
        (x, size), rng = (self.rows.views[view], self.rows.size), np.random.default_rng(seed)
        linked = [i + j - view for i, j in self.fitted.model.pairs(self.fitted.n_views) if view in (i, j) and i != j]
        others = [without_offsets(self.scores(other), self.new) for other in linked]

        def agreement(scores: np.ndarray) -> np.ndarray:
            return np.mean(
                [correlation(without_offsets(scores, self.new), other, self.rows.weights) for other in others], 0
            )

        expected = None if self.rows.given is None else self._expected(x)
        blocks = np.arange(size) * max(size // _NEIGHBOURS, 1) // size

        def shuffled(span: range) -> np.ndarray:
            if expected is None:
                return x[rng.permutation(size)][:, span]
            order, values = np.lexsort((rng.random(size), expected[:, span.start])), np.empty((size, len(span)))
            values[order] = x[:, span][order[np.lexsort((rng.random(size), blocks))]]
            return values

        whole, repeats = agreement(self.scores(view)), range(min(-(-self.work // size), 10))
        falls = [
            np.mean([whole - agreement(self.scores(view, span, shuffled(span))) for _ in repeats], 0)
            for span in self.fitted.schemas.views[view].spans
        ]
        return pd.DataFrame(
            falls, pd.Index(self.names(view), name="column"), pd.RangeIndex(1, len(whole) + 1, name="component")
        )

    def effect(self, view: int, column: int) -> pd.DataFrame:
        """On each score, by the column's value or level: its accumulated local effects (Apley and Zhu 2020).

        Each row moves only to the ends of its own bin, so none becomes unlike real rows where columns correlate.
        """
        schema = self.fitted.schemas.views[view]
        span, levels = schema.spans[column], schema.levels and schema.levels[column]
        if levels:
            means = np.array([self.scores(view, span, indicator).mean(0) for indicator in np.eye(len(span))])
            return pd.DataFrame(means - self.rows.views[view][:, span].mean(0) @ means, levels)
        values = self.rows.views[view][:, span.start]
        edges = np.unique(np.quantile(values, np.linspace(0.01, 0.99, 21), method="nearest"))
        if len(edges) == 1:
            return pd.DataFrame(0 * self.scores(view)[:1], edges)
        bins = np.searchsorted(edges, values).clip(1, len(edges) - 1)
        steps = self.scores(view, span, edges[bins, None]) - self.scores(view, span, edges[bins - 1, None])
        curve = pd.DataFrame(steps).groupby(bins).mean().reindex(range(len(edges)), fill_value=0).cumsum()
        return (curve - (curve.iloc[bins].mean() + curve.iloc[bins - 1].mean()) / 2).set_axis(edges)

    def _expected(self, x: np.ndarray) -> np.ndarray | None:
        """What Z predicts of each column. With few rows for its features, that would be the column itself."""
        z = np.column_stack([features_of(self.fitted, self.rows.given), *self.new.T])
        return regression(x, z, ridge=z.shape[1] / len(z))(z) if 3 * z.shape[1] < len(z) else None
