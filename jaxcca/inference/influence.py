"""How much a correlation owes to each unit of rows: its standard error, and the few rows that it may rest on."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from jaxcca._core.batch import Rows
from jaxcca._core.types import Pair
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.folds import Held
from jaxcca.stats.bases import indicators
from jaxcca.stats.sums import correlation, nonzero, standardizer

_FEW_ROWS = 5
_CHANCE = 0.001  # that some row of normal scores counts as outlying
_FALL = 0.1  # in a correlation, that is worth telling of


def fisher(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(correlations, -1 + 1e-12, 1 - 1e-12))


def reach(scores: Rows, pairs: Sequence[Pair], dependence: Dependence, level: float = 0.95) -> np.ndarray:
    """Return how far each correlation's interval reaches on Fisher's scale, by leaving out one unit at a time.

    That holds for any weights, tails and groups. The reach is never less than that of independent, normal rows.
    """
    members = indicators(dependence.units).T
    count = members.shape[0]

    def without_each(component: int) -> np.ndarray:
        sums = []
        for i, j in pairs:
            f, g, weights = scores.views[i][:, component], scores.views[j][:, component], scores.pair_weights(i, j)
            terms = np.column_stack([np.ones(len(f)), f, g, f * f, g * g, f * g])
            sums.append(members @ (terms if weights is None else terms * weights[:, None]))
        by_unit = np.stack(sums, 1)[..., None]
        return fisher(Held(by_unit.sum(0) - by_unit, None, None).correlations()[:, 0])

    variance = np.array([(count - 1) * without_each(k).var() for k in range(scores.views[0].shape[1])])
    return special.stdtrit(dependence.dof, (1 + level) / 2) * np.sqrt(np.maximum(variance, 1 / max(scores.size - 3, 1)))


def influential_rows(f: np.ndarray, g: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, float]:
    """Return the few rows that make the correlation of two scores, and the correlation without them.

    There are none unless they lie farther out than normal rows would, and the correlation falls far without them.
    """
    weights = np.ones(len(f)) if weights is None else weights / weights[weights > 0].mean()
    pair = standardizer(np.c_[f, g], weights)(np.c_[f, g])
    products = pair.prod(1) * weights
    suspects = np.argsort(-products)[: min(_FEW_ROWS, len(f) // 8)]
    others = np.delete(pair, suspects, 0)
    distances = abs(pair[suspects] - others.mean(0)) / nonzero(others.std(0))
    limit = -special.stdtrit(max(len(others) - 1, 1), _CHANCE / len(f))
    rows = np.sort(suspects[(distances > limit).all(1)])
    rest = np.delete(np.arange(len(f)), rows)
    whole, without = (correlation(pair[own, :1], pair[own, 1:], weights[own])[0] for own in (slice(None), rest))
    return rows if whole - without > _FALL else rows[:0], float(without)
