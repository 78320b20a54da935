"""A model and its rows, read once for all the refits of a test."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core import blas
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, JaxccaWarning, require_choice
from jaxcca.confounds.adjusting import dependence_of
from jaxcca.data.inputs import Inputs, crossed, read_levels
from jaxcca.fitting.fit import require_model, solve
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import with_features
from jaxcca.inference.dependence import Dependence
from jaxcca.linear._penalized import PenalizedModel, for_given
from jaxcca.train.schedule import Options


class Study(NamedTuple):
    """The model has any ridge that `fit` chose, and the `rows` have Z as it regresses on it."""

    model: PenalizedModel
    fitted: Fitted
    inputs: Inputs
    rows: Rows
    dependence: Dependence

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
        with warnings.catch_warnings(), blas.threads_for(inputs.rows):
            warnings.filterwarnings("ignore", ".*are forced", JaxccaWarning)  # each function judges that for itself
            fitted = solve(model, inputs, Options())
            dependence = dependence_of(fitted, inputs)
        assert isinstance(fitted.model, PenalizedModel)
        return cls(fitted.model, fitted, inputs, with_features(fitted, inputs.rows), dependence)

    def describe(self) -> str:
        added = self.fitted.diagnostics.added
        return self.dependence.describe() + f"; Z also has {' + '.join(added)}" * bool(added)


def blocks_and_groups(blocks: Any, exchange: str | Sequence[str], groups: Any, first_view: Any) -> tuple[Any, Any]:
    """Read nested blocks as PALM has them. The first level that moves whole gives the groups."""
    if blocks is None:
        if "whole" in np.ravel(exchange):
            raise InputError('exchange="whole" needs blocks=; give a label for each row')
        return None, groups
    levels = read_levels(blocks, "blocks", first_view)
    depth = levels.shape[1]
    ways = list(exchange) if isinstance(exchange, tuple | list) else ["within"] * (depth - 1) + [exchange]
    for way in ways:
        require_choice("exchange", way, ("within", "whole"))
    if len(ways) != depth:
        raise InputError(f"exchange has {len(ways)} entries and blocks has {depth} column(s); give one for each")
    if "whole" not in ways:
        return levels, groups
    outer = ways.index("whole")
    return levels[:, :outer] if outer else None, crossed(levels[:, : outer + 1])
