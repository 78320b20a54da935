"""A fitted model, and what it does with new rows."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from flax import struct

from jaxcca._core import devices
from jaxcca._core.arrays import (
    astype,
    is_traced,
    on_device,
    outside_any_mesh,
    to_host,
    widest_float,
    working_dtype,
)
from jaxcca._core.batch import PerInput
from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, require_inputs
from jaxcca._core.types import Dense, Matrix, Params
from jaxcca.confounds.new_levels import require_within_curves, unpredictable, without_offsets
from jaxcca.data.inputs import Schemas
from jaxcca.deep.base import DeepModel, trained_encoder
from jaxcca.fitting.diagnostics import Diagnostics, Findings
from jaxcca.fitting.heads import Head
from jaxcca.fitting.scoring import (
    Output,
    embedding,
    given_with_new_levels,
    prediction,
    read_given,
    require_no_overflow,
    traced_output,
    view_scores,
)
from jaxcca.fitting.several_views import KnownScores
from jaxcca.linalg import Affine
from jaxcca.retrieval import Method
from jaxcca.selection import retrieval_method
from jaxcca.train.validation import History
from jaxcca.transforms.transform import Transform, Transforms, require_float32_suffices, step_of

if TYPE_CHECKING:
    from jaxcca.fitting.summary import Summary


_NO_FINDINGS = Findings(None, None)


@struct.dataclass(eq=False, repr=False)
class Fitted:
    """What `fit`, `finish` and `load` return. A row goes through its schema, transform, encoder and head.

    It is a pytree. `transform`, `predict` and `embed` work under jit, vmap, grad and `jax.export`, with respect to
    the rows or to the model. They give JAX arrays for JAX arrays, and NumPy arrays for anything else.

    Attributes:
        model: The settings, with those that `fit` chose filled in.
        correlations: Of the scores on the training rows, given Z for a partial model, in descending order. With a
            ridge, and for PLS and the sparse models, the order is that of the model's objective. A `distinct` model
            keeps the order that it found them in, if sorting would let one repeat another.
        ranks: Of what the linear stage saw of each view, or None if that was solved by passes.
        schemas: How each input is read: its columns, labels or vocabulary. It has `views` and `given`.
        transforms: The `Transform` of each input, as `views` and `given`.
        curves: The `Transform` from Z to the further features that `fit` found it had to remove, or None.
        params: A deep model's parameters. None for a model in closed form, unless it has some.
        heads: For each view, affine maps: `scores` of its encoder's outputs; the `other` views from those; and the
            part that Z has `explained`.
        diagnostics: What `summary` and `history` are made from.
        needs_float64: For each input, whether its offset is too large for float32, and so for jit.
        findings: The figures of `summary` that are worked out when they are first read.
    """

    model: Model
    correlations: np.ndarray
    ranks: tuple[int, ...] | None = struct.field(pytree_node=False)
    schemas: Schemas = struct.field(pytree_node=False)
    transforms: Transforms
    curves: Transform | None
    params: Params | None
    heads: tuple[Head, ...]
    diagnostics: Diagnostics
    needs_float64: PerInput[bool] = struct.field(pytree_node=False)
    findings: Findings = struct.field(pytree_node=False, default=_NO_FINDINGS)

    if TYPE_CHECKING:

        def replace(self, **fields: Any) -> Self: ...

    def transform(self, x: Any, view: int | str = 0, given: Any = None, *, raw: bool = False) -> Any:
        """The canonical scores of one view. Those of a partial model are free of Z.

        Args:
            x: The view's rows, in any form that `fit` takes; or a lone row.
            view: Its number, from 0, or its name.
            given: Z for these rows, to remove the part that it explains. A partial model needs it, unless its
                `invariance` has kept Z out of the scores.
            raw: Give the scores without Z, and with any part that Z explains still in them.

        Returns:
            Rows × components. A row's scores do not depend on the other rows, unless its level of Z is new. The offset
            of such a level, as of a new site, is estimated from its rows here, of which there must be ten.
        """
        if raw and given is not None:
            raise InputError("raw=True keeps the part that Z explains, and given= removes it; pass one of them")
        if given is None and not raw:
            self._require_free("given= (--given), or raw=True (--raw) to keep it in. For retrieval, use embed")
        return self._apply(view_scores, x, view, given)

    def predict(self, x: Any, view: int | str = 0, given: Any = None, *, to: int | str | None = None) -> Any:
        """The conditional mean of another view: its regression on these scores, and on Z if that is given.

        Args:
            x: One view's rows, or a lone row. A linear model also takes a dict, from the numbers or names of any
                views to their rows.
            view: Its number, from 0, or its name.
            given: Z for these rows.
            to: The view to predict. By default, the only one left, or the only column of labels.

        Returns:
            Rows of that view, in its own units and shape. One column of labels has the probability of each level, in
            sorted order, by the analysis of `classify`; a partial model then needs Z. A row whose level of Z is new
            is NaN, with a warning.
        """
        known = {self.schemas.number(key): rows for key, rows in self._by_view(x, view).items()}
        to = self.schemas.target(to, list(known), labels_first=True)
        target = self.schemas.views[to]
        if target.is_labels:
            views, given = self._matched(known, given)
            return astype(self._known_scores(views, given, to).probabilities(), widest_float())
        if target.layout:
            raise InputError(f"view {to} is a pytree, which has no mean; retrieve with embed instead")
        if self._are_several(x, view):
            views, given = self._matched(known, given)
            correction = to_host(self._known_scores(views, given, to)).correction()
            first = next(iter(views))
            return np.asarray(self.predict(views[first], first, given, to=to)) + correction
        if target.is_tokens:
            raise InputError(f"view {to} is a sequence of words, which has no mean; retrieve with embed instead")
        return self._apply(prediction, x, view, given, to)

    def classify(self, x: Any, view: int | str = 0, given: Any = None, *, to: int | str | None = None) -> np.ndarray:
        """The label whose mean scores are nearest: linear discriminant analysis, with every level equally likely.

        Args:
            x: As in `predict`.
            view: As in `predict`.
            given: Z for these rows. A partial model needs it.
            to: A view that is one column of labels. By default, the only one.

        Returns:
            A label for each row, as text.
        """
        views, given = self._matched(self._by_view(x, view), given)
        to = self.schemas.target(to, list(views), labels_first=True)
        if not self.schemas.views[to].is_labels:
            raise InputError(f"view {to} is not one column of labels; fit with a categorical series as a view")
        probabilities = to_host(self._known_scores(views, given, to)).probabilities()
        return np.array(self.schemas.views[to].names)[probabilities.argmax(-1)]

    def embed(self, x: Any, view: int | str = 0) -> Any:
        """Vectors for retrieval. Compare them by `metric`.

        Args:
            x: One view's rows, or a lone row.
            view: Its number, from 0, or its name.

        Returns:
            The scores, with the better correlated components weighed more. A model that trains its outputs for
            retrieval gives those instead.
        """
        return self._apply(embedding, x, view, None)

    def metric(self, view: int = 0, to: int = 1) -> Method:
        """How to compare the vectors of `embed`.

        Args:
            view: That of the queries.
            to: That of the candidates.

        Returns:
            A `method` for `retrieval.top_k`.
        """
        return retrieval_method(self.model, self.n_views, view, to)

    def weights(self, view: int | str = 0) -> np.ndarray:
        """The weights of a linear model.

        Args:
            view: Its number, from 0, or its name.

        Returns:
            Columns × components. The scores are the centred columns times these, after any `prepare`.
        """
        view = self.schemas.number(view)
        steps = self.transforms.views[view].steps
        weights = self.heads[view].scores.weights
        if isinstance(self.model, DeepModel) or not all(isinstance(step, Affine) for step in steps):
            raise InputError(f"{type(self.model).__name__} is not linear in its columns, so it has no weights")
        return steps[0].then(weights).weights if steps else weights

    def affine(self, view: int | str = 0, *, raw: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """A linear model's `transform` as two arrays, to serve anywhere.

        Args:
            view: Its number, from 0, or its name.
            raw: As in `transform`.

        Returns:
            `weights` and `bias`. The scores are `x @ weights + bias`, for x with labels as indicators.
        """
        view = self.schemas.number(view)
        weights = np.asarray(self.weights(view), float)
        preparation = self.schemas.views[view].preparation
        if preparation:
            raise InputError(f'view {view} is prepared by "{preparation.kind}", which is not affine; use transform')
        if not raw:
            self._require_free("raw=True to keep it in, or use transform with given=")
        origin: Any = np.zeros((1, len(weights)))
        transform = to_host(self.transforms.views[view])
        project = to_host(self.heads[view].scores)
        bias = project(transform(origin))[0]
        return weights, bias

    def encoder(self, view: int | str = 0) -> Any:
        """A deep model's trained network, as a Flax module.

        Args:
            view: Its number, from 0, or its name.

        Returns:
            A bound Linen module, or a new NNX module if you gave one. It takes rows that have been through
            `transforms.views[view]`, and `heads[view].scores` turns its outputs into scores.
        """
        if not isinstance(self.model, DeepModel):
            raise InputError(f"{type(self.model).__name__} has no network; use affine or transform")
        return trained_encoder(self.model, self.params, self.schemas.number(view)).module(self.params)

    @outside_any_mesh
    def summary(self) -> "Summary":
        """What the model means.

        Returns:
            Tables of the held-out and training correlations; for a model of tables, of its loadings and redundancy;
            and for a linear one, of its tests and weights. Print it for the main ones.
        """
        from jaxcca.fitting.summary import Summary  # pandas is slow to import

        weights = [head.scores.weights for head in self.heads]
        correlations, weights, diagnostics = jax.device_get((self.correlations, weights, self.diagnostics))
        return Summary(self.model, self.schemas, self.ranks, findings_of(self), correlations, weights, diagnostics)

    @property
    def terms(self) -> str | None:
        """The terms of Z that were stated, or that `fit` chose, as `terms=` takes them; None if it added none."""
        return self.diagnostics.terms or self.model.traits.terms

    @property
    def history(self) -> History | None:
        """The `loss` and validation `score` of each epoch, and the `best_epoch`; None unless it was trained."""
        return self.diagnostics.history

    @property
    def n_views(self) -> int:
        """Z is not counted, unless the model took it as one more view."""
        return len(self.heads)

    def is_text(self, view: int) -> bool:
        """What kind of input a view takes.

        Args:
            view: Its number, from 0, or -1 for the last input, which is Z if there is one.

        Returns:
            Whether it was fitted on sentences.
        """
        return self.schemas.flat[view].vocabulary is not None

    def _require_free(self, way_out: str) -> None:
        """Raise `InputError` if scores that are taken without Z would still hold its effect."""
        if self.model.needs_given and not self.diagnostics.is_free:
            name = type(self.model).__name__
            raise InputError(f"without Z, the scores of this {name} still hold its effect; pass {way_out}")

    def _are_several(self, x: Any, view: int | str) -> bool:
        """Say whether x is a dict of views. A view that is a pytree may be a dict itself."""
        return isinstance(x, Mapping) and not self.schemas.views[self.schemas.number(view)].layout

    def _by_view(self, x: Any, view: int | str) -> dict[Any, Any]:
        """Return the views that were passed, by their names or numbers."""
        if not self._are_several(x, view):
            return {view: x}
        return {key: rows for key, rows in x.items() if rows is not None}

    def _matched(self, views: Mapping[Any, Any], given: Any) -> tuple[dict[int, Any], Any]:
        """Return the views by their numbers, and Z, with the rows of data frames matched by their index."""
        numbered = {self.schemas.number(view): x for view, x in views.items()}
        if not numbered or (len(numbered) > 1 and self.diagnostics.structure.scores is None):
            raise InputError("this takes one view, or several for a linear model of dense views; pass one")
        require_inputs(self.model, self.n_views, given is not None)
        are_lone_rows = all(self.schemas.views[view].as_rows(x)[1] for view, x in numbered.items())
        if are_lone_rows:
            return numbered, given
        matched = self.schemas.matched(numbered, Z=given)
        return {view: matched[view] for view in numbered}, matched.get("Z")

    def _known_scores(self, views: dict[int, Any], given: Any, to: int) -> KnownScores:
        """Return the scores of these views, with the moments that predict view `to` from them."""
        scores = {view: self.transform(x, view, given) for view, x in views.items()}
        covariance = self.diagnostics.structure.scores
        if covariance is None:
            covariance = np.eye(self.n_views * len(self.correlations))
        n_rows = self.diagnostics.total_weight
        if n_rows is not None:
            covariance = covariance * (1 - 1 / n_rows)
        return KnownScores.of(scores, to, self.heads, self.schemas, covariance)

    @outside_any_mesh
    def _apply(self, output: Output, x: Any, view: int | str, given: Any, to: int | None = None) -> Any:
        """Read the user's rows, compute an output of them, and return it in the form that they came in."""
        view = self.schemas.number(view)
        self = self._padded_like(x, view)
        if given is not None:
            require_inputs(self.model, self.n_views, has_given=True)
        users_arrays = [rows for rows in (x, given) if isinstance(rows, jax.Array) and not is_traced(rows)]
        if users_arrays and not isinstance(self.model, DeepModel) and not is_traced(self, x, given):
            x = devices.for_formulas(x)
            given = devices.for_formulas(given)

        x, z, is_lone_row = self.schemas.as_rows(x, view, given)
        x = self.schemas.views[view].read(x)
        # A level of Z that the fit has not seen gets an offset in scores, and NaN in predictions.
        unseen_levels = np.zeros(0)
        nan_where_unseen = None
        if z is not None and output is view_scores:
            z, unseen_levels = read_given(self, z)
        elif z is not None:
            z, named_levels = given_with_new_levels(self, z)
            nan_where_unseen = unpredictable(named_levels)

        self._require_precision(x, z, view)
        if is_traced(self, x, z):
            bare = self.replace(findings=_NO_FINDINGS)  # or jit's cache would keep the training rows
            values = traced_output(output, bare, dense(x), dense(z), view, to, working_dtype([x]))
            values = without_offsets(values, unseen_levels)
        else:
            with jax.core.eval_context():  # these rows are constants, even inside the caller's jit
                values = self._compute_and_check(output, x, z, view, to, unseen_levels, users_arrays)

        if nan_where_unseen is not None:
            values = values * nan_where_unseen.astype(values.dtype)
        if to is not None:
            values = self.schemas.views[to].unflatten(values)
        return values[0] if is_lone_row else values

    def _padded_like(self, x: Any, view: int) -> "Fitted":
        """Return the model for a pytree view whose leaves are padded to other lengths than in training."""
        schema = self.schemas.views[view].padded_like(x)
        if schema is self.schemas.views[view]:
            return self
        views = (*self.schemas.views[:view], schema, *self.schemas.views[view + 1 :])
        model = self.model.replace(layouts=tuple(schema.layout for schema in views))
        return self.replace(model=model, schemas=self.schemas._replace(views=views))

    def _require_precision(self, x: Matrix, z: Matrix, view: int) -> None:
        """Raise `InputError` if an input has a large offset, and float32 would round away what varies about it."""
        if not self.needs_float64.views[view] and (z is None or not self.needs_float64.given):
            return
        model_has_float64 = (
            self.heads[view].scores.mean.dtype == np.float64
        )  # it does not, once it has been through jit
        rows_have_float64 = all(rows.dtype == np.float64 for rows in jax.tree.leaves((x, z)))
        trace_has_float64 = widest_float() == np.float64 and rows_have_float64
        require_float32_suffices(model_has_float64 and (trace_has_float64 or not is_traced(self, x, z)))

    def _compute_and_check(
        self,
        output: Output,
        x: Matrix,
        z: Matrix,
        view: int,
        to: int | None,
        unseen_levels: np.ndarray,
        users_arrays: list[jax.Array],
    ) -> Dense:
        """Return an output of rows that are not traced. It is a JAX array if the user passed any."""
        stays_on_device = on_device(users_arrays, x, z)
        dtype = working_dtype([x])
        x, z = devices.place((x, z))
        fitted = self._on_device if on_device(x) else self._on_host
        device = devices.home((x, z))
        if device is not None:
            fitted = fitted.replace(params=jax.device_put(fitted.params, device))

        # A prediction is in the user's own units, whose offset may be too large for float32.
        wants_float64 = output is prediction and not stays_on_device
        values = output(fitted, x, z, view, to, np.float64 if wants_float64 else dtype)
        values = without_offsets(values, unseen_levels)
        if not stays_on_device:
            values = np.asarray(values)
        require_no_overflow(values)
        if output is view_scores and z is not None:
            raw_scores = functools.partial(view_scores, fitted, x, None, view, None, dtype)
            require_within_curves(z, np.asarray(values), raw_scores, self.transforms.given, self.curves)
        return jax.device_put(values, devices.home(users_arrays)) if stays_on_device else values

    @functools.cached_property
    def _on_host(self) -> "Fitted":
        return self._moved(jax.device_get)

    @functools.cached_property
    def _on_device(self) -> "Fitted":
        return self._moved(devices.put)

    def _moved(self, move: Callable[[Any], Any]) -> "Fitted":
        """Return a copy whose linear maps have been moved. The networks run on a device, wherever the rows are."""
        transforms, curves, heads = move((self.transforms, self.curves, self.heads))
        return self.replace(
            transforms=transforms,
            curves=curves,
            heads=heads,
            correlations=np.asarray(self.correlations),
            params=jax.device_put(self.params),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy for another process, as joblib makes, the findings themselves and no training rows."""
        return vars(assessed(self))

    def __repr__(self) -> str:
        correlations: Any = self.correlations
        if isinstance(correlations, np.ndarray):  # under jit it is traced
            correlations = np.array2string(correlations, precision=4, threshold=8, separator=", ")
        return f"Fitted({type(self.model).__name__}, correlations={correlations}, ranks={self.ranks})"


def with_diagnostics(fitted: Fitted, **fields: Any) -> Fitted:
    """Return the model with these fields of its `Diagnostics` replaced."""
    return fitted.replace(diagnostics=fitted.diagnostics.updated(**fields))


def with_findings(fitted: Fitted, assessment: Any, evidence: Any, dependence: Any = None) -> Fitted:
    """Return the model with these `Findings`. A plain `fit` should not pay for refits, so they may be functions."""
    return fitted.replace(findings=Findings(assessment, evidence, fitted.correlations, dependence))


def findings_of(fitted: Fitted) -> Findings:
    """Return the model's own findings: those that `fit` left with it, or else those that it was saved with."""
    if np.array_equal(fitted.findings.correlations, fitted.correlations):  # type: ignore[arg-type]
        return fitted.findings
    return Findings(fitted.diagnostics.assessment, fitted.diagnostics.evidence)


def assessed(fitted: Fitted) -> Fitted:
    """Return the model with all its findings inside, for a copy or a file. Rows are named by their numbers alone."""
    findings = findings_of(fitted)
    assessment = findings.assessment
    if assessment is not None:
        assessment = assessment.replace(labels=())
    diagnostics = fitted.diagnostics.updated(assessment=assessment, evidence=findings.evidence)
    return fitted.replace(diagnostics=diagnostics, findings=_NO_FINDINGS)


def column_means(fitted: Fitted, view: int) -> list[float]:
    """Return the training mean of each column of a view, or of Z for -1. A label has that of its first indicator."""
    centring = step_of(fitted.transforms.flat[view], Affine)
    if centring is None and view < 0:
        centring = fitted.heads[0].explained
    if centring is not None:
        means = centring.mean
    else:  # take another view's prediction of this one from average scores
        other = 1 if view == 0 else 0
        means = fitted.heads[other].other.offset[fitted.schemas.columns_of(view, other)]
    return [float(means[span.start]) for span in fitted.schemas.flat[view].spans]
