"""A model and its rows, read once for all the refits of a test."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, JaxccaWarning
from jaxcca._fit.adjusting import dependence_of
from jaxcca._fit.fit import require_model, solve
from jaxcca._fit.reading import Source
from jaxcca._fit.result import Fitted
from jaxcca._fit.scoring import features_of
from jaxcca._inputs.inputs import Inputs
from jaxcca._inputs.schema import paired
from jaxcca._resampling.dependence import Dependence
from jaxcca.linear._penalized import PenalizedModel, for_given
from jaxcca.train.schedule import Options


class Study(NamedTuple):
    """The model has any ridge that `fit` chose, and the `rows` have Z as it regresses on it."""

    model: PenalizedModel
    fitted: Fitted
    inputs: Inputs
    rows: Rows

    @classmethod
    def of(cls, model: Any, source: Source, purpose: str) -> "Study":
        require_model(model)
        if isinstance(model, PenalizedModel):
            inputs = source.read(model := for_given(model, source.given is not None))
            if inputs.is_dense and inputs.rows.present is None:
                return cls.of_inputs(model, inputs)
        raise InputError(
            f"{purpose} is for CCA, PCCA, PLS, SparseCCA, GCCA and SGCCA of whole, dense views; "
            "use held_out_test or cross_validate"
        )

    @classmethod
    def of_inputs(cls, model: PenalizedModel, inputs: Inputs) -> "Study":
        with warnings.catch_warnings():  # each function judges that for itself
            warnings.filterwarnings("ignore", ".*are forced", JaxccaWarning)
            fitted, rows = solve(model, inputs, Options()), inputs.rows
        assert isinstance(fitted.model, PenalizedModel)
        rows = rows if rows.given is None else rows._replace(given=features_of(fitted, rows.given))
        return cls(fitted.model, fitted, inputs, rows)

    def dependence(self, blocks: np.ndarray | None = None) -> Dependence:
        return dependence_of(self.fitted, self.inputs, blocks)

    def describe(self, dependence: Dependence) -> str:
        added = self.fitted.diagnostics.added
        return dependence.describe() + f"; Z also has {', '.join(added)}" * bool(added)


def levels(values: Any, name: str, first_view: Any, kept: np.ndarray | None = None) -> np.ndarray:
    """Rows × columns of labels, as numbers from 0. A series or frame is matched to the views by index."""
    values = paired({"view 0": first_view, name: values})[1]
    frame = pd.DataFrame(values) if np.ndim(values) <= 2 else pd.DataFrame()
    frame = frame if kept is None or frame.empty else frame.iloc[kept]
    if frame.empty or frame.isna().any(axis=None):
        raise InputError(f"{name} is not one label for each row; give a list with no missing values")
    return np.column_stack([pd.factorize(column)[0] for _, column in frame.items()])
