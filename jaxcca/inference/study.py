"""A linear model and its rows, read and fitted once for all the refits that a test or an interval needs."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.batch import Batch
from jaxcca._core.blocks import blas_threads_for
from jaxcca._core.errors import InputError, JaxccaWarning, require_choice
from jaxcca._core.model import Model
from jaxcca.data.inputs import Inputs, crossed, read_levels
from jaxcca.fitting.fit import require_model, solve
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.fitting.result import Fitted, findings_of
from jaxcca.fitting.scoring import with_features
from jaxcca.inference.dependence import Dependence
from jaxcca.linear._base import PenalizedModel, for_given
from jaxcca.train.optimizer import Options


class Study(NamedTuple):
    """A linear model's fit to all the rows, with what its refits need.

    Attributes:
        model: The model, with any ridge that `fit` chose.
        fitted: Its fit.
        inputs: The rows as they were read.
        rows: The views, and Z as the model regresses on it.
        dependence: How the rows depend on each other. It is the value that the fit's summary uses.
    """

    model: PenalizedModel
    fitted: Fitted
    inputs: Inputs
    rows: Batch
    dependence: Dependence

    @classmethod
    def of(cls, model: Model, source: Source, purpose: str) -> "Study":
        """Read the user's rows and fit them. If they or the model do not suit, the error names this `purpose`."""
        require_model(model)
        if isinstance(model, PenalizedModel):
            model = for_given(model, source.given is not None)
            inputs = read_inputs(source, model)
            if inputs.is_dense and inputs.rows.present is None:
                return cls.of_inputs(model, inputs)
        raise InputError(
            f"{purpose} is for CCA, PCCA, PLS, SparseCCA, GCCA and SGCCA of whole, dense views; "
            "use held_out_test or cross_validate"
        )

    @classmethod
    def of_inputs(cls, model: PenalizedModel, inputs: Inputs) -> "Study":
        """Fit rows that have been read."""
        with warnings.catch_warnings(), blas_threads_for(inputs.rows):
            warnings.filterwarnings("ignore", ".*are forced", JaxccaWarning)  # each function judges that for itself
            fitted = solve(model, inputs, Options())
            dependence = findings_of(fitted).dependence
        assert isinstance(fitted.model, PenalizedModel)
        assert dependence is not None
        return cls(fitted.model, fitted, inputs, with_features(fitted, inputs.rows), dependence)

    def describe(self) -> str:
        """Say how the rows depend on each other, and which terms of Z the fit added."""
        text = self.dependence.describe()
        if self.fitted.diagnostics.added:
            text += f"; Z also has {' + '.join(self.fitted.diagnostics.added)}"
        return text


def blocks_and_groups(blocks: Any, exchange: str | Sequence[str], groups: Any, first_view: Any) -> tuple[Any, Any]:
    """Return the blocks and groups that nested blocks stand for, as the program PALM writes them.

    `exchange` says for each level, outermost first, whether rows move "within" its blocks or those move "whole". The
    first level that moves whole gives the groups, and the levels outside it give the blocks.
    """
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
    n_outer = ways.index("whole")
    outer_blocks = levels[:, :n_outer] if n_outer else None
    return outer_blocks, crossed(levels[:, : n_outer + 1])
