"""What a fitted model means, as tables under the user's column names."""

import contextlib
import html
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, brief, printable
from jaxcca._core.model import Model, settings
from jaxcca.data.inputs import Schemas
from jaxcca.fitting.diagnostics import Diagnostics, Findings
from jaxcca.inference.classical import classical_tests

# The most that are printed, so that a summary fits on a screen.
_COMPONENTS = 6
_COLUMNS = 12
_HEAVY_TAILS = 12  # a kurtosis, four times that of normal scores, from which a component gets a note
_REPEATED = 0.3  # the share of a score that the earlier ones predict, from which it gets a note
_TINY = 1e-4  # a p-value below this is printed with an exponent


class Summary:
    """Data frames with a column for each component. For a partial model, all are given Z.

    `views` are their names. Print it, or end a notebook cell with it, for the main ones.
    """

    def __init__(
        self,
        model: Model,
        schemas: Schemas,
        ranks: tuple[int, ...] | None,
        findings: Findings,
        correlations: np.ndarray,
        weights: Sequence[np.ndarray],
        diagnostics: Diagnostics,
    ) -> None:
        self._schemas = schemas
        self._weights = weights
        self._findings = findings
        self._structure = diagnostics.structure
        self._caveat = diagnostics.caveat
        self._is_from_old_format = diagnostics.sketch is None  # those did not ask how the rows depend on each other
        self.views = [schema.title or f"view {i}" for i, schema in enumerate(schemas.views)]
        components = pd.RangeIndex(1, len(correlations) + 1, name="component")
        self.correlations = pd.Series(correlations, components, float)
        self.title = _title(model, len(correlations), schemas, ranks, diagnostics)

    @property
    def held_out(self) -> pd.Series:
        """Each component's correlation on rows that a fit has not seen. `correlations` are of the training rows."""
        return self.held_out_interval["correlation"]

    @property
    def held_out_interval(self) -> pd.DataFrame:
        """The held-out `correlation`, and the `low` and `high` ends of its 95% interval."""
        assessment = self._findings.assessment
        if assessment is None or assessment.figures is None:
            raise InputError(
                f"there are no held-out correlations: {self.held_out_method}; use inference.cross_validate"
            )
        return pd.DataFrame(np.asarray(assessment.figures).T, self.correlations.index, ["correlation", "low", "high"])

    @property
    def held_out_method(self) -> str:
        """Which rows were held out, and how the rows were taken to depend on each other; or why none were."""
        assessment = self._findings.assessment
        return assessment.method if assessment else "this model is from finish or an earlier release"

    def weights(self, view: int | str = 0, standardized: bool = False) -> pd.DataFrame:
        """The scores are the centred columns times these; or the standardised columns times the `standardized`."""
        table = self._table(view, self._structure.standardized)  # which also refuses a model that has no weights
        return table if standardized else self._table(view, self._weights)

    def loadings(self, view: int | str = 0) -> pd.DataFrame:
        """Each column's correlation with its own view's scores. These are steadier than the weights."""
        return self._table(view, self._structure.loadings)

    def cross_loadings(self, view: int | str = 0) -> pd.DataFrame:
        """Each column's correlation with the other view's scores, or its mean over several."""
        return self._table(view, self._structure.cross_loadings)

    def selected(self, view: int | str = 0) -> pd.DataFrame:
        """A sparse model's standardised weights, for the columns that some component selects; the largest first.

        Those of `SGCCA` apply to what a view's earlier scores leave of it.
        """
        if self._structure.selected is None:
            raise InputError("this model uses every column; see loadings, or fit SparseCCA or SGCCA")
        table = self._table(view, self._structure.selected)
        table = table[table.any(axis=1)]
        sizes = table.abs().to_numpy().T
        return table.iloc[np.lexsort(-sizes[::-1])]  # by the first component, then the second, and so on

    @property
    def pairs(self) -> pd.DataFrame:
        """The correlation of the scores of each pair of views, whether or not the model links them."""
        if self._structure.scores is None:
            raise InputError("this needs a linear model of dense views; correlate the results of transform instead")
        n_views = len(self.views)
        n_components = len(self.correlations)
        blocks = self._structure.scores.reshape(n_views, n_components, n_views, n_components)
        pairs = itertools.combinations(range(n_views), 2)
        rows = {(self.views[i], self.views[j]): blocks[i, :, j].diagonal() for i, j in pairs}
        return pd.DataFrame(rows, self.correlations.index).T.rename_axis(index=["view", "with"])

    @property
    def variance(self) -> pd.DataFrame:
        """The share of each view's standardised variance that its own score explains, and that the other's does."""
        rows = {}
        for view, name in enumerate(self.views):
            live = self.loadings(view).any(axis=1)
            rows[f"{name}: explained"] = np.square(self.loadings(view)[live]).mean()
            rows[f"{name}: redundancy"] = np.square(self.cross_loadings(view)[live]).mean()
        return pd.DataFrame(rows).T

    @property
    def tests(self) -> pd.DataFrame:
        """Wilks, Pillai, Hotelling-Lawley and Roy. They assume independent, normal rows; Roy's p is a lower bound."""
        spectrum = self._structure.spectrum
        sizes = self._structure.sizes
        if spectrum is None or sizes is None:
            raise InputError(
                "the classical tests need CCA or PCCA of dense views, with no ridge, tuning or weights, and more rows "
                "than columns; use inference.permutation_test or inference.cross_validate"
            )
        reason = self._withheld()
        if reason:
            raise InputError(
                f"the classical tests are withheld, since {reason}; use inference.permutation_test, "
                'or fit with dependence="independent" if that is so'
            )
        return classical_tests(np.asarray(spectrum), *sizes.astype(int).tolist())

    @property
    def leak(self) -> pd.DataFrame:
        """The table of `inference.leak` for the rows that `fit` held out. Without any, only the leaks are there."""
        evidence = self._findings.evidence
        if evidence is None:
            raise InputError(
                "fit checks only InvariantCCA and deep partial models, of dense rows; use inference.leak on new rows"
            )
        return evidence.table()

    @property
    def kurtosis(self) -> pd.Series:
        """Of each component's scores, in the view where it is greatest. Normal scores have 3."""
        if self._structure.kurtosis is None:
            raise InputError("fit measures that for deep models of tables; use scipy.stats.kurtosis on the scores")
        return pd.Series(self._structure.kurtosis, self.correlations.index, name="kurtosis")

    @property
    def notes(self) -> list[str]:
        """What is missing from the tables, and which components need care."""
        lines = [f"{self._caveat}."] if self._caveat else []
        for name, schema in zip((*self.views, "Z"), self._schemas.flat, strict=False):
            if schema.empty:
                columns = brief([schema.names[column] for column in schema.empty])
                lines.append(
                    f"These columns of {name} are left out, for having no values, or values that are minute beside the "
                    f"rest's: {columns}. If they are only in other units, standardise the columns first."
                )
        assessment = self._findings.assessment
        if assessment is None or assessment.figures is None:
            lines.append(f"There are no held-out correlations: {self.held_out_method}. Those below may be chance.")
        reason = self._withheld()
        if self._structure.spectrum is not None and reason:
            lines.append(f"The classical tests are withheld, since {reason}. Use a permutation test.")
        return lines + self._notes_on_few_rows() + self._notes_on_repeats()

    def _notes_on_few_rows(self) -> list[str]:
        """Return a note for each component that rests on a few rows, naming those where they are known."""
        assessment = self._findings.assessment
        lines = []
        if assessment and assessment.influential:
            labels = dict(assessment.labels)
            for k, without, rows in assessment.influential:
                named = ", ".join(f"{row} ({labels[row]})" if row in labels else str(row) for row in rows)
                lines.append(
                    f"Component {k} rests on a few rows: {named}, counting from 0. The others give {without:.2f}."
                )
        elif self._structure.kurtosis is not None:
            for k, value in self.kurtosis[self.kurtosis > _HEAVY_TAILS].head(_COMPONENTS).items():
                lines.append(
                    f"Component {k} rests on a few rows: its scores have a kurtosis of {value:.0f}, and normal ones 3."
                )
        return lines

    def _notes_on_repeats(self) -> list[str]:
        """Return a note for each component that the earlier ones largely predict."""
        assessment = self._findings.assessment
        repeated = assessment.repeated if assessment else None
        if repeated is None and self._findings.has_evidence:
            repeated = self.leak.get("repeated")
        if repeated is None:
            return []
        shares = pd.Series(np.asarray(repeated), pd.RangeIndex(1, len(repeated) + 1))
        return [
            f"Component {k} is not a finding of its own: the earlier ones predict {share:.0%} of it."
            for k, share in shares[shares > _REPEATED].head(_COMPONENTS).items()
        ]

    def _withheld(self) -> str | None:
        """Return why the classical tests do not hold for these rows, or None if they do."""
        assessment = self._findings.assessment
        if assessment:
            return assessment.withheld
        if self._is_from_old_format:
            return None
        return "this copy of the model cannot tell how its rows depend on each other"

    def _table(self, view: int | str, matrices: Sequence[Any] | None) -> pd.DataFrame:
        """Return one view's matrix of columns × components, under the columns' names."""
        view = self._schemas.number(view)
        if matrices is None:
            raise InputError(
                "weights need a linear model, and loadings a linear or deep one, of whole, dense tables; "
                "correlate columns with scores instead"
            )
        return pd.DataFrame(matrices[view], self._schemas.views[view].names, self.correlations.index)

    def _tables_by_component(self) -> dict[str, pd.DataFrame]:
        """Return the printed tables that have a column for each component, by their headings."""
        tables = {}
        with contextlib.suppress(InputError):
            tables[f"Held-out correlations and 95% intervals, {self.held_out_method}"] = self.held_out_interval.T
        tables["Correlations on the training rows"] = self.correlations.to_frame("correlation").T
        if self._structure.scores is not None and len(self.views) > 2:
            tables["Those of each pair of views"] = self.pairs
        if not self._structure.loadings:
            return tables
        tables["Shares of variance"] = self.variance
        if self._structure.selected:
            counts = {name: (self.selected(view) != 0).sum() for view, name in enumerate(self.views)}
            tables["Columns selected"] = pd.DataFrame(counts).T
        for view, name in enumerate(self.views):
            heading = f"Loadings of {name}"
            loadings = self.loadings(view).iloc[:, :_COMPONENTS]
            if len(loadings) > _COLUMNS:
                heading += f", the largest {_COLUMNS} of {len(loadings):,}"
                largest_first = np.argsort(-loadings.abs().max(axis=1).to_numpy())
                loadings = loadings.iloc[largest_first[:_COLUMNS]]
            tables[heading] = loadings
        return tables

    def _sections(self) -> dict[str, pd.DataFrame]:
        """Return all the printed tables by their headings, with each cell as text."""
        tables = self._tables_by_component()
        sections = {heading: table.iloc[:, :_COMPONENTS].map(_rounded) for heading, table in tables.items()}
        if self._findings.has_evidence:
            leak = self.leak[:_COMPONENTS]
            cells = leak.map("{:.4f}".format)
            if "p" in leak:
                cells["p"] = leak["p"].map("{:.2g}".format)
            rows = "held-out" if "correlation" in leak else "training"
            sections[f"On the {rows} rows; a leak is the share of a score that Z predicts"] = cells.T
        if self._structure.spectrum is not None and not self._withheld():
            tests = self.tests
            is_shown = tests.index.get_level_values(1) <= min(_COMPONENTS, len(self.correlations))
            sections["Tests that this correlation and all later ones are zero"] = tests[is_shown].map(_figure)
        return sections

    def __repr__(self) -> str:
        sections = (f"{heading}\n{table.to_string()}" for heading, table in self._sections().items())
        return printable("\n\n".join([self.title, *self.notes, *sections]))

    def _repr_html_(self) -> str:
        sections = (f"<p><b>{html.escape(name)}</b></p>{table.to_html()}" for name, table in self._sections().items())
        return "".join([*(f"<p>{html.escape(line)}</p>" for line in (self.title, *self.notes)), *sections])


