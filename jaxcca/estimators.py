"""scikit-learn estimators. X is the first view, y the second, and Z is the metadata `given`."""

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
from jaxcca.data.schema import paired
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.fit import fit
from jaxcca.fitting.zoo import lookup

__all__ = ["DeepCCA", "LinearCCA"]

_ASKED = {"given": True}
_NO_ROUTING = "no score, since Z did not reach it; call sklearn.set_config(enable_metadata_routing=True)"
_PASSING = {
    "accept_sparse": "csr",
    "ensure_all_finite": "allow-nan",
}  # jaxcca judges NaN: it leaves out an empty column


class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """After `fit`, `fitted_` is the jaxcca result, and `correlations_` are its correlations."""

    __metadata_request__fit: ClassVar = _ASKED | {"sample_weight": None}
    __metadata_request__transform: ClassVar = _ASKED
    __metadata_request__predict: ClassVar = _ASKED
    __metadata_request__score: ClassVar = _ASKED

    def _recipe(self, partial: bool) -> tuple[Model, dict[str, Any]]:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, given: Any = None, sample_weight: Any = None) -> Self:
        """Fit the two views, as `jaxcca.fit` does."""
        self._y_columns = list(y.columns) if hasattr(y, "columns") else None
        if hasattr(X, "iloc"):
            _require_same_order(X, y, given)
        checks = {"multi_output": True, "y_numeric": True, "ensure_min_samples": 2}
        X, y = validate_data(self, *without_torch((X, y)), **checks, **_PASSING)
        model, options = self._recipe(given is not None)
        weights = None if sample_weight is None else np.asarray(without_torch(sample_weight))
        self.fitted_, self._flat = fit(model, (X, y), given, sample_weight=weights, **options), y.ndim == 1
        self.correlations_ = self.fitted_.correlations
        self._n_features_out = len(self.correlations_)
        return self

    def fit_transform(self, X: Any, y: Any = None, given: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, given, sample_weight).transform(X, given)

    def transform(self, X: Any, given: Any = None, raw: bool = False) -> np.ndarray:
        """X's scores. As in `Fitted.transform`, a partial model needs Z, unless they are to be `raw`."""
        X = self._rows(X, given)
        return self.fitted_.transform(X, 0, given, raw=raw)

    def predict(self, X: Any, given: Any = None) -> np.ndarray:
        X = self._rows(X, given)
        predicted = self.fitted_.predict(X, 0, given)
        return predicted[:, 0] if self._flat else predicted

    def score(self, X: Any, y: Any, given: Any = None, sample_weight: Any = None) -> float:
        """The mean correlation between the two views' scores.

        Under three rows have none, and get the mean product of their scores, whose variance in training was 1. So
        under `LeaveOneOut` the mean score is close to the pooled correlation, which `inference.cross_validate` gives.
        """
        X = self._rows(X, y, given)
        if given is None and self.fitted_.model.needs_given and _is_in_a_search():
            # A search takes any error for a score of NaN, and goes on. At a score that is no number, it stops.
            return _NO_ROUTING  # type: ignore[return-value]
        if hasattr(y, "columns") and self._y_columns not in (None, list(y.columns)):
            if missing := [name for name in self._y_columns if name not in y.columns]:
                raise InputError(f"y lacks the columns {missing[:5]} that it had in fit; pass the same ones")
            y = y[self._y_columns]
        y = y if sparse.issparse(y) else np.asarray(without_torch(y), float).reshape(len(y), -1)
        scores = self.fitted_.transform(X, 0, given), self.fitted_.transform(y, 1, given)
        if X.shape[0] < MIN_PAIRED:
            return float(np.mean(scores[0] * scores[1]))
        joint = np.cov(np.hstack(paired({"X": scores[0], "y": scores[1]})).T, aweights=sample_weight)
        spreads = np.sqrt(np.prod(np.split(joint.diagonal(), 2), axis=0))
        return float(np.mean(joint.diagonal(len(spreads)) / np.where(spreads > 0, spreads, 1)))

    def _rows(self, X: Any, *others: Any) -> np.ndarray:
        check_is_fitted(self)
        if hasattr(X, "iloc"):
            _require_same_order(X, *others)
        return validate_data(self, without_torch(X), reset=False, **_PASSING)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _is_in_a_search() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("sklearn.model_selection") for name in modules)


def _require_same_order(X: Any, *others: Any) -> None:
    """scikit-learn pairs rows by position, so frames whose indexes disagree are a mistake."""
    if any(hasattr(other, "iloc") and not other.index.equals(X.index) for other in others):
        raise InputError("the data frames' row indexes differ; align them first, as with y.loc[X.index]")


class LinearCCA(_Estimator):
    """CCA, or partial CCA if `fit` gets `given`.

    Args:
        n_components: At most the smaller rank.
        ridge: As in `CCA`.
        pca: As in `CCA`.
    """

    def __init__(self, n_components: int = 1, ridge: float | None = None, pca: float | None = None) -> None:
        self.n_components, self.ridge, self.pca = n_components, ridge, pca

    def _recipe(self, partial: bool) -> tuple[Model, dict[str, Any]]:
        cls: Any = lookup("pcca" if partial else "cca").cls
        return cls(self.n_components, self.ridge, pca=self.pca), {}


class DeepCCA(_Estimator):
    """A deep model.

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
        self.n_components, self.model, self.hidden, self.epochs = n_components, model, hidden, epochs
        self.batch_size, self.learning_rate, self.seed = batch_size, learning_rate, seed

    def _recipe(self, partial: bool) -> tuple[Model, dict[str, Any]]:
        entry: Any = lookup(self.model or ("dpcca" if partial else "dcca-noi"))
        if not issubclass(entry.cls, DeepModel):
            raise InputError(f"model={self.model!r} is solved in closed form; name a deep model, or use LinearCCA")
        options = {name: getattr(self, name) for name in ("epochs", "batch_size", "learning_rate", "seed")}
        return entry.cls(self.n_components, hidden=self.hidden, **entry.settings), options
