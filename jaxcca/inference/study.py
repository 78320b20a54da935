"""A model and its rows, read once for all the refits of a test."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._fit.fit import require_model
from jaxcca._fit.preparing import given_transform
from jaxcca._fit.reading import Source
from jaxcca._inputs.cells import Missing
from jaxcca._inputs.inputs import Inputs, in_order
from jaxcca._inputs.schema import paired
from jaxcca.linear._penalized import PenalizedModel, for_given
from jaxcca.transforms._transform import apply, identities


class Study(NamedTuple):
    model: PenalizedModel
    inputs: Inputs
    first_view: Any  # as the user passed it

    @classmethod
    def of(cls, model: Any, views: Any, given: Any, missing: Missing, purpose: str) -> "Study":
        require_model(model)
        if isinstance(model, PenalizedModel):
            model = for_given(model, given is not None)
            inputs = Source(views, given, missing=missing).read(model)
            if inputs.is_dense and inputs.rows.present is None:
                return cls(model, inputs, in_order(views)[0])
        raise InputError(
            f"{purpose} is for CCA, PCCA, PLS, SparseCCA, GCCA and SGCCA of whole, dense views; "
            "use held_out_test or cross_validate"
        )

    @property
    def rows(self) -> Rows:
        """With Z as the model regresses on it."""
        rows = self.inputs.rows
        return apply(identities(len(rows.views), given_transform(self.model, self.inputs)), rows)

    def units(self, groups: Any) -> np.ndarray:
        """A number for each row, from 0, which those of a group share."""
        if groups is None:
            return np.arange(self.inputs.rows.size)
        return labels(groups, "groups", self.first_view, self.inputs.kept)


def levels(values: Any, name: str, first_view: Any, kept: np.ndarray | None = None) -> np.ndarray:
    """Rows × columns of labels, as numbers from 0. A series or frame is matched to the views by index."""
    values = paired({"view 0": first_view, name: values})[1]
    frame = pd.DataFrame(values) if np.ndim(values) <= 2 else pd.DataFrame()
    frame = frame if kept is None or frame.empty else frame.iloc[kept]
    if frame.empty or frame.isna().any(axis=None):
        raise InputError(f"{name} is not one label for each row; give a list with no missing values")
    return np.column_stack([pd.factorize(column)[0] for _, column in frame.items()])


def labels(values: Any, name: str, first_view: Any, kept: np.ndarray | None = None) -> np.ndarray:
    if (found := levels(values, name, first_view, kept)).shape[1] > 1:
        raise InputError(f"{name} is not one label for each row; give the outermost alone")
    return found[:, 0]