def _title(
    model: Model, n_components: int, schemas: Schemas, ranks: tuple[int, ...] | None, diagnostics: Diagnostics
) -> str:
    """Return one line that names the model, and says what `fit` chose for the user."""
    name = f"{type(model).__name__} with {n_components} component(s)"
    if schemas.given:
        name += f", given {schemas.given.describe()}"
    clauses = [name]
    if diagnostics.added:
        clauses.append(f"Z did not act linearly, so fit also removed {' + '.join(diagnostics.added)}")
    terms = diagnostics.terms or model.traits.terms
    if terms:
        clauses.append(f'terms="{terms}"')
    if diagnostics.chose_ridge:
        ridge = settings(model)["ridge"]
        shown = ridge if isinstance(ridge, tuple) else f"{ridge:g}"
        clauses.append(f"the columns are many for the rows, so cross-validation chose ridge={shown}")
    if diagnostics.structure.standardized and ranks:
        clauses.append(f"the views have ranks {' and '.join(map(str, ranks))}")
    history = diagnostics.history
    if diagnostics.fallback:
        clauses.append(f"the encoders are linear: it fell back on InvariantCCA, since {diagnostics.fallback}")
    elif history and history.score:
        kept = history.best_epoch
        clauses.append(f"kept epoch {kept} of {len(history.loss)}, with validation score {history.score[kept]:.4f}")
    return "; ".join(clauses)


def _rounded(value: Any) -> str:
    """Format a count, or a correlation."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _figure(value: Any) -> str:
    """Format a cell of the classical tests, with as many digits as textbooks print."""
    return f"{value:.3g}" if 0 < value < _TINY else f"{value:.7g}"
