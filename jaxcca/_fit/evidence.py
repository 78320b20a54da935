"""How much of Z is left in a model's scores, by a learner that has nothing in common with its networks."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from jaxcca._formulas.moments import correlation, nonzero, standardizer

MIN_ROWS = 20
NOTICEABLE = 0.05  # a share of a score's variance
_SURE = 3.5  # standard errors


class Evidence(NamedTuple):
    """The last axis of each array is the components, and any first one the views."""

    leak: np.ndarray  # R² from Z of the scores taken without it
    leak_given: np.ndarray  # the same of those taken with it
    sure: np.ndarray  # [leak, leak_given] × views × components: 1 where it is noticeable, and more than chance
    correlation: np.ndarray
    surviving: np.ndarray
    p: np.ndarray | None  # None for the training rows, whose correlations prove nothing

    @classmethod
    def of(
        cls,
        plain: Sequence[Any],
        given: Sequence[Any] | None,
        z: Any,
        first: int = 0,
        groups: Any = None,
        seed: int = 0,
    ) -> "Evidence":
        """From each view's `plain` scores, and those `given` Z. Rows before the `first` only teach the learner."""
        scores = np.hstack([*plain, *(given or ())])
        scores = standardizer(scores)(scores)
        guess = np.zeros_like(scores) if z is None else _out_of_bag(z, scores, seed)
        # A forest understates what it has barely learned, so the test takes its guess at the best scale. The rows
        # that the model was fitted to can only hide a leak, and so may add to the proof of one.
        proven = np.max([_proven(scores[start:], guess[start:]) for start in {0, first}], 0)
        scores, guess = (x[first:] - x[first:].mean(0) for x in (scores, guess))
        leak, sure = np.maximum(1 - np.square(scores - guess).mean(0) / nonzero(scores.var(0)), proven), proven > 0
        # Only as much of a guess as is of use comes off. Its errors are alike in both views, and would correlate.
        rest = scores - guess * ((scores * guess).sum(0) / nonzero(np.square(guess).sum(0))).clip(0, 1.5)

        kinds, shape = [0, -1], (-1, 2, plain[0].shape[1])
        (f, g), (f_rest, g_rest) = (x.T.reshape(*shape, len(x))[-1].swapaxes(1, 2) for x in (scores, rest))
        t, dof = _t_statistic(f_rest, g_rest, groups)
        leak = (leak * scores.any(0)).reshape(shape)[kinds]
        # In order, so that the chance of any false finding is that of the first.
        p = np.maximum.accumulate(stdtr(dof, -t))
        sure = 1.0 * sure.reshape(shape)[kinds]
        return cls(leak[0], leak[1], sure, correlation(f, g), correlation(f_rest, g_rest), p)

    @property
    def confounded(self) -> bool:
        """Whether Z is left in both views even of the scores that were taken with it. Then no test is valid."""
        return bool(self.sure[1].any(1).all())

    @property
    def worst(self) -> float:
        """The largest leak that is sure, or 0."""
        return float((np.array([self.leak, self.leak_given]) * self.sure).max())

    def table(self) -> Any:
        import pandas as pd  # slow to import

        columns = {f"leak {view}": shares for view, shares in enumerate(self.leak)}
        columns["leak given Z"] = self.leak_given.max(0)
        if self.p is not None:
            columns |= {"correlation": self.correlation, "surviving": self.surviving}
            columns |= {} if self.confounded else {"p": self.p}
        return pd.DataFrame(columns, pd.RangeIndex(1, len(self.correlation) + 1, name="component"))

    def describe(self) -> str:
        """The worst leak in the scores that were taken with Z."""
        view, component = np.unravel_index((self.leak_given * self.sure[1]).argmax(), self.leak.shape)
        return f"it predicts {self.leak_given[view, component]:.0%} of view {view}'s score on component {component + 1}"


def _proven(scores: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The squared correlations, where they are noticeable and more than chance; and elsewhere 0."""
    share = np.square(correlation(scores, guess))
    return share * ((share > NOTICEABLE) & (_t_statistic(scores, guess, None)[0] > _SURE))


def _out_of_bag(z: np.ndarray, scores: np.ndarray, seed: int) -> np.ndarray:
    """Each row's scores, as guessed by the extra trees that did not see it. Time and memory grow with the scores."""
    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    def guess(block: np.ndarray) -> np.ndarray:
        options = {"max_samples": min(0.7, 4000 / len(z)), "max_features": int(np.clip(600 // block.shape[1], 4, 64))}
        forest = ExtraTreesRegressor(min_samples_leaf=3, bootstrap=True, oob_score=True, random_state=seed, **options)
        return forest.set_params(n_jobs=-1).fit(standardizer(z)(z), block).oob_prediction_

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of few rows in a bag
        return np.hstack([guess(block) for block in np.array_split(scores, -(-scores.shape[1] // 128), axis=1)])


def _t_statistic(f: np.ndarray, g: np.ndarray, groups: Any) -> tuple[np.ndarray, int]:
    """Of the mean product of each pair of columns (Shah and Peters 2020), and its degrees of freedom.

    Values are clipped, so that no row decides it. Rows of one group count as one.
    """
    f, g = (standardizer(x)(x).clip(-3, 3) for x in (f, g))
    products = (f - f.mean(0)) * (g - g.mean(0))
    if groups is not None:
        sums = np.zeros((groups.max() + 1, f.shape[1]))
        np.add.at(sums, groups, products)
        products = sums[np.unique(groups)]
    return products.mean(0) / nonzero(products.std(0)) * (len(products) - 1) ** 0.5, max(len(products) - 1, 1)
