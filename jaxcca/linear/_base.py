"""The classes that linear models build on, and the record of their tuning.

`LinearModel` is all that `fit` needs. A `JointModel` can also fit a stream in one pass. A `PenalizedModel` has a
solution that can be traced, so that `inference` can refit it to many draws of the rows at once.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
from flax import struct
from jaxtyping import Float, Int

from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, Within, brief, require_choice, require_count, require_range
from jaxcca._core.model import M, Model, Traits, settings, static
from jaxcca._core.types import Pair
from jaxcca.data.tables.forms import is_pandas
from jaxcca.linear._joint import Joint
from jaxcca.linear._solution import Links, Solution
from jaxcca.transforms.transform import Transform

_PENALTIES = ("ridge", "pca", "bound", "keep")  # the settings that a `Penalty` holds
_TUNABLE = (*_PENALTIES, "design", "scheme")
_DIABLO_LINK = 0.1  # between two views that are not labels (Singh et al. 2019)
_LARGEST_BOUND = 1 + 1e-12  # the range leaves out its upper end, and 1 is allowed


class LinearModel(Model):
    """A model that is linear in its views, or in what its transforms make of them."""

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        """Return the map that each view goes through before `solve` sees it."""
        return (Transform(),) * len(rows.views)

    def inliers(self, rows: Batch) -> np.ndarray | None:
        """Return a mask of the transformed rows to fit, or None if the model keeps them all."""
        return None

    def solve(self, rows: Batch) -> Solution:
        """Fit the transformed rows, which may be on a device. The solution is on the host."""
        raise NotImplementedError


class JointModel(LinearModel):
    """A model that needs only the joint covariance of dense views, and so can fit a stream in one pass."""

    def solve_joint(self, joint: Joint) -> Solution:
        """Do as `solve` does, from the joint covariance."""
        raise NotImplementedError


class Penalty(struct.PyTreeNode):
    """A model's regularisation as arrays, so that one compiled program serves a grid of settings.

    Attributes:
        ridge: Each view's ridge. It is infinite for a model that has no such setting.
        pca: The most principal components of each view, or under 1 their share of the variance.
        limit: The largest L1 norm of weights of length 1.
        keep: How many columns each component selects; 0 keeps them all.
        most: The largest `keep`.
    """

    ridge: Float[np.ndarray, " views"]
    pca: Float[np.ndarray, " views"]
    limit: Float[np.ndarray, " views"]
    keep: Int[np.ndarray, "views components"]
    most: int = static()

    @staticmethod
    def stack(penalties: Sequence["Penalty"]) -> "Penalty":
        """Return the penalties as one, with a new first axis."""
        most = max(penalty.most for penalty in penalties)
        alike = [penalty.replace(most=most) for penalty in penalties]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *alike)


class PenalizedModel(LinearModel):
    """What CCA, PLS, their sparse forms and their forms for many views have in common.

    A subclass declares whichever of the settings `ridge`, `pca`, `bound`, `keep` and `design` it has.
    """

    partial: bool | None = static(default=None, kw_only=True)
    splines: tuple[str | int, ...] | None = static(default=None, kw_only=True)
    terms: str | None = static(default=None, kw_only=True)
    spline_dof: Annotated[int, Within(1, 101)] = static(default=5, kw_only=True)
    tuned: tuple[Any, ...] | None = static(default=None, kw_only=True, repr=False, compare=False)

    selects: ClassVar[bool] = False  # whether it sets weights to zero

    def components(self, rows: Batch, penalty: Penalty) -> Solution:
        """Solve dense views under `penalty`, in place of the model's own. It can be traced, and checks nothing."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        design = vars(self).get("design")
        if isinstance(design, np.ndarray | jax.Array) or is_pandas(design):
            object.__setattr__(self, "design", np.asarray(design).tolist())
        super().__post_init__()
        if self.partial:
            object.__setattr__(self, "needs_given", True)

    @property
    def traits(self) -> Traits:
        given_as = None if self.partial is False else "confound"
        return super().traits._replace(strings_as="labels", given_as=given_as)  # type: ignore[arg-type]

    def validate(self) -> None:
        super().validate()
        choices = (None, True) if type(self).needs_given else (None, True, False)
        require_choice("partial", self.partial, choices)
        for ridge in self._stated("ridge"):
            require_range("ridge", ridge, 0)
        for bound in self._stated("bound"):
            require_range("bound", bound, 0, _LARGEST_BOUND)
        for pca in self._stated("pca"):
            is_share = isinstance(pca, float) and 0 < pca < 1
            if not is_share:
                require_count("pca", pca)
        for keep in self._stated("keep"):
            counts = keep if isinstance(keep, tuple) and keep else [keep]
            for count in counts:
                require_count("keep", count)
        if self._stated("keep"):
            default_bound = settings(type(self)(1))["bound"]
            if settings(self)["bound"] != default_bound:
                raise InputError("bound and keep both say how many columns stay; set one of them")

    def pairs(self, n_views: int) -> list[Pair]:
        """Return the pairs of views that the design links, once each penalty is seen to suit that many views."""
        pairs = super().pairs(n_views)
        for name in _PENALTIES:
            self._for_each_view(name, n_views, None)  # which raises if there is a wrong number of values
        links = self.links(n_views)
        return [(i, j) for i, j in pairs if links[i][j]]

    def links(self, n_views: int) -> Links:
        """Return how much each pair of views counts, from the `design` if there is one."""
        matrix = 1 - np.eye(n_views)
        design = settings(self).get("design")
        if design is not None:
            matrix = _design_matrix(design, n_views)
            matrix /= matrix.max()
        return tuple(map(tuple, matrix.tolist()))

    def penalty(self, widths: Sequence[int]) -> Penalty:
        """Return the model's regularisation, for views with these numbers of columns."""
        n_views = len(widths)
        keep = np.zeros((n_views, self.n_components), np.int32)
        for view, stated in enumerate(self._for_each_view("keep", n_views, 0)):
            counts = np.atleast_1d(stated)
            counts = counts.take(np.arange(self.n_components), mode="clip")  # the last serves any later components
            keep[view] = np.where(counts < widths[view], counts, 0)
        bounds = np.ones(n_views)
        if not self._stated("keep"):
            bounds[:] = self._for_each_view("bound", n_views, 1.0)
        return Penalty(
            ridge=np.array(self.ridges(n_views, default=0.0), float),
            pca=np.array(self._for_each_view("pca", n_views, np.inf), float),
            limit=np.maximum(1, bounds * np.sqrt(widths)),
            keep=keep,
            most=int(keep.max()),
        )

    def ridges(self, n_views: int, default: float | None = None) -> list[Any]:
        """Return each view's ridge, or `default` where that is left open. A model with no such setting has infinity."""
        if "ridge" not in settings(self):
            return [np.inf] * n_views
        return self._for_each_view("ridge", n_views, default)

    def _for_each_view(self, name: str, n_views: int, default: Any) -> list[Any]:
        """Return a setting's value for each view, with `default` in place of None."""
        values = settings(self).get(name)
        if not isinstance(values, tuple):
            values = (values,) * n_views
        if len(values) != n_views:
            raise InputError(f"{name}={values} is not valid; give one number, or one for each of the {n_views} views")
        return [default if value is None else value for value in values]

    def _stated(self, name: str) -> list[Any]:
        """Return the values of a setting that are not None."""
        values = settings(self).get(name)
        if not isinstance(values, tuple):
            values = (values,)
        return [value for value in values if value is not None]


