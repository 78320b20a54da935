"""Deep partial CCA. Its algorithm is in `partial_noi.py`. Here are its variants, network of Z and defaults."""

from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from jaxcca import stats
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, NonNegative, require_choice
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import AnyArray, Params, Scalar
from jaxcca.deep.base import Task, default_mlp
from jaxcca.deep.noi import PAPER_RHO
from jaxcca.deep.partial_noi import PartialNOI
from jaxcca.deep.regression import ExactRegression, ExactStats, Partial, Regressors
from jaxcca.encoders.encoder import ACTIVATIONS, GIVEN, Encoder, flat, merged
from jaxcca.encoders.nnx import as_linen
from jaxcca.encoders.pretrained import require_module
from jaxcca.linear._solution import MOST_DISTINCT, unit_variance
from jaxcca.linear.invariant import INVARIANCE, InvariantCCA, invariant_cca

# H needs up to two outputs a component to predict both views, but a batch cannot support a regression on very many.
_FEWEST_REGRESSORS = 32
_MOST_REGRESSORS = 128


@register("dpcca", "Deep partial CCA; a third network learns what Z predicts, and that is removed")
@register("dpcca-a", "Deep partial CCA, the published Variant A: conditions on Z itself", variant="a")
@register("dpcca-b", "Deep partial CCA, the published Variant B: conditions on a network of Z", variant="b")
class DPCCA(PartialNOI):
    """Maximise corr(F(X), G(Y) | Z) by NOI on the residuals F|Z and G|Z (Rotman, Vulić and Reichart 2018).

    It has the settings of `DCCANOI`, and these.

    Args:
        variant: "a" regresses on Z itself. "b" regresses on a third network H(Z), trained by the same loss; it thus
            learns to leave shared variation in. In "predictive", H learns only to predict F and G, so it removes
            nonlinear effects of Z too.
        given_encoder: Your own Flax module for H.
        invariance: How hard the scores are kept free of Z, so that `transform` needs no Z. The loss gains this times
            the mean square of what H(Z) explains of F and of G. By default 10; but 0 in Variants A and B, and for
            retrieval, where Z describes the same thing as the views.
        adapt: Whether `fit` suits the model to a table. It clips outliers, whitens the views, and searches Z for the
            terms that matter. With it off, `distinct` is off by default too. Unless you set `hidden`,
            `encoders` or `linear_start`, it falls back on `InvariantCCA` where networks do no better on held-out rows.
            By default it is on where `invariance` is.
        like_authors: Follow the authors' program where it departs from their paper. Variant A passes Z through the
            `activation`, and Variant B holds Σ_ZZ⁻¹ fixed in the gradient.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.DPCCA(n_components=4, hidden=(32,)), (left, right), given=digit, epochs=2)
    >>> fitted.transform(left, view=0).shape
    (1797, 4)
    """

    variant: Literal["predictive", "a", "b"] = static(default="predictive")
    given_encoder: nn.Module | None = static(default=None)
    invariance: NonNegative | None = struct.field(default=None, kw_only=True)
    adapt: bool | None = static(default=None, kw_only=True)
    like_authors: bool = static(default=False, kw_only=True)

    paper: ClassVar[dict[str, Any]] = PartialNOI.paper | {"like_authors": True}

    # The parts of Algorithm 1 in which the variants differ.

    @property
    def _regression(self) -> ExactRegression:
        """Return the regression on Z, which lets gradients through to H only in Variant B."""
        if self.variant != "b":
            return ExactRegression(self.ridge)
        # Only in Variant B does the correlation train H. `jnp.asarray` lets its gradient pass.
        hold_zz = stop_gradient if self.like_authors else jnp.asarray
        return ExactRegression(self.ridge, hold_z=jnp.asarray, hold_zz=hold_zz)

    def _regressors(self, params: Params, given: Array, key: Array | None = None) -> Regressors:
        """Return what the outputs are regressed on: H(Z) if there is a network H, and otherwise Z."""
        network = self._given_network
        if network is not None:
            return self.run(params, GIVEN, network, given, key)
        if self.like_authors:
            return ACTIVATIONS[self.activation](flat(given))
        return flat(given)

    def _penalties(self, partial: Partial) -> Scalar:
        """Return the terms beside the NOI loss: for what Z explains of the outputs, and for H's errors."""
        penalty: Scalar = 0.0
        if self.invariance is not None or self._default_invariance:
            penalty += self._invariance * partial.explained_square()
        if self.variant == "predictive" and self._given_network:  # this is H's only loss
            penalty += partial.prediction_error()
        return penalty

    @property
    def _least_rho(self) -> float:
        """The floor of the default ρ. Only the predictive variant has one, since its settings were tuned with it."""
        return PAPER_RHO if self.variant == "predictive" else 0.0

    def _running_columns(self, stats: ExactStats) -> int:
        return stats.cross.shape[0]

    # The networks.

    @property
    def _given_network(self) -> nn.Module | None:
        """H, the network of Z; or None if the outputs are regressed on Z itself."""
        is_closed_form = self.adapt and self.hidden == ()
        if self.variant == "a" or self.given_encoder is not None or is_closed_form:
            return self.given_encoder
        width = self.n_components
        if self.variant == "predictive":
            width = min(max(_FEWEST_REGRESSORS, 2 * width), _MOST_REGRESSORS)
        network = default_mlp(self, width)
        if self.tables and self.hidden is None:  # beside embedding tables, a wide network would be most of a step
            return network.clone(hidden=(width, width))
        return network

    def condition(self, params: Params, given: Array) -> Regressors:
        """Return H(Z), beside Z itself if that is a matrix."""
        regressors = self._regressors(params, given)
        if self._given_network is None or given.ndim > 2:
            return regressors
        return jnp.hstack([given, regressors])

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Return the encoders' parameters, and those of H if the model has that network."""
        key, given_key = jax.random.split(key)
        params = super().init_params(key, batch)
        network = self._given_network
        if network is None:
            return params
        return merged(params, Encoder(network, GIVEN).init(given_key, batch.given))

    def _linear_weights(self, batch: Batch, count: int) -> tuple[AnyArray, ...]:
        """Return the weights of `InvariantCCA` if the model adapts to a table, and otherwise those of partial CCA."""
        if not self.adapt:
            return super()._linear_weights(batch, count)
        x, y = batch.views
        covariance = stats.moments(jnp.hstack([x, y, batch.given])).covariance
        weights, rest = invariant_cca(covariance, (x.shape[1], y.shape[1]), count, self._invariance)
        return tuple(unit_variance(rest, weights))

    # The settings.

    @property
    def _suits_tables(self) -> bool:
        return self.variant == "predictive"

    @property
    def _default_invariance(self) -> float:
        return INVARIANCE if self.variant == "predictive" and not self.tables else 0.0

    @property
    def _invariance(self) -> float:
        return self._default_invariance if self.invariance is None else self.invariance

    @property
    def traits(self) -> Traits:
        """Tell `fit` how Z is removed and, if the model adapts, which closed form it may fall back on."""
        traits = super().traits._replace(invariance=self._invariance, given_network=self._given_network)
        if not self.adapt:
            return traits
        closed_form = InvariantCCA(
            self.n_components, self._invariance, splines=self.splines, terms=self.terms, distinct=bool(self.distinct)
        )
        encoder_settings = self.hidden, self.encoders, self.linear_start, self.given_encoder
        return traits._replace(closed_form=closed_form, falls_back=all(value is None for value in encoder_settings))

    def settle(self, task: Task) -> Self:
        """Fill in `adapt`, `invariance` and `distinct`. A run that starts from a fitted model follows that one."""
        model = super().settle(task)
        is_predictive = self.variant == "predictive"

        adapt = is_predictive if self.adapt is None else self.adapt
        if task.start:
            adapt = task.start.traits.closed_form is not None

        invariance = self.invariance
        if invariance is None and isinstance(task.start, DPCCA):
            invariance = task.start.invariance if task.start.invariance else 0.0
        if invariance is None:
            invariance = model._default_invariance if task.is_tabular else 0.0
        if not invariance and not model._default_invariance:
            invariance = None  # which spares the step the term

        is_table = task.is_tabular and task.is_flat and is_predictive and adapt and not self.contrast
        if is_table and not task.start and self.n_components <= MOST_DISTINCT:
            model = model._with_defaults(distinct=True)
        return model.replace(invariance=invariance, adapt=task.is_tabular and not self.tied and adapt)

    @classmethod
    def published(cls, n_components: int, **settings: Any) -> Self:
        """Return the model in the paper's form.

        Args:
            n_components: The paper has 128 or 256.
            settings: `variant`, which is "a" or "b", and any others.

        Returns:
            The model with three tanh layers as wide as the input, a random start, a `rho` of 0.75, and `like_authors`.
        """
        require_choice("variant", settings.get("variant"), ("a", "b"))
        return super().published(n_components, **settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.given_encoder is not None:
            object.__setattr__(self, "given_encoder", as_linen(self.given_encoder))

    def validate(self) -> None:
        super().validate()
        if self.variant == "predictive":  # the authors have no such variant
            require_choice("like_authors", self.like_authors, (False,))
        if self.given_encoder is not None:
            require_module("given_encoder", self.given_encoder)
            if self.variant == "a":
                raise InputError('variant="a" has no network for Z; leave out given_encoder, or use another variant')
