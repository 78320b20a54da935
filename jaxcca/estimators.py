"""scikit-learn estimators that call `jaxcca.fit`, for pipelines and searches.

X is the first view, y is the second, and Z is the metadata `given`.
"""

import traceback
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxcca._core.arrays import without_torch
from jaxcca._core.batch import MIN_PAIRED
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model
from jaxcca._core.types import Matrix
from jaxcca.data.inputs import paired
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.fit import fit
from jaxcca.fitting.zoo import lookup
from jaxcca.stats.covariances import nonzero

__all__ = ["DeepCCA", "LinearCCA"]

_ASKS_FOR_Z = {"given": True}
_NO_ROUTING = "no score, since Z did not reach it; call sklearn.set_config(enable_metadata_routing=True)"
# NaN passes scikit-learn's checks, since jaxcca judges it: an empty column is left out, and other gaps are refused.
_CHECKS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}


class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What both estimators do. After `fit`, `fitted_` is jaxcca's result, and `correlations_` are its correlations."""

    __metadata_request__fit: ClassVar = _ASKS_FOR_Z | {"sample_weight": None}
    __metadata_request__transform: ClassVar = _ASKS_FOR_Z
    __metadata_request__predict: ClassVar = _ASKS_FOR_Z
    __metadata_request__score: ClassVar = _ASKS_FOR_Z

    def _model_and_options(self, is_partial: bool) -> tuple[Model, dict[str, Any]]:
        """Return the model that these parameters stand for, and the options of `jaxcca.fit`."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, given: Any = None, sample_weight: Any = None) -> Self:
        """Fit the two views, as `jaxcca.fit` does."""
        self._y_columns = list(y.columns) if hasattr(y, "columns") else None
        _require_same_order(X, y, given)
        X, y = without_torch((X, y))
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=2, **_CHECKS)
        model, options = self._model_and_options(given is not None)
        weights = None if sample_weight is None else np.asarray(without_torch(sample_weight))
        self.fitted_ = fit(model, (X, y), given, sample_weight=weights, **options)
        self.correlations_ = self.fitted_.correlations
        self._y_is_flat = y.ndim == 1
        self._n_features_out = len(self.correlations_)
        return self

    def fit_transform(self, X: Any, y: Any = None, given: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit the two views, and return X's scores."""
        return self.fit(X, y, given, sample_weight).transform(X, given)

    def transform(self, X: Any, given: Any = None, raw: bool = False) -> np.ndarray:
        """Return X's scores. As in `Fitted.transform`, a partial model needs Z, unless they are to be `raw`."""
        X = self._read_new_rows(X, given)
        return self.fitted_.transform(X, 0, given, raw=raw)

    def predict(self, X: Any, given: Any = None) -> np.ndarray:
        """Return the prediction of y from X, with as many dimensions as y had in `fit`."""
        X = self._read_new_rows(X, given)
        predicted = self.fitted_.predict(X, 0, given)
        return predicted[:, 0] if self._y_is_flat else predicted

    def score(self, X: Any, y: Any, given: Any = None, sample_weight: Any = None) -> float:
        """Return the mean correlation between the two views' scores.

        Under three rows have none, and get the mean product of their scores, whose variance in training was 1. So
        under `LeaveOneOut` the mean score is close to the pooled correlation, which `inference.cross_validate` gives.
        """
        X = self._read_new_rows(X, y, given)
        if given is None and self.fitted_.model.needs_given and _is_in_a_search():
            # A search takes any error for a score of NaN, and goes on. At a score that is no number, it stops.
            return _NO_ROUTING  # type: ignore[return-value]
        y = self._read_new_y(y)
        f = self.fitted_.transform(X, 0, given)
        g = self.fitted_.transform(y, 1, given)
        if X.shape[0] < MIN_PAIRED:
            return float(np.mean(f * g))
        covariance = np.cov(np.hstack(paired({"X": f, "y": g})).T, aweights=sample_weight)
        of_f, of_g = np.split(covariance.diagonal(), 2)
        return float(np.mean(covariance.diagonal(len(of_f)) / nonzero(np.sqrt(of_f * of_g))))

    def _read_new_rows(self, X: Any, *others: Any) -> Matrix:
        """Return X as a matrix, once it is checked against the fit and against the `others` that go with it."""
        check_is_fitted(self)
        _require_same_order(X, *others)
        return validate_data(self, without_torch(X), reset=False, **_CHECKS)

    def _read_new_y(self, y: Any) -> Matrix:
        """Return y as a matrix. A frame's columns are put in the order that they had in `fit`."""
        if hasattr(y, "columns") and self._y_columns not in (None, list(y.columns)):
            missing = [name for name in self._y_columns if name not in y.columns]
            if missing:
                raise InputError(f"y lacks the columns {missing[:5]} that it had in fit; pass the same ones")
            y = y[self._y_columns]
        if sparse.issparse(y):
            return y
        return np.asarray(without_torch(y), float).reshape(len(y), -1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _is_in_a_search() -> bool:
    """Say whether this was called, however indirectly, by scikit-learn's cross-validation or one of its searches."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("sklearn.model_selection") for name in modules)


def _require_same_order(X: Any, *others: Any) -> None:
    """Refuse frames whose indexes disagree, since scikit-learn pairs rows by position."""
    if hasattr(X, "iloc") and any(hasattr(other, "iloc") and not other.index.equals(X.index) for other in others):
        raise InputError("the data frames' row indexes differ; align them first, as with y.loc[X.index]")


class LinearCCA(_Estimator):
    """CCA, or partial CCA if `fit` gets `given`.

    Args:
        n_components: At most the smaller rank.
        ridge: As in `CCA`.
        pca: As in `CCA`.
    """

    def __init__(self, n_components: int = 1, ridge: float | None = None, pca: float | None = None) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.pca = pca

    def _model_and_options(self, is_partial: bool) -> tuple[Model, dict[str, Any]]:
        cls: Any = lookup("pcca" if is_partial else "cca").cls
        return cls(self.n_components, self.ridge, pca=self.pca), {}


class DeepCCA(_Estimator):
    """A deep model, which is partial if `fit` gets `given`.

    Args:
        n_components: The width of each encoder's output.
        model: Its name in `jaxcca models`: by default "dcca-noi", or "dpcca" if `fit` gets `given`.
        hidden: The widths of each MLP.
        epochs: As in `jaxcca.fit`.
        batch_size: As in `jaxcca.fit`.
        learning_rate: As in `jaxcca.fit`.
        seed: As in `jaxcca.fit`.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        model: str | None = None,
        hidden: tuple[int, ...] | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        seed: int = 0,
    ) -> None:
        self.n_components = n_components
        self.model = model
        self.hidden = hidden
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def _model_and_options(self, is_partial: bool) -> tuple[Model, dict[str, Any]]:
        """Return the model that the parameters describe, and the keyword arguments for `fit`."""
        default = "dpcca" if is_partial else "dcca-noi"
        entry: Any = lookup(default if self.model is None else self.model)
        if not issubclass(entry.cls, DeepModel):
            raise InputError(f"model={self.model!r} is solved in closed form; name a deep model, or use LinearCCA")
        options = {name: getattr(self, name) for name in ("epochs", "batch_size", "learning_rate", "seed")}
        return entry.cls(self.n_components, hidden=self.hidden, **entry.settings), options
