"""What a fitted model means, as tables under the user's column names."""

import contextlib
import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, brief, printable
from jaxcca._core.model import Model, settings
from jaxcca.data.schemas import Schemas
from jaxcca.fitting.diagnostics import Diagnostics, Findings
from jaxcca.inference.classical import classical_tests

_COMPONENTS, _COLUMNS = 6, 12  # the most that are printed
_HEAVY_TAILS, _REPEATED = 12, 0.3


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
        self._schemas, self._weights, self._findings = schemas, weights, findings
        self._was_stored = diagnostics.sketch is None  # by a release that did not ask how rows depend
        self._structure, self._caveat = diagnostics.structure, diagnostics.caveat
        self.views = [schema.title or f"view {i}" for i, schema in enumerate(schemas.views)]
        self.correlations = pd.Series(correlations, pd.RangeIndex(1, len(correlations) + 1, name="component"), float)
        self.title = f"{type(model).__name__} with {len(correlations)} component(s)"
        if schemas.given:
            self.title += f", given {schemas.given.describe()}"
        if diagnostics.added:
            self.title += f"; Z did not act linearly, so fit also removed {' + '.join(diagnostics.added)}"
        if terms := diagnostics.terms or model.traits.terms:
            self.title += f'; terms="{terms}"'
        if diagnostics.chose_ridge:
            ridge = settings(model)["ridge"]
            shown = ridge if isinstance(ridge, tuple) else f"{ridge:g}"
            self.title += f"; the columns are many for the rows, so cross-validation chose ridge={shown}"
        if self._structure.standardized and ranks:
            self.title += f"; the views have ranks {' and '.join(map(str, ranks))}"
        if diagnostics.fallback:
            self.title += f"; the encoders are linear: it fell back on InvariantCCA, since {diagnostics.fallback}"
        elif (history := diagnostics.history) and history.score:
            kept, score = history.best_epoch, history.score[history.best_epoch]
            self.title += f"; kept epoch {kept} of {len(history.loss)}, with validation score {score:.4f}"

    @property
    def held_out(self) -> pd.Series:
        """Each component's correlation on rows that a fit has not seen. `correlations` are of the training rows."""
        return self.held_out_interval["correlation"]

    @property
    def held_out_interval(self) -> pd.DataFrame:
        """The held-out `correlation`, and the `low` and `high` ends of its 95% interval."""
        if (assessment := self._findings.assessment) is None or assessment.figures is None:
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
        table = self._table(view, self._structure.standardized)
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
        return table.iloc[np.lexsort(-table.abs().to_numpy().T[::-1])]

    @property
    def pairs(self) -> pd.DataFrame:
        """The correlation of the scores of each pair of views, whether or not the model links them."""
        if self._structure.scores is None:
            raise InputError("this needs a linear model of dense views; correlate the results of transform instead")
        count, views = len(self.correlations), range(len(self.views))
        each = self._structure.scores.reshape(len(views), count, len(views), count)
        rows = {(self.views[i], self.views[j]): each[i, :, j].diagonal() for i in views for j in views if i < j}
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
        spectrum, sizes = self._structure.spectrum, self._structure.sizes
        if spectrum is None or sizes is None:
            raise InputError(
                "the classical tests need CCA or PCCA of dense views, with no ridge, tuning or weights, and more rows "
                "than columns; use inference.permutation_test or inference.cross_validate"
            )
        if reason := self._withheld():
            raise InputError(
                f"the classical tests are withheld, since {reason}; use inference.permutation_test, "
                'or fit with dependence="independent" if that is so'
            )
        return classical_tests(np.asarray(spectrum), *sizes.astype(int).tolist())

    @property
    def leak(self) -> pd.DataFrame:
        """The table of `inference.leak` for the rows that `fit` held out. Without any, only the leaks are there."""
        if (evidence := self._findings.evidence) is None:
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
        assessment, lines = self._findings.assessment, [f"{self._caveat}."] * bool(self._caveat)
        for name, schema in zip((*self.views, "Z"), self._schemas.flat, strict=False):
            if schema.empty:
                columns = brief([schema.names[column] for column in schema.empty])
                lines.append(
                    f"These columns of {name} are left out, for having no values, or values that are minute beside the "
                    f"rest's: {columns}. If they are only in other units, standardise the columns first."
                )
        if assessment is None or assessment.figures is None:
            lines.append(f"There are no held-out correlations: {self.held_out_method}. Those below may be chance.")
        if self._structure.spectrum is not None and (reason := self._withheld()):
            lines.append(f"The classical tests are withheld, since {reason}. Use a permutation test.")
        labels = dict(assessment.labels if assessment else ())
        for k, without, rows in assessment.influential if assessment else ():
            named = ", ".join(f"{row} ({labels[row]})" if row in labels else str(row) for row in rows)
            lines.append(f"Component {k} rests on a few rows: {named}, counting from 0. The others give {without:.2f}.")
        if self._structure.kurtosis is not None and not (assessment and assessment.influential):
            lines += [
                f"Component {k} rests on a few rows: its scores have a kurtosis of {value:.0f}, and normal ones 3."
                for k, value in self.kurtosis[self.kurtosis > _HEAVY_TAILS].head(_COMPONENTS).items()
            ]
        repeated = assessment.repeated if assessment else None
        if repeated is None and self._findings.has_evidence:
            repeated = self.leak.get("repeated")
        if repeated is not None:
            shares = pd.Series(np.asarray(repeated), pd.RangeIndex(1, len(repeated) + 1))
            lines += [
                f"Component {k} is not a finding of its own: the earlier ones predict {share:.0%} of it."
                for k, share in shares[shares > _REPEATED].head(_COMPONENTS).items()
            ]
        return lines

    def _withheld(self) -> str | None:
        if assessment := self._findings.assessment:
            return assessment.withheld
        return None if self._was_stored else "this copy of the model cannot tell how its rows depend on each other"

    def _table(self, view: int | str, matrices: Sequence[Any] | None) -> pd.DataFrame:
        view = self._schemas.number(view)
        if matrices is None:
            raise InputError(
                "weights need a linear model, and loadings a linear or deep one, of whole, dense tables; "
                "correlate columns with scores instead"
            )
        return pd.DataFrame(matrices[view], self._schemas.views[view].names, self.correlations.index)

    def _sections(self) -> dict[str, pd.DataFrame]:
        sections = {}
        with contextlib.suppress(InputError):
            sections[f"Held-out correlations and 95% intervals, {self.held_out_method}"] = self.held_out_interval.T
        sections["Correlations on the training rows"] = self.correlations.to_frame("correlation").T
        if self._structure.scores is not None and len(self.views) > 2:
            sections["Those of each pair of views"] = self.pairs
        if self._structure.loadings:
            sections["Shares of variance"] = self.variance
            if self._structure.selected:
                counts = {name: (self.selected(view) != 0).sum() for view, name in enumerate(self.views)}
                sections["Columns selected"] = pd.DataFrame(counts).T
            for view, name in enumerate(self.views):
                table, heading = self.loadings(view).iloc[:, :_COMPONENTS], f"Loadings of {name}"
                if len(table) > _COLUMNS:
                    heading += f", the largest {_COLUMNS} of {len(table):,}"
                    table = table.iloc[np.argsort(-table.abs().max(axis=1).to_numpy())[:_COLUMNS]]
                sections[heading] = table
        sections = {heading: t.iloc[:, :_COMPONENTS].map(_rounded) for heading, t in sections.items()}
        if self._findings.has_evidence:
            rows = "held-out" if "correlation" in self.leak else "training"
            table = self.leak[:_COMPONENTS].apply(
                lambda column: column.map(("{:.2g}" if column.name == "p" else "{:.4f}").format)
            )
            sections[f"On the {rows} rows; a leak is the share of a score that Z predicts"] = table.T
        if self._structure.spectrum is not None and not self._withheld():
            tests = self.tests[self.tests.index.get_level_values(1) <= min(_COMPONENTS, len(self.correlations))]
            sections["Tests that this correlation and all later ones are zero"] = tests.map(_figure)
        return sections

    def __repr__(self) -> str:
        sections = (f"{heading}\n{table.to_string()}" for heading, table in self._sections().items())
        return printable("\n\n".join([self.title, *self.notes, *sections]))

    def _repr_html_(self) -> str:
        sections = (f"<p><b>{html.escape(name)}</b></p>{table.to_html()}" for name, table in self._sections().items())
        return "".join([*(f"<p>{html.escape(line)}</p>" for line in (self.title, *self.notes)), *sections])


def _rounded(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _figure(value: Any) -> str:
    return f"{value:.3g}" if 0 < value < 1e-4 else f"{value:.7g}"
