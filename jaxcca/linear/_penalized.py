"""What CCA, PLS, their sparse forms and their forms for many views have in common."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
from flax import struct

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, Within, brief, require_choice, require_count, require_range
from jaxcca._core.model import M, Traits, settings, static
from jaxcca._core.types import Pair
from jaxcca.data.schema import is_pandas
from jaxcca.linear._base import LinearModel, Solution

_PENALTIES = ("ridge", "pca", "bound", "keep")


class Penalty(struct.PyTreeNode):
    """A model's regularisation as an array with a row for each view, so that one compiled program serves a grid."""

    ridge: Any
    pca: Any  # the most principal components, or under 1 their share of the variance
    limit: Any  # of the L1 norm of unit weights
    keep: Any  # views × components; 0 keeps every column
    most: int = static()  # the largest `keep`

    @staticmethod
    def stack(each: Sequence["Penalty"]) -> "Penalty":
        most = max(own.most for own in each)
        return jax.tree.map(lambda *parts: np.stack(parts), *(own.replace(most=most) for own in each))


class PenalizedModel(LinearModel):
    """Its solution for dense views can be traced, so `inference` refits it to many draws of the rows at once."""

    partial: bool | None = static(default=None, kw_only=True)
    splines: tuple[str | int, ...] | None = static(default=None, kw_only=True)
    terms: str | None = static(default=None, kw_only=True)
    spline_dof: Annotated[int, Within(1, 101)] = static(default=5, kw_only=True)
    tuned: tuple[Any, ...] | None = static(default=None, kw_only=True, repr=False, compare=False)

    selects: ClassVar[bool] = False  # it sets weights to zero

    def components(self, rows: Rows, penalty: Penalty) -> Solution:
        """Of whole, dense views. It takes its regularisation from `penalty`, and checks nothing."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        if isinstance(design := vars(self).get("design"), np.ndarray | jax.Array) or is_pandas(design):
            object.__setattr__(self, "design", np.asarray(design).tolist())
        super().__post_init__()
        if self.partial:
            object.__setattr__(self, "needs_given", True)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(reads_labels=True, given_as=None if self.partial is False else "confound")

    def validate(self) -> None:
        super().validate()
        require_choice("partial", self.partial, (None, True) if type(self).needs_given else (None, True, False))
        for value in self._values("ridge"):
            require_range("ridge", value, 0)
        for value in self._values("bound"):
            require_range("bound", value, 0, 1 + 1e-12)
        for value in self._values("pca"):
            if not (isinstance(value, float) and 0 < value < 1):
                require_count("pca", value)
        for value in self._values("keep"):
            for count in value if isinstance(value, tuple) and value else [value]:
                require_count("keep", count)
        if self._values("keep") and settings(self)["bound"] != settings(type(self)(1))["bound"]:
            raise InputError("bound and keep both say how many columns stay; set one of them")

    def _each(self, name: str, n_views: int, default: Any) -> list[Any]:
        """A setting's value for each view."""
        value = settings(self).get(name)
        if isinstance(value, tuple) and len(value) != n_views:
            raise InputError(f"{name}={value} is not valid; give one number, or one for each of the {n_views} views")
        return [default if own is None else own for own in (value if isinstance(value, tuple) else [value] * n_views)]

    def penalty(self, widths: Sequence[int]) -> Penalty:
        count, each = len(widths), self._each
        keep = np.zeros((count, self.n_components), np.int32)
        for row, own, width in zip(keep, each("keep", count, 0), widths, strict=True):
            counts = np.atleast_1d(own).clip(max=width)  # the last serves any later components
            row[:] = counts[np.arange(len(row)).clip(max=len(counts) - 1)] % width
        bounds = [1.0] * count if self._values("keep") else each("bound", count, 1.0)
        ridge = each("ridge", count, 0.0 if "ridge" in settings(self) else np.inf)
        limit = np.maximum(1, np.multiply(bounds, np.sqrt(widths)))
        return Penalty(
            np.array(ridge, float), np.array(each("pca", count, np.inf), float), limit, keep, int(keep.max())
        )

    def links(self, n_views: int) -> tuple[tuple[float, ...], ...]:
        """How much each pair of views counts."""
        if (design := settings(self).get("design")) is None:
            return tuple(tuple(float(i != j) for j in range(n_views)) for i in range(n_views))
        try:
            matrix = np.array(design, float).reshape(n_views, n_views) * (1 - np.eye(n_views))
        except (TypeError, ValueError):
            matrix = np.array(np.nan)
        if not (np.isfinite(matrix).all() and (matrix == matrix.T).all() and matrix.min() >= 0):
            raise InputError(
                f"design={brief(design)} is not valid; give a symmetric {n_views} × {n_views} matrix of numbers of 0 "
                "or more, with a row for each view"
            )
        if not (reached := np.linalg.matrix_power(np.eye(n_views) + (matrix > 0), n_views)[0]).all():
            raise InputError(f"design does not connect view {reached.argmin()} to view 0; link it, or fit them apart")
        return tuple(map(tuple, (matrix / matrix.max()).tolist()))

    def pairs(self, n_views: int) -> list[Pair]:
        pairs = super().pairs(n_views)
        for name in _PENALTIES:
            self._each(name, n_views, None)
        links = self.links(n_views)
        return [(i, j) for i, j in pairs if links[i][j]]

    def _values(self, name: str) -> list[Any]:
        value = settings(self).get(name)
        return [entry for entry in (value if isinstance(value, tuple) else [value]) if entry is not None]


def for_given(model: M, has_given: bool) -> M:
    """With `partial` filled in, for a model that can do with or without a Z."""
    is_open = isinstance(model, PenalizedModel) and model.partial is None and not model.needs_given
    return model.replace(partial=True) if has_given and is_open and model.traits.given_as else model


def for_labels(model: M, are_labels: Sequence[bool]) -> M:
    """With DIABLO's design if none was given, for a sparse model of three views or more of which some are labels."""
    is_open = isinstance(model, PenalizedModel) and model.selects and settings(model).get("design", ()) is None
    if not is_open or len(are_labels) < 3 or not any(are_labels):
        return model
    links = np.where(np.logical_or.outer(are_labels, are_labels), 1, 0.1) * (1 - np.eye(len(are_labels)))
    return model.replace(design=links)


def candidates(model: PenalizedModel) -> list[PenalizedModel]:
    """The models that tuning chose this one from, and this one first."""
    tried = [model.replace(**dict(values)) for values in model.tuned or ()]
    return [model, *(other for other in tried if other != model)] if model in tried else [model]


def chosen_from(model: M, grid: Sequence[dict[str, Any]]) -> M:
    """With a record of these settings, and of any that it was chosen from before, if the model keeps one."""
    if not isinstance(model, PenalizedModel):
        return model
    tried = [*map(dict, model.tuned or ()), *grid]
    names = [name for name in (*_PENALTIES, "design", "scheme") if any(name in values for values in tried)]
    each = [settings(model.replace(**{name: values[name] for name in names if name in values})) for values in tried]
    rows = dict.fromkeys(tuple((name, _plain(values[name])) for name in names) for values in each)
    return model.replace(tuned=tuple(rows) if len(rows) > 1 else None)


def unpenalized(model: PenalizedModel) -> PenalizedModel:
    """What `components` reads. Models that are equal in that share a compiled program."""
    return model.replace(tuned=None, **{name: None for name in _PENALTIES if name in settings(model)})


def _plain(value: Any) -> Any:
    """A NumPy or JAX number as Python's, which can be hashed."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) else value
