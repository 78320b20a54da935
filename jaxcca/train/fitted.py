"""A fitted model, and what it does with new rows."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxcca.affine import dense
from jaxcca.data.views import Schema, paired
from jaxcca.errors import InputError, require_choice
from jaxcca.front import Front
from jaxcca.protocol import DeepModel, Model, Params
from jaxcca.retrieval import Method, component_weights
from jaxcca.train.head import Head, encode

if TYPE_CHECKING:
    from jaxcca.train.summary import Summary


class History(NamedTuple):
    """`loss[e]` is the mean loss of epoch e + 1. `score[e]` is the validation score after e epochs.

    `score` is empty without validation. The fitted model has the parameters of `best_epoch`.
    """

    loss: tuple[float, ...] = ()
    score: tuple[float, ...] = ()
    best_epoch: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """What `fit` returns.

    `correlations` are those of the scores on the training rows, given Z for a partial model, in
    descending order. `ranks` are those of what the linear stage saw, or None if it was sparse.
    `history` is None for a model in closed form, and so is `params` unless it has some.
    Fields that start with _ are private.
    """

    model: Model
    correlations: np.ndarray
    ranks: tuple[int, ...] | None
    params: Params | None
    history: History | None
    # One entry for each view; the first two have another, last, for Z.
    _schemas: tuple[Schema, ...]
    _fronts: tuple[Front | None, ...]
    _heads: tuple[Head, ...]
    _structure: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def transform(self, x: Any, view: int = 0, given: Any = None) -> np.ndarray:
        """The canonical scores of one view's rows. With `given`, less the part that Z explains."""
        scores, features, lone = self._scores(x, view, given)
        if features is not None and (explained := self._heads[view].explained):
            scores = scores - explained(features, np.float64)
        return _result(scores, np.float32, lone)

    def predict(self, x: Any, view: int = 0, given: Any = None, *, to: int | None = None) -> np.ndarray:
        """The conditional mean of the other view, or view `to`: its regression on these scores, and on Z if given."""
        scores, features, lone = self._scores(x, view, given)
        others = [other for other in range(self.n_views) if other != view]
        require_choice("to", to := others[0] if to is None and len(others) == 1 else to, others)
        assert to is not None
        if self._schemas[to].is_tokens:
            raise InputError(f"view {to} is a sequence of words, which has no mean; retrieve with embed instead")
        head = self._heads[view]
        if features is not None and head.other_given is not None:
            both = (np if isinstance(scores, np.ndarray) else jnp).hstack([scores, features])
            return _result(head.other_given(both, np.float64), np.float64, lone)
        start = sum(self._schemas[other].width for other in others if other < to)
        return _result(head.other(scores, np.float64)[:, start : start + self._schemas[to].width], np.float64, lone)

    def embed(self, x: Any, view: int = 0) -> np.ndarray:
        """Vectors for retrieval: the scores, with the better correlated components weighed more.

        A model that trains its outputs for retrieval gives those instead. Compare them by `metric`.
        """
        if self.model.metric(0, 1) is None:
            return self.transform(x, view) * component_weights(self.correlations)
        outputs, _, lone = self._outputs(x, view, None)
        return _result(outputs, np.float32, lone)

    def metric(self, view: int = 0, to: int = 1) -> Method:
        """The retrieval method for queries of one view and candidates of another."""
        return self.model.metric(view, to) or "cosine"

    def weights(self, view: int = 0) -> np.ndarray:
        """Columns × components: the scores of a linear model are its centred columns times these."""
        require_choice("view", view, range(self.n_views))
        front, weights = self._fronts[view], self._heads[view].scores.weights
        if isinstance(self.model, DeepModel) or (front and (front.gain or front.expansion)):
            raise InputError(f"{type(self.model).__name__} is not linear in its columns, so it has no weights")
        return front.affine.then(weights).weights if front else weights

    def summary(self) -> "Summary":
        """The correlations; and for a linear model of dense views, its tests, weights, loadings and redundancy."""
        from jaxcca.train.summary import Summary  # pandas is slow to import

        schemas = self._schemas[: self.n_views]
        names = [schema.columns or [f"column {j + 1}" for j in range(schema.width)] for schema in schemas]
        title = f"{type(self.model).__name__} with {len(self.correlations)} component(s)"
        if len(self._schemas) > self.n_views:
            title += f", given {self._schemas[-1].describe()}"
        if self._structure:
            title += f"; the views have ranks {' and '.join(map(str, self.ranks or ()))}"
        if self.history and self.history.score:
            kept, score = self.history.best_epoch, self.history.score[self.history.best_epoch]
            title += f"; kept epoch {kept} of {len(self.history.loss)}, with validation score {score:.4f}"
        return Summary(title, self.correlations, names, [head.scores.weights for head in self._heads], self._structure)

    @property
    def n_views(self) -> int:
        return len(self._heads)

    def is_text(self, view: int) -> bool:
        """Whether this view was fitted on sentences."""
        return self._schemas[view].vocabulary is not None

    def _scores(self, x: Any, view: int, given: Any) -> tuple[Any, Any, bool]:
        outputs, features, lone = self._outputs(x, view, given)
        return self._heads[view].scores(outputs, np.float64), features, lone

    def _outputs(self, x: Any, view: int, given: Any) -> tuple[Any, Any, bool]:
        """What the linear stage takes, the features of Z, and whether x was a lone row."""
        require_choice("view", view, range(len(self._heads)))
        schema = self._schemas[view]
        x, lone = schema.as_rows(x)
        inputs = {schema.name: x}
        if given is not None:
            self.model.require_inputs(len(self._heads), has_given=True)
            inputs["Z"] = self._schemas[-1].as_rows([given] if np.isscalar(given) else given)[0]
        x, *z = paired(inputs)

        rows, features = schema.read(x), cast(Any, None)
        if front := self._fronts[view]:
            rows = front(rows, np.float32 if isinstance(self.model, DeepModel) else np.float64)
        if z:
            features, front = self._schemas[-1].read(z[0]), self._fronts[-1]
            features = front(features, np.float64) if front else dense(features)
        if isinstance(self.model, DeepModel):
            views = (rows if other == view else None for other in range(self.n_views))
            *outputs, features = encode(self.model, self.params, (*views, features.astype(np.float32) if z else None))
            rows = outputs[view]
        return rows, features, lone

    def __repr__(self) -> str:
        correlations = np.array2string(self.correlations, precision=4, threshold=8, separator=", ")
        return f"Fitted({type(self.model).__name__}, correlations={correlations}, ranks={self.ranks})"


def _result(values: Any, dtype: type, lone: bool) -> Any:
    if isinstance(values, np.ndarray):
        with np.errstate(over="ignore"):
            values = values.astype(dtype, copy=False)
        if not (finite := np.isfinite(values).all(1)).all():
            raise InputError(
                f"row {np.argmin(finite)} is so far from the training rows that it overflows; check its units"
            )
    return values[0] if lone else values
