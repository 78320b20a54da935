"""The linear solution that a run must beat, written as parameters of the run's own MLPs.

If no epoch scores better on the held-out rows, the fitted model has these parameters, and so computes linear CCA.
"""

import numpy as np
from jaxtyping import Float

from jaxcca import selection
from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.types import Params
from jaxcca.deep.base import DeepModel, encoder_of
from jaxcca.encoders.encoder import MLP, flat
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._joint import Joint, cca_of_joint, gcca_of_joint
from jaxcca.linear._solution import checked_solution

Layer = dict[str, np.ndarray]  # a "kernel", and perhaps a "bias"

# With more rows, or more columns in a view, the closed form would take longer than the training.
_MOST_ROWS = 16_384
_MOST_COLUMNS = 2048
_RIDGES = (0.001, 0.03, 0.3, 3.0)  # from nearly CCA to nearly PLS


def linear_rival(model: DeepModel, params: Params, rows: Batch, held: Batch) -> Params | None:
    """Return parameters with which the networks compute the linear solution, or None if they cannot.

    That is the model's own closed form if it has one, and otherwise CCA with the ridge that the held-out rows favour.

    Raises:
        RankError: The views have fewer columns than there are components.
    """
    if rows.present is not None or not all(_can_be_linear(model, params, view) for view in range(len(rows.views))):
        return None
    closed_form = model.traits.closed_form
    if model.traits.invariance and closed_form is None:  # partial CCA would leave Z in the scores
        return None

    seen = _as_host_matrices(rows.sample(_MOST_ROWS))
    if isinstance(closed_form, LinearModel):
        solution = closed_form.solve(seen)
    else:
        solution = _best_ridge_cca(model, seen, _as_host_matrices(held))
    params = to_host(params)
    for view, projection in enumerate(solution.projections):
        _set_linear_map(_layers(params, view), projection.weights)
    return params


def _as_host_matrices(rows: Batch) -> Batch:
    return to_host(rows)._replace(groups=None).map(flat)


def _can_be_linear(model: DeepModel, params: Params, view: int) -> bool:
    """Say whether a view's encoder is an MLP of its own that `_set_linear_map` can work on."""
    network = encoder_of(model, view, embeds=False).network
    if not isinstance(network, MLP) or network.activation not in ("gelu", "relu") or model.tied or model.tables:
        return False
    columns, *widths = (len(layer["kernel"]) for layer in _layers(params, view))
    return columns <= _MOST_COLUMNS and all(width >= 2 * model.n_components for width in widths)


def _best_ridge_cca(model: DeepModel, seen: Batch, held: Batch) -> Solution:
    """Return the CCA of the seen rows, with the ridge that scores best on the held-out ones."""
    count = model.n_components
    pairs = tuple(model.pairs(len(seen.views)))
    joint = Joint.of(seen).with_axes()

    def solve(ridge: float) -> Solution:
        if len(seen.views) == 2:
            return checked_solution(cca_of_joint(joint, count, ridge), count)
        return checked_solution(gcca_of_joint(joint, count, pairs, ridge=ridge), count)

    solutions = list(map(solve, _RIDGES))
    scores = [selection.score_of(solution, model, seen, held, "correlation") for solution in solutions]
    return solutions[selection.choose(scores)]


def _set_linear_map(layers: list[Layer], weights: Float[np.ndarray, "columns components"]) -> None:
    """Make an MLP's layers multiply by these weights. The other units keep their inputs, so training can go on.

    GELU(a) - GELU(-a) = a, and likewise for ReLU. So two units in each hidden layer carry a component unchanged.
    """
    identity = np.eye(weights.shape[1])
    for layer in layers:
        columns = weights if layer is layers[-1] else np.hstack([weights, -weights])
        kernel = layer["kernel"].copy()
        kernel[:, : columns.shape[1]] = 0
        kernel[: len(columns), : columns.shape[1]] = columns
        layer["kernel"] = kernel
        weights = np.vstack([identity, -identity])  # the next layer takes the difference of each pair of units


def _layers(params: Params, view: int) -> list[Layer]:
    network = params[f"view{view}"]["network"]
    return [network[f"Dense_{number}"] for number in range(len(network))]
