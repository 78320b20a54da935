"""The linear solution that a run must beat, written as parameters of its own MLPs."""

import numpy as np

from jaxcca import selection
from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.types import Params
from jaxcca.deep.base import DeepModel, encoder_of
from jaxcca.encoders.modules import MLP, flat
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._dense import checked, of_many, of_pair
from jaxcca.linear._joint import Joint

Layer = dict[str, np.ndarray]

_MOST_ROWS = 16_384
_MOST_COLUMNS = 2048  # of a view. With more, the closed form would take longer than the training
_RIDGES = (0.001, 0.03, 0.3, 3.0)


def linear_rival(model: DeepModel, params: Params, rows: Rows, held: Rows) -> Params | None:
    """Return parameters with which the networks compute the linear solution, or None if they cannot.

    That is the model's own closed form if it has one, and otherwise CCA with the ridge that the held-out rows favour.

    Raises:
        RankError: The views have fewer columns than there are components.
    """
    closed_form, views = model.traits.closed_form, range(len(rows.views))
    if not all(_can_be_linear(model, view, params) for view in views) or rows.present is not None:
        return None
    if model.traits.invariance and closed_form is None:  # partial CCA would leave Z in the scores
        return None

    seen, held = (to_host(part)._replace(groups=None).map(flat) for part in (rows.sample(_MOST_ROWS), held))
    solution = closed_form.solve(seen) if isinstance(closed_form, LinearModel) else _ridge_cca(model, seen, held)
    params = to_host(params)
    for view, project in enumerate(solution.projections):
        _carry(_layers(params, view), project.weights)
    return params


def _can_be_linear(model: DeepModel, view: int, params: Params) -> bool:
    network = encoder_of(model, view, embeds=False).network
    if not isinstance(network, MLP) or network.activation not in ("gelu", "relu") or model.tied or model.tables:
        return False
    columns, *widths = (len(layer["kernel"]) for layer in _layers(params, view))
    return columns <= _MOST_COLUMNS and all(width >= 2 * model.n_components for width in widths)


def _ridge_cca(model: DeepModel, seen: Rows, held: Rows) -> Solution:
    count, pairs = model.n_components, tuple(model.pairs(len(seen.views)))
    joint = Joint.of(seen).with_axes()

    def solve(ridge: float) -> Solution:
        is_pair = len(seen.views) == 2
        return checked(of_pair(joint, count, ridge) if is_pair else of_many(joint, count, pairs, ridge=ridge), count)

    return max(map(solve, _RIDGES), key=lambda found: selection.score_of(found, model, seen, held, "correlation"))


def _carry(layers: list[Layer], weights: np.ndarray) -> None:
    """Make the layers multiply by these weights. The other units keep their inputs, so training can go on.

    GELU(a) - GELU(-a) = a, and likewise for ReLU. So two units in each layer carry a component unchanged.
    """
    eye = np.eye(weights.shape[1])
    for layer in layers:
        columns = weights if layer is layers[-1] else np.hstack([weights, -weights])
        kernel = layer["kernel"].copy()
        kernel[:, : columns.shape[1]] = np.pad(columns, ((0, len(kernel) - len(columns)), (0, 0)))
        layer["kernel"] = kernel
        weights = np.vstack([eye, -eye])


def _layers(params: Params, view: int) -> list[Layer]:
    network = params[f"view{view}"]["network"]
    return [network[f"Dense_{number}"] for number in range(len(network))]
