"""The table of leaks: how much of Z, and of each other, is in a model's scores.

The judges are forests of extra trees, which are nothing like the model's networks. They are slow, so they grow only
when someone asks for the table. The check that every fit runs is in `leaks`.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtr

from jaxcca.confounds.leaks import CLIP, NOTICEABLE
from jaxcca.confounds.terms import Column, Columns
from jaxcca.stats.covariances import column_correlations, column_means, nonzero, standardizer, weighted

if TYPE_CHECKING:
    import pandas as pd

ByComponent = Float[np.ndarray, " components"]
ByView = Float[np.ndarray, "views components"]

_SURE = 3.5  # standard errors, from which a leak is more than chance
_MISSED = 0.1  # as a share of the repetition that the trees find. A component's test allows for that much more
_MOST_STRETCH = 1.5  # of a guess. Forests shrink their guesses, but one that needs more is mostly noise
_RECOVERED_COLUMNS = 8  # of Z, that the trees try to recover. More would only blur them
_EVERY_PREFIX = 10  # up to this many leading scores, each count of them gets a forest. After that the count doubles

_TREES = 100  # for predicting the scores from Z
_FEW_TREES = 40  # for predictions from the leading scores, which take many forests
_LEAF_ROWS = 3
_BAG_SHARE = 0.7  # of the rows are drawn for a tree, so that about half the trees have not seen a given row
# These bound a forest's time and memory, which grow with its rows and its outputs.
_BAG_ROWS = 4000
_MOST_OUTPUTS = 128
_SPLIT_WORK = 600  # outputs × the predictors that are tried at a split
_SPLIT_PREDICTORS = (4, 64)  # the least and the most that are tried
_THREADED_WORK = 2e5  # trees × rows × outputs, from which threads repay their cost


class Evidence(NamedTuple):
    """What the forests find in the scores of two views.

    Attributes:
        leak: The R² from Z of the scores that were taken without it.
        leak_given: The same of the scores that were taken with it.
        sure: For `leak` and then `leak_given`, 1 where it is noticeable and more than chance, and otherwise 0.
        correlation: That of the views' scores, given Z.
        surviving: What is left of it once the forests' guesses from Z are removed too.
        p: The p-value that this component and the later ones add nothing. It is None for training rows.
        repeated: The R² of each score from the view's earlier scores.
        recovered: The R² of Z's best predicted column, from the view's scores up to this one.
    """

    leak: ByView
    leak_given: ByView
    sure: Float[np.ndarray, "2 views components"]
    correlation: ByComponent
    surviving: ByComponent
    p: ByComponent | None
    repeated: ByView | None = None
    recovered: ByView | None = None

    @classmethod
    def of(
        cls,
        plain: Sequence[Columns],
        given: Sequence[Columns] | None,
        z: Columns | None,
        first: int = 0,
        groups: Int[np.ndarray, " rows"] | None = None,
        seed: int = 0,
        width: int | None = None,
        weights: Column | None = None,
    ) -> "Evidence":
        """Grow the forests, and return what they find.

        Args:
            plain: The two views' scores, taken without Z.
            given: Their scores taken with Z, if the model is partial.
            z: What to predict the scores from.
            first: The first row that is judged. Those before it only teach the forests.
            groups: A number for each judged row. Rows with the same one count as one in the test.
            seed: Fixes the forests.
            width: How many leading columns of `z` are Z's own. The rest are functions of those.
            weights: The weight of each judged row.
        """
        n_components = plain[0].shape[1]

        def unstacked(x: np.ndarray) -> np.ndarray:
            """Split the last axis into (plain, any given) × views × components. Rows go before the components."""
            blocks = x.T.reshape(-1, 2, n_components, *x.shape[:-1])
            return np.moveaxis(blocks, 2, -1)

        # One forest predicts all the scores, side by side.
        scores = _standardized(np.hstack(plain if given is None else [*plain, *given]))
        guesses = np.zeros_like(scores) if z is None else _out_of_bag(z, scores, seed)
        judged = _centred(scores[first:])
        judged_guesses = _centred(guesses[first:])

        # A forest understates what it has barely learned, so the proof takes its guess at the best scale. The rows
        # that the model was fitted to can only hide a leak, and so may add to the proof of one.
        proven = np.maximum(_proven_share(scores, guesses), _proven_share(scores[first:], guesses[first:]))
        explained = 1 - np.square(judged - judged_guesses).mean(0) / nonzero(judged.var(0))
        leaks = unstacked(np.where(judged.any(0), np.maximum(explained, proven), 0))
        sure = unstacked(np.where(proven > 0, 1.0, 0.0))

        # What follows is of the scores given Z, which come last. Without them, the plain ones stand in.
        views = unstacked(judged)[-1]
        residuals = unstacked(_less_guess(judged, judged_guesses))[-1]
        from_earlier = [_guess_from_earlier(x, seed)[first:] for x in unstacked(scores)[-1]]
        repeated = np.array([_share(x, guess) for x, guess in zip(views, from_earlier, strict=True)])
        f, g = (_less_guess(x, _centred(guess)) for x, guess in zip(residuals, from_earlier, strict=True))
        margin = _MISSED * np.sqrt(repeated / nonzero(1 - repeated)).prod(0)
        t, dof = _t_statistic(f, g, groups, margin, weights)

        recovered = None
        if z is not None:
            recovered = np.array([_recovered(x, z[:, :width], first, seed) for x in unstacked(scores)[0]])
        return cls(
            leak=leaks[0],
            leak_given=leaks[-1],
            sure=sure[[0, -1]],
            correlation=column_correlations(views[0], views[1], weights),
            surviving=column_correlations(residuals[0], residuals[1], weights),
            # The components are tested in order, so that the chance of any false finding is that of the first.
            p=np.maximum.accumulate(stdtr(dof, -t)),
            repeated=repeated,
            recovered=recovered,
        )

    @property
    def confounded(self) -> bool:
        """Whether Z is left in both views even of the scores that were taken with it. Then no test is valid."""
        return bool(self.sure[1].any(1).all())

    def table(self) -> "pd.DataFrame":
        """Return the findings with a row for each component."""
        import pandas as pd  # slow to import

        columns = {f"leak {view}": shares for view, shares in enumerate(self.leak)}
        columns["leak given Z"] = self.leak_given.max(0)
        if self.p is not None:  # the correlations of training rows prove nothing
            columns["correlation"] = self.correlation
            columns["surviving"] = self.surviving
            if not self.confounded:
                columns["p"] = self.p
        if self.repeated is not None:
            columns["repeated"] = self.repeated.max(0)
        if self.recovered is not None:
            columns["recovered"] = self.recovered.max(0)
        return pd.DataFrame(columns, pd.RangeIndex(1, len(self.correlation) + 1, name="component"))


def _standardized(x: Columns) -> Columns:
    return standardizer(x)(x)


def _centred(x: Columns) -> Columns:
    return x - x.mean(0)


def _less_guess(scores: Columns, guess: Columns) -> Columns:
    """Subtract only as much of each guess as is of use. Its errors are alike in both views, and would correlate."""
    slopes = (scores * guess).sum(0) / nonzero(np.square(guess).sum(0))
    return scores - guess * slopes.clip(0, _MOST_STRETCH)


def _share(target: Columns, guess: Columns) -> np.ndarray:
    """Return each column's R², with its guess at the best positive scale."""
    return np.square(column_correlations(target, guess).clip(min=0))


