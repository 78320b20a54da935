"""How long a caption should be: a regression of the training captions' log lengths on their inputs."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.types import Matrix
from jaxcca.caption.projections import ridge_cca
from jaxcca.linalg import Affine

_HELD_EVERY = 5  # one input in so many is kept out of the regression, to measure how far it can be trusted
_FEWEST_INPUTS = 100  # with fewer, every input gets the mean length
_LEAST_SPREAD = 0.1  # of the log length, for captions that all have one length
_ROUNDING = 1e-6  # a smaller deviation of the log lengths means that they are all equal


class Lengths(NamedTuple):
    """The log length of a caption for x is normal, with the mean `expected(x)` and the deviation `spread`."""

    expected: Affine
    spread: float


def learn(x: Matrix, owners: np.ndarray, lengths: np.ndarray, ridge: float) -> Lengths:
    """Fit the regression to captions of these `lengths`, each of which describes the row of x that `owners` gives."""
    log_lengths = np.log(lengths)
    mean = log_lengths.mean(keepdims=True)
    mean_by_input = np.bincount(owners, log_lengths) / np.bincount(owners)
    if len(mean_by_input) < _FEWEST_INPUTS or mean_by_input.std() <= _ROUNDING:
        constant = Affine(np.zeros(x.shape[1]), np.zeros((x.shape[1], 1)), mean)
        return Lengths(constant, max(float(log_lengths.std()), _LEAST_SPREAD))
    is_held = np.arange(len(mean_by_input)) % _HELD_EVERY == 0
    seen = np.flatnonzero(~is_held)
    project, _, _ = ridge_cca(x[seen], sparse.csr_array(mean_by_input[seen, None]), 1, ridge)

    # Held-out inputs set the slope, so a regression that has learned nothing gives every input the mean.
    is_held_caption = is_held[owners]
    scores = project(x)[owners[is_held_caption]]
    targets = log_lengths[is_held_caption]
    slope = np.linalg.lstsq(scores - scores.mean(), targets - targets.mean())[0]
    spread = float(np.std(targets - scores @ slope))
    return Lengths(Affine(project.mean, project.weights * slope, mean), max(spread, _LEAST_SPREAD))
