"""A partial model's scores on rows that it was fitted to and on held-out ones, and what they show."""

import functools

import jax
import numpy as np

from jaxcca._core.batch import Rows
from jaxcca.confounds.adjusting import spaces_of
from jaxcca.confounds.evidence import Evidence
from jaxcca.confounds.leaks import leaks
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import scores_of
from jaxcca.stats.repeats import repeated_shares
from jaxcca.transforms.given import leak_predictors

_ROWS, _COMPONENTS = 3000, 32


class Trial:
    """It keeps a sample of the scores, and no view. A test of it has this `level`, as a share of the usual one."""

    def __init__(self, fitted: Fitted, seen: Inputs, held: Inputs | None = None, level: float = 1.0) -> None:
        parts = [part.rows._replace(groups=part.units).host_sample(_ROWS) for part in (seen, held) if part]
        each = [scores_of(fitted, rows) for rows in parts]
        self.plain, self.given = jax.tree.map(lambda *scores: np.vstack(scores)[:, :_COMPONENTS], *each)
        z = np.vstack([rows.given for rows in parts])
        self.spaces, self.predictors = spaces_of(fitted, z), leak_predictors(fitted.transforms.given, z)
        self.first, self.width, self.level = parts[0].size if held else 0, z.shape[1], level
        self.groups, self.weights = parts[-1].groups, parts[-1].weights
        units = [np.arange(rows.size) if rows.groups is None else rows.groups for rows in parts]
        self.units = renumbered(np.concatenate([2 * numbers + part for part, numbers in enumerate(units)]))

    @property
    def held(self) -> Rows:
        """The scores of the held-out rows, given Z."""
        return Rows(tuple(x[self.first :] for x in self.given), weights=self.weights, groups=self.groups)

    @property
    def repeated(self) -> np.ndarray:
        """The share of each score that the earlier ones predict."""
        if self.given[0].shape[1] == 1:
            return np.zeros(1)
        return np.max([repeated_shares(x) for x in self.given], 0)

    @functools.cached_property
    def leaks(self) -> np.ndarray:
        """The share of each score that Z predicts: without Z and given Z × views × components."""
        scores = [*self.plain, *self.given]
        alone = [(number, number) for number in range(len(scores))]
        # The rows that the model was fitted to can only hide a leak, so the others are also judged apart.
        each = (
            leaks([x[first:] for x in scores], alone, [z[first:] for z in self.spaces], renumbered(self.units[first:]))
            for first in {0, self.first}
        )
        return np.max(list(each), 0).reshape(2, len(self.plain), -1)

    def evidence(self) -> Evidence:
        """Grow the forests."""
        found = Evidence.of(
            self.plain, self.given, self.predictors, self.first, self.groups, 0, self.width, self.weights
        )
        return found._replace(p=np.minimum(found.p / self.level, 1) if self.first and found.p is not None else None)
