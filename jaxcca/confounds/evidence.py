"""How much of Z, and of each other, is in a model's scores, by a learner that is nothing like its networks."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from jaxcca.confounds.leaks import NOTICEABLE
from jaxcca.stats.sums import column_means, correlation, nonzero, standardizer, weighted

_SURE = 3.5  # standard errors
_MISSED = 0.1  # as a share of the repetition that the trees find. A component's test allows for that much more
_FEW_TREES, _LIKELY = 40, 8


class Evidence(NamedTuple):
    """The last axis of each array is the components, and any first one the views."""

    leak: np.ndarray  # R² from Z of the scores taken without it
    leak_given: np.ndarray  # the same of those taken with it
    sure: np.ndarray  # [leak, leak_given] × views × components: 1 where it is noticeable, and more than chance
    correlation: np.ndarray
    surviving: np.ndarray
    p: np.ndarray | None  # None for the training rows, whose correlations prove nothing
    repeated: np.ndarray | None = None  # R² from the view's earlier scores
    recovered: np.ndarray | None = None  # R² of Z's best predicted column, from the view's scores up to this one

    @classmethod
    def of(
        cls,
        plain: Sequence[Any],
        given: Sequence[Any] | None,
        z: Any,
        first: int = 0,
        groups: Any = None,
        seed: int = 0,
        width: int | None = None,
        weights: np.ndarray | None = None,
    ) -> "Evidence":
        """From each view's `plain` scores, and those `given` Z. Rows before the `first` only teach the learner.

        Columns of `z` past its `width` are functions of the others. Any `weights` are of the rows that are judged.
        """
        scores = np.hstack([*plain, *(given or ())])
        scores = standardizer(scores)(scores)
        guess = np.zeros_like(scores) if z is None else _out_of_bag(z, scores, seed)
        whole = scores.T.reshape(-1, 2, plain[0].shape[1], len(scores)).swapaxes(2, 3)  # kinds × views × rows × k
        # A forest understates what it has barely learned, so the test takes its guess at the best scale. The rows
        # that the model was fitted to can only hide a leak, and so may add to the proof of one.
        proven = np.max([_proven(scores[start:], guess[start:]) for start in {0, first}], 0)
        scores, guess = (x[first:] - x[first:].mean(0) for x in (scores, guess))
        leak, sure = np.maximum(1 - np.square(scores - guess).mean(0) / nonzero(scores.var(0)), proven), proven > 0
        # Only as much of a guess as is of use comes off. Its errors are alike in both views, and would correlate.
        rest = scores - _useful(guess, scores)

        kinds, shape = [0, -1], (-1, 2, plain[0].shape[1])
        (f, g), (f_rest, g_rest) = (x.T.reshape(*shape, len(x))[-1].swapaxes(1, 2) for x in (scores, rest))
        leak, sure = (leak * scores.any(0)).reshape(shape)[kinds], 1.0 * sure.reshape(shape)[kinds]
        leaks = cls(leak[0], leak[1], sure, correlation(f, g, weights), correlation(f_rest, g_rest, weights), None)
        guesses = [_from_earlier(x, seed)[first:] for x in whole[-1]]
        repeated = np.array([_share(x, guess) for x, guess in zip((f, g), guesses, strict=True)])
        f_new, g_new = (
            x - _useful(guess - guess.mean(0), x) for x, guess in zip((f_rest, g_rest), guesses, strict=True)
        )
        margin = _MISSED * np.sqrt(repeated / nonzero(1 - repeated)).prod(0)
        t, dof = _t_statistic(f_new, g_new, groups, margin, weights)
        recovered = None if z is None else np.array([_recovered(x, z[:, :width], first, seed) for x in whole[0]])
        # In order, so that the chance of any false finding is that of the first.
        return leaks._replace(p=np.maximum.accumulate(stdtr(dof, -t)), repeated=repeated, recovered=recovered)

    @property
    def confounded(self) -> bool:
        """Whether Z is left in both views even of the scores that were taken with it. Then no test is valid."""
        return bool(self.sure[1].any(1).all())

    def table(self) -> Any:
        import pandas as pd  # slow to import

        columns = {f"leak {view}": shares for view, shares in enumerate(self.leak)}
        columns["leak given Z"] = self.leak_given.max(0)
        if self.p is not None:
            columns |= {"correlation": self.correlation, "surviving": self.surviving}
            columns |= {} if self.confounded else {"p": self.p}
        shares = {"repeated": self.repeated, "recovered": self.recovered}
        columns |= {name: share.max(0) for name, share in shares.items() if share is not None}
        return pd.DataFrame(columns, pd.RangeIndex(1, len(self.correlation) + 1, name="component"))


def _useful(guess: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return guess * ((scores * guess).sum(0) / nonzero(np.square(guess).sum(0))).clip(0, 1.5)


def _share(target: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """R², at the guess's best scale."""
    return np.square(correlation(target, guess).clip(min=0))


