"""How long a caption should be: a regression of the training captions' log lengths on their inputs."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.types import Matrix
from jaxcca.caption.projections import ridge_cca
from jaxcca.stats.affine import Affine

_HELD_EVERY = 5  # one input in so many is kept out of the regression, to measure how far it can be trusted
_FEWEST_INPUTS = 100  # with fewer, every input gets the mean length
_LEAST_SPREAD = 0.1  # of the log length, for captions that all have one length


class Lengths(NamedTuple):
    """The log length of a caption for x is normal, with the mean `expected(x)` and the deviation `spread`."""

    expected: Affine
    spread: float


def learn(x: Matrix, owners: np.ndarray, lengths: np.ndarray, ridge: float) -> Lengths:
    """Fit it to captions of these `lengths`, each of which describes the row of x that `owners` gives."""
    logs = np.log(lengths)
    by_input = np.bincount(owners, logs) / np.bincount(owners)
    if len(by_input) < _FEWEST_INPUTS or not by_input.std() > 1e-6:
        constant = Affine(np.zeros(x.shape[1]), np.zeros((x.shape[1], 1)), logs.mean(keepdims=True))
        return Lengths(constant, max(float(logs.std()), _LEAST_SPREAD))
    is_held = np.arange(len(by_input)) % _HELD_EVERY == 0
    seen = np.flatnonzero(~is_held)
    project = ridge_cca(x[seen], sparse.csr_array(by_input[seen, None]), 1, ridge)[0]
    # Held-out inputs set the slope, so a regression that has learned nothing gives every input the mean.
    scores, held_logs = project(x)[owners[is_held[owners]]], logs[is_held[owners]]
    slope = np.linalg.lstsq(scores - scores.mean(), held_logs - held_logs.mean())[0]
    expected = Affine(project.mean, project.weights * slope, logs.mean(keepdims=True))
    return Lengths(expected, max(float(np.std(held_logs - scores @ slope)), _LEAST_SPREAD))