def _proven_share(scores: Columns, guess: Columns) -> np.ndarray:
    """Return each column's squared correlation where it is noticeable and more than chance, and otherwise 0."""
    share = np.square(column_correlations(scores, guess))
    t, _ = _t_statistic(scores, guess)
    return np.where((share > NOTICEABLE) & (t > _SURE), share, 0)


def _prefixes(count: int) -> list[int]:
    """Return the numbers of leading scores that each get a forest: 1 to 10, then 20, 40 and so on, and `count`."""
    prefixes = []
    prefix = 1
    while prefix < count:
        prefixes.append(prefix)
        prefix = prefix + 1 if prefix < _EVERY_PREFIX else 2 * prefix
    return [*prefixes, count]


def _guess_from_earlier(scores: Columns, seed: int) -> Columns:
    """Return each of a view's scores as guessed from those before it. The first is guessed to be 0."""
    guesses = [np.zeros((len(scores), 1))]
    for start, end in itertools.pairwise(_prefixes(scores.shape[1])):
        guesses.append(_out_of_bag(scores[:, :start], scores[:, start:end], seed, _FEW_TREES))
    return np.hstack(guesses)


def _recovered(scores: Columns, z: Columns, first: int, seed: int) -> ByComponent:
    """Return the largest R² of any column of Z from the scores up to each one, on the rows from the `first` on."""
    z = _standardized(z)
    if z.shape[1] > _RECOVERED_COLUMNS:  # take those that go best with the scores, or with their sizes
        shapes = _standardized(np.hstack([scores, abs(scores)]))
        strengths = np.square(z.T @ shapes).sum(1)
        z = z[:, np.argsort(-strengths)[:_RECOVERED_COLUMNS]]
    shares = np.zeros(scores.shape[1])
    for prefix in _prefixes(len(shares)):
        guess = _out_of_bag(scores[:, :prefix], z, seed, _FEW_TREES)
        shares[prefix - 1] = _share(z[first:], guess[first:]).max()
    return np.maximum.accumulate(shares)


def _out_of_bag(predictors: Columns, targets: Columns, seed: int, trees: int = _TREES) -> Columns:
    """Return each row's targets, as guessed by the trees that did not see the row."""
    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    predictors = _standardized(predictors)
    guesses = []
    for block in np.array_split(targets, math.ceil(targets.shape[1] / _MOST_OUTPUTS), axis=1):
        forest = ExtraTreesRegressor(
            trees,
            min_samples_leaf=_LEAF_ROWS,
            max_features=int(np.clip(_SPLIT_WORK // block.shape[1], *_SPLIT_PREDICTORS)),
            bootstrap=True,
            max_samples=min(_BAG_SHARE, _BAG_ROWS / len(predictors)),
            oob_score=True,
            random_state=seed,
            n_jobs=-1 if trees * block.size > _THREADED_WORK else 1,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of few rows in a bag
            forest.fit(predictors, block)
        guesses.append(forest.oob_prediction_.reshape(block.shape))
    return np.hstack(guesses)


def _t_statistic(
    f: Columns,
    g: Columns,
    groups: Int[np.ndarray, " rows"] | None = None,
    margin: float | np.ndarray = 0.0,
    weights: Column | None = None,
) -> tuple[np.ndarray, int]:
    """Return t for the mean product of each pair of columns beyond a margin, and its degrees of freedom.

    This is the generalised covariance measure of Shah and Peters (2020). Rows of one group count as one.
    """
    f = _standardized(f).clip(-CLIP, CLIP)
    g = _standardized(g).clip(-CLIP, CLIP)
    products = (f - column_means(f, weights)) * (g - column_means(g, weights))
    products = weighted(products - margin, weights)
    if groups is not None:
        sums = np.zeros((groups.max() + 1, f.shape[1]))
        np.add.at(sums, groups, products)
        products = sums[np.unique(groups)]
    dof = len(products) - 1
    return products.mean(0) / nonzero(products.std(0)) * dof**0.5, max(dof, 1)