def _prefixes(count: int) -> list[int]:
    """The numbers of leading scores that each get a forest: every one up to ten, and then doubling."""
    return [*(j for j in range(1, count) if j <= 10 or (j % 10 == 0 and (j // 10).bit_count() == 1)), count]


def _from_earlier(scores: np.ndarray, seed: int) -> np.ndarray:
    blocks = itertools.pairwise(_prefixes(scores.shape[1]))
    guesses = (_out_of_bag(scores[:, :j], scores[:, j:end], seed, _FEW_TREES) for j, end in blocks)
    return np.hstack([np.zeros((len(scores), 1)), *guesses])


def _recovered(scores: np.ndarray, z: np.ndarray, first: int, seed: int) -> np.ndarray:
    z, shares = standardizer(z)(z), np.zeros(scores.shape[1])
    if z.shape[1] > _LIKELY:  # the rest would only blur the trees
        shapes = np.hstack([scores, abs(scores)])
        z = z[:, np.argsort(-np.square(z.T @ standardizer(shapes)(shapes)).sum(1))[:_LIKELY]]
    for j in _prefixes(len(shares)):
        shares[j - 1] = _share(z[first:], _out_of_bag(scores[:, :j], z, seed, _FEW_TREES)[first:]).max()
    return np.maximum.accumulate(shares)


def _proven(scores: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The squared correlations, where they are noticeable and more than chance; and elsewhere 0."""
    share = np.square(correlation(scores, guess))
    return share * ((share > NOTICEABLE) & (_t_statistic(scores, guess, None)[0] > _SURE))


def _out_of_bag(z: np.ndarray, scores: np.ndarray, seed: int, trees: int = 100) -> np.ndarray:
    """Each row's scores, as guessed by the extra trees that did not see it. Time and memory grow with the scores."""
    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    def guess(block: np.ndarray) -> np.ndarray:
        options = {"max_samples": min(0.7, 4000 / len(z)), "max_features": int(np.clip(600 // block.shape[1], 4, 64))}
        forest = ExtraTreesRegressor(trees, min_samples_leaf=3, bootstrap=True, oob_score=True, **options)
        forest.set_params(random_state=seed, n_jobs=-1 if trees * block.size > 2e5 else 1)
        return forest.fit(standardizer(z)(z), block).oob_prediction_.reshape(block.shape)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of few rows in a bag
        return np.hstack([guess(block) for block in np.array_split(scores, -(-scores.shape[1] // 128), axis=1)])


def _t_statistic(
    f: np.ndarray, g: np.ndarray, groups: Any, margin: Any = 0.0, weights: np.ndarray | None = None
) -> tuple[np.ndarray, int]:
    """Of the mean product of each pair of columns (Shah and Peters 2020) beyond a margin, and its degrees of freedom.

    Values are clipped, so that no row decides it. Rows of one group count as one.
    """
    f, g = (standardizer(x)(x).clip(-3, 3) for x in (f, g))
    products = weighted((f - column_means(f, weights)) * (g - column_means(g, weights)) - margin, weights)
    if groups is not None:
        sums = np.zeros((groups.max() + 1, f.shape[1]))
        np.add.at(sums, groups, products)
        products = sums[np.unique(groups)]
    return products.mean(0) / nonzero(products.std(0)) * (len(products) - 1) ** 0.5, max(len(products) - 1, 1)