def _design_matrix(design: Any, n_views: int) -> np.ndarray:
    """Return a user's design with 0 on its diagonal, or raise `InputError` if it is not valid."""
    try:
        matrix = np.array(design, float).reshape(n_views, n_views) * (1 - np.eye(n_views))
        is_valid = np.isfinite(matrix).all() and (matrix == matrix.T).all() and matrix.min() >= 0
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise InputError(
            f"design={brief(design)} is not valid; give a symmetric {n_views} × {n_views} matrix of numbers of 0 "
            "or more, with a row for each view"
        )
    paths_from_first = np.linalg.matrix_power(np.eye(n_views) + (matrix > 0), n_views)[0]
    if not paths_from_first.all():
        raise InputError(
            f"design does not connect view {paths_from_first.argmin()} to view 0; link it, or fit them apart"
        )
    return matrix


def for_given(model: M, has_given: bool) -> M:
    """Return the model with `partial` set, if there is a Z and the user left it open whether to remove that."""
    is_open = isinstance(model, PenalizedModel) and model.partial is None and not model.needs_given
    if has_given and is_open and model.traits.given_as:
        return model.replace(partial=True)
    return model


def for_labels(model: M, are_labels: Sequence[bool]) -> M:
    """Return a sparse model of three views or more with DIABLO's design, if some are labels and it has no design."""
    is_open = isinstance(model, PenalizedModel) and model.selects and settings(model).get("design", ()) is None
    if not is_open or len(are_labels) < 3 or not any(are_labels):
        return model
    design = np.where(np.logical_or.outer(are_labels, are_labels), 1, _DIABLO_LINK)
    np.fill_diagonal(design, 0)
    return model.replace(design=design)


def candidates(model: PenalizedModel) -> list[PenalizedModel]:
    """Return this model, and then the others that tuning chose it from."""
    tried = [model.replace(**dict(values)) for values in model.tuned or ()]
    if model not in tried:  # it was changed after the tuning
        return [model]
    return [model, *(other for other in tried if other != model)]


def chosen_from(model: M, grid: Sequence[dict[str, Any]]) -> M:
    """Return the model with these settings added to its record of what it was chosen from, if it keeps one."""
    if not isinstance(model, PenalizedModel):
        return model
    tried = [*map(dict, model.tuned or ()), *grid]
    names = [name for name in _TUNABLE if any(name in values for values in tried)]
    records = []
    for values in tried:
        candidate = settings(model.replace(**{name: values[name] for name in names if name in values}))
        records.append(tuple((name, _hashable(candidate[name])) for name in names))
    distinct = tuple(dict.fromkeys(records))
    return model.replace(tuned=distinct if len(distinct) > 1 else None)


def unpenalized(model: PenalizedModel) -> PenalizedModel:
    """Return the model without the settings that a `Penalty` holds. Models that are then equal share a program."""
    return model.replace(tuned=None, **{name: None for name in _PENALTIES if name in settings(model)})


def _hashable(value: Any) -> Any:
    """Return a setting with Python's numbers in place of NumPy's or JAX's."""
    if isinstance(value, tuple):
        return tuple(map(_hashable, value))
    return value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) else value
