"""How the views depend on Z: a forward search over splines of its columns, of pairs, and of a few sums of them.

A network that is given fifty columns seldom finds the two that matter. This does, from a few thousand rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from jaxcca.transforms._splines import Factor, Spline, Terms, design

FEW_NUMBERS = 3  # columns of Z. With no more, the search covers nearly any smooth function of them
_MOST_NUMBERS, _MOST_LEVELS, _MOST_FUNCTIONS, _MOST_FEATURES = 256, 64, 600, 32
_INTERVALS = {1: (4, 8, 16, 32), 2: (2, 4, 8)}  # of the splines of one variable, and of a pair
_CHANCE = 1e-3  # that noise lets some term in


class _Variable(NamedTuple):
    """Z @ `weights`: a column of numbers, a label's indicators, or a sum whose weights were `fitted` to these rows."""

    weights: np.ndarray
    fitted: int = 0

    def factor(self, z: np.ndarray, intervals: int) -> Factor:
        x = z @ self.weights
        if x.shape[1] == 1:
            return Factor(self.weights, np.zeros(1), Spline.at_quantiles(x[:, 0], intervals))
        span = np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1)
        return Factor(self.weights / span, -x.min(0) / span)


def find_terms(z: np.ndarray, labels: Sequence[range], views: Sequence[np.ndarray]) -> Terms | None:
    """The map from Z to its columns that matter, and to the leading predictions of the views that it allows.

    `z` is standardised, and `labels` are the spans of its indicators. The views are on their principal axes.
    """
    indicators = {j for span in labels for j in span}
    numbers = [j for j in range(z.shape[1]) if j not in indicators and np.ptp(z[:, j])]
    if len(numbers) > _MOST_NUMBERS or 3 * z.shape[1] > len(z):
        return None
    eye, targets = np.eye(z.shape[1]), _targets(views)
    variables = [_Variable(eye[:, [j]]) for j in numbers]
    variables += [_Variable(eye[:, span]) for span in labels if 1 < len(span) <= _MOST_LEVELS]
    search = _Search(z, targets)
    if len(numbers) > 2:
        variables += [_Variable(eye[:, numbers] @ w[:, None], len(numbers)) for w in search.sums(z[:, numbers])]
    chosen, idle = search.run(variables), []
    if len(numbers) > FEW_NUMBERS:
        chosen = search.together(variables[: len(numbers)]) | chosen
        used = {numbers[v] for key in chosen for v in key if v < len(numbers)}
        slopes = np.square(z[:, numbers].T @ _orthonormal(targets)).sum(1) / z[:, numbers].var(0)
        bar = min(chdtri(targets.shape[1], _CHANCE / len(numbers)), slopes.max())
        idle = [j for j, slope in zip(numbers, slopes, strict=True) if slope < bar and j not in used]
    terms = [tuple(variables[v].factor(z, size) for v in key) for key, size in chosen.items()]
    # Slopes that are each too small to see may add up.
    terms += [(Factor(eye[:, idle], np.zeros(len(idle))),)] if idle else []
    if not terms:
        return None
    kept = tuple(sorted(set(range(z.shape[1])) - set(idle)))
    designs = [design(term, z) for term in terms]
    wide = np.hstack([x[:, : max(len(z) // 8, 1)] for x in views] + [targets[:, -len(views) :]])
    values = _leading_predictions(functions := np.hstack(designs), z[:, kept], wide)
    parts = np.split(values, np.cumsum([columns.shape[1] for columns in designs])[:-1])
    return Terms(kept, tuple(terms), tuple(parts), functions.mean(0) @ values)


def _targets(views: Sequence[np.ndarray]) -> np.ndarray:
    """Each view's main axes, what the views share, and last the size of each row, since Z may set the spread too."""
    x, y = (_orthonormal(view[:, : max(len(view) // 8, 1)]) for view in views)
    u, _, vt = np.linalg.svd(x.T @ y, full_matrices=False)
    shared = (x @ u + y @ vt.T)[:, :8] * (len(x) / 2) ** 0.5
    sizes = np.column_stack([np.log(np.square(view).mean(1) + 0.1) for view in views])
    targets = np.hstack([*(view[:, : min(16, max(len(view) // 16, 1))] for view in views), shared, sizes])
    return targets - targets.mean(0)


def _orthonormal(x: np.ndarray, beside: np.ndarray | None = None, least: float = 1e-3) -> np.ndarray:
    """A basis of the centred x, or of what the orthonormal columns `beside` leave of it."""
    x = x - x.mean(0) if beside is None else x - beside @ (beside.T @ x)
    return x @ _axes(x, least)


def _axes(x: np.ndarray, least: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(x.T @ x)
    return vectors[:, values > least] / np.sqrt(values[values > least])


def _with_constant(z: np.ndarray) -> np.ndarray:
    return np.column_stack([np.full(len(z), len(z) ** -0.5), _orthonormal(z)])


class _Search:
    """`basis` spans Z and the terms so far. `rest` is what that leaves of the targets, with unit covariance."""

    def __init__(self, z: np.ndarray, targets: np.ndarray) -> None:
        self.z, self.targets = z, targets
        self._extend(_with_constant(z))

    def _extend(self, basis: np.ndarray) -> None:
        self.basis, scale = basis, max(len(basis) - basis.shape[1], 1) ** 0.5
        clipped = (scale * _orthonormal(self.targets, basis)).clip(-3, 3)  # or an outlier would pick the terms
        self.rest = scale * _orthonormal(clipped, basis)

    def sums(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Weights on which the targets slope most, and bend most (principal Hessian directions; Li 1992)."""
        axes = _axes(centred := numbers.clip(-4, 4) - numbers.clip(-4, 4).mean(0), 1e-3)
        white = centred @ axes
        directions = list(np.linalg.svd(white.T @ self.targets, full_matrices=False)[0].T[:2])
        bends = np.array([(white * column[:, None]).T @ white for column in self.rest.T])
        for _ in range(2 if len(bends) else 0):
            weights = np.linalg.eigh((bends @ bends).sum(0))[1][:, -1]
            for _ in range(5):
                values, vectors = np.linalg.eigh(np.tensordot(bends @ weights @ weights, bends, 1))
                weights = vectors[:, np.abs(values).argmax()]
            directions.append(weights)
            others = np.eye(len(weights)) - np.outer(weights, weights)
            bends = others @ bends @ others
        return [axes @ weights for weights in directions]

    def run(self, variables: list[_Variable]) -> dict[tuple[int, ...], int]:
        """The number of intervals for each variable or pair that was chosen."""
        chosen: dict[tuple[int, ...], int] = {}

        def gain(key: tuple[int, ...], size: int) -> tuple[float, np.ndarray]:
            """How far a term's χ² is above that of noise, and the functions that it adds."""
            new = _orthonormal(design(tuple(variables[v].factor(self.z, size) for v in key), self.z), self.basis)
            if size <= chosen.get(key, 0) or not (dof := new.shape[1] * self.rest.shape[1]) or not self._has_room(new):
                return 0, new
            bar = 1.1 * chdtri(dof, _CHANCE / len(variables) ** len(key))
            bar += 6 * sum(variables[v].fitted for v in key if (v,) not in chosen)
            return (np.square(new.T @ self.rest).sum() - bar) / dof**0.5, new

        for _ in range(8 if variables and self.rest.size else 0):
            keys = dict.fromkeys([*chosen, *self._likely(variables)])
            tries = [(key, size) for key in keys for size in _INTERVALS[len(key)] if size > chosen.get(key, 0)]
            ranked, before = sorted(((gain(*term)[0], term) for term in tries), reverse=True), dict(chosen)
            for key, size in (term for first, term in ranked if first > 0):
                still, new = gain(key, size)
                if still > 0:
                    chosen[key] = size
                    self._extend(np.hstack([self.basis, new]))
            if chosen == before:
                break
        return chosen

    def together(self, variables: list[_Variable]) -> dict[tuple[int, ...], int]:
        """A coarse spline of every variable, if their curves are too slight to be chosen alone but add up."""
        for size in (5, 2):
            new = _orthonormal(np.hstack([v.factor(self.z, size)(self.z) for v in variables]), self.basis)
            if self._has_room(new) and new.size and self.rest.size:
                rows = len(new) - self.basis.shape[1]
                if np.linalg.norm(new.T @ self.rest, 2) / rows**0.5 > _noise(new.shape[1], self.rest.shape[1], rows):
                    return {(v,): size for v in range(len(variables))}
        return {}

    def _has_room(self, new: np.ndarray) -> bool:
        return self.basis.shape[1] + new.shape[1] <= min(len(new) / 2, _MOST_FUNCTIONS + self.z.shape[1])

    def _likely(self, variables: list[_Variable]) -> list[tuple[int, ...]]:
        """The variables and the pairs that a rough χ² ranks first. It takes a few products for all of them."""

        def functions(size: int) -> tuple[np.ndarray, np.ndarray]:
            parts = [_orthonormal(v.factor(self.z, size)(self.z)).astype(np.float32) for v in variables]
            owners = np.repeat(np.eye(len(parts), dtype=np.float32), [part.shape[1] for part in parts], axis=0)
            return np.hstack(parts), owners

        def excess(squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
            return (squares - counts * rest.shape[1]) / np.sqrt(np.maximum(counts, 1))

        (x, owners), rest = functions(16), self.rest.astype(np.float32)
        alone = excess(np.square(x.T @ rest).sum(1) @ owners, owners.sum(0))
        x, owners = functions(3)
        squares = sum(np.square((x * column[:, None]).T @ x) for column in rest.T) / ((x * x).T @ (x * x) + 1e-9)
        paired = excess(owners.T @ squares @ owners, np.outer(owners.sum(0), owners.sum(0)))
        pairs = np.transpose(upper := np.triu_indices(len(variables), 1))[np.argsort(-paired[upper])[:6]]
        return [*((int(v),) for v in np.argsort(-alone)[:10]), *map(tuple, pairs.tolist())]


def _leading_predictions(functions: np.ndarray, z: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Weights on the functions: their canonical variates with the targets, given z, that stand above noise."""
    basis = _with_constant(z)
    rest = functions - basis @ (basis.T @ functions)
    values, vectors = np.linalg.eigh(rest.T @ rest)
    # The ridge is worth half a row. It tames a function that few rows reach, and a new row may.
    root, white = vectors / np.sqrt(values.clip(0) + 0.5), _orthonormal(targets, basis)
    u, rho, _ = np.linalg.svd((rest @ root).T @ white, full_matrices=False)
    count = (rho > _noise((values > 0.5).sum(), white.shape[1], len(z) - basis.shape[1])).sum()
    weights = root @ u[:, : min(count, _MOST_FEATURES)]
    spread = (functions @ weights).std(0)
    return weights / np.where(spread > 1e-12, spread, 1)


def _noise(p: int, q: int, rows: int) -> float:
    """A little over the largest canonical correlation of p and q columns of noise: the edge of Wachter's law."""
    a, b = (min(size / max(rows, 1), 0.5) for size in (p, q))
    return 1.05 * ((a * (1 - b)) ** 0.5 + (b * (1 - a)) ** 0.5)
