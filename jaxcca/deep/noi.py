"""The loss of nonlinear orthogonal iterations (NOI), which `DCCANOI` and the partial models share.

Each view's outputs are regressed on the other view's whitened outputs, which are held fixed. That leaves the components
uncorrelated, but not distinct: the square of a strong factor correlates across the views too, and outranks a weaker
factor. So with `distinct`, each component is first regressed on Z and on the components before it, as if they were a
confound. The second half of this file does that.
"""

import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt, stop_gradient
from jaxtyping import Float

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, NonNegative, Share
from jaxcca._core.model import Traits, static
from jaxcca._core.types import Params, Scalar, Stats
from jaxcca.deep.base import PAPER_NETWORKS, Covariance, DeepModel, Outputs, Task
from jaxcca.deep.regression import ExactRegression, ExactStats, Partial, Regressors
from jaxcca.encoders.encoder import EARLIER, MLP, Encoder, flat
from jaxcca.linalg import Whitening

Variances = Float[Array, " components"]

PAPER_RHO = 0.75  # also the least by default, wherever a network learns to predict from the running moments
_CONTRAST = 10.0  # chosen on held-out Multi30K sentences
_MIN_GAIN = 2e-3  # in the validation score. It is twice the default, since an epoch costs twice a contrastive one
# By default the running moments average over this many rows. More would be stale, which slows learning down.
_ROWS_PER_COMPONENT = 8
_ROWS_PER_REGRESSOR = 2


class NOIModel(DeepModel):
    """A model that is trained by NOI. `DCCANOI` describes the settings."""

    rho: Share | None = None
    ridge: NonNegative = 1e-4
    whitening: Whitening = static(default="newton")
    contrast: NonNegative | None = static(default=None, kw_only=True)
    distinct: bool | None = static(default=None, kw_only=True)

    paper: ClassVar[dict[str, Any]] = PAPER_NETWORKS | {"rho": PAPER_RHO}

    def _noi_loss(
        self, params: Params, stats: Stats, batch: Batch, f: Outputs, g: Outputs, ff: Covariance, gg: Covariance
    ) -> tuple[Array, Stats]:
        """Return the loss of centred outputs that have these running covariances, and the next stats."""
        if stats.earlier is not None:
            least_rho = _rho_to_average(_ROWS_PER_FEATURE * _FEATURES, len(f), least=PAPER_RHO)
            rho = jnp.maximum(self._rho(len(f), stats), least_rho)
            rest, earlier = _given_earlier(params, stats.earlier, f, g, ff.diagonal(), gg.diagonal(), batch.given, rho)
            loss = losses.noi(rest.f, rest.g, jnp.diag(rest.ff), jnp.diag(rest.gg), self.ridge, self.whitening)
            return loss + rest.penalty, stats._replace(earlier=earlier)
        loss = losses.noi(f, g, ff, gg, self.ridge, self.whitening)
        if self._contrast:
            loss += self._contrast * self.n_components * losses.contrastive(f, g, groups=batch.groups)
        return loss, stats

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Return the encoders' parameters, and those of the predictors that keep components distinct."""
        params = super().init_params(key, batch)
        if self.traits.distinct:
            params |= _init_predictors(jax.random.fold_in(key, 2), self.n_components, batch)
        return params

    def _init_earlier(self, params: Params, batch: Batch, f: Outputs, g: Outputs) -> "EarlierStats | None":
        """Return the first stats of the regressions on earlier components, if the model has those."""
        return _first_earlier_stats(params, f, g, batch.given) if self.traits.distinct else None

    def _rho(self, batch_size: int, stats: Stats) -> Scalar:
        """Return the decay of the running averages: `rho`, or by default the smallest that covers enough rows."""
        if self.rho is not None:
            return self.rho
        rows = _ROWS_PER_COMPONENT * self.n_components + _ROWS_PER_REGRESSOR * self._running_columns(stats)
        return _rho_to_average(rows, batch_size, self._least_rho)

    @property
    def _least_rho(self) -> float:
        """The floor of the default ρ. Most models have none.

        A larger ρ makes the slopes on Z lag behind the networks. Both outputs can then drift along Z together, which
        looks like correlation, and training oscillates.
        """
        return 0.0

    def _running_columns(self, stats: Stats) -> int:
        """Return the number of columns of Z whose covariance is a running average."""
        return 0

    @property
    def _suits_tables(self) -> bool:
        """Whether sparse views get embedding tables and a contrastive term by default."""
        return False

    @property
    def _contrast(self) -> float:
        """The weight of the contrastive term, with its default filled in."""
        if self.contrast is not None:
            return self.contrast
        return _CONTRAST if self.tables and self._suits_tables and not self.distinct else 0.0

    @property
    def traits(self) -> Traits:
        embeds_sparse = self.tables
        if embeds_sparse is None:
            embeds_sparse = self._suits_tables and self.linear_start is None and self.encoders is None
        return super().traits._replace(
            embeds_sparse=embeds_sparse,
            similarity="centred cosine" if self._contrast else None,  # whitening would undo some of the contrast
            distinct=bool(self.distinct) and self.n_components > 1,
            min_gain=_MIN_GAIN,
        )

    def settle(self, task: Task) -> Self:
        """Fill in the defaults. A run that goes on from a fitted model is as `distinct` as that was."""
        model = super().settle(task)
        if isinstance(task.start, NOIModel):
            return model._with_defaults(distinct=task.start.distinct)
        return model

    def validate(self) -> None:
        super().validate()
        if self.distinct and self.contrast:
            raise InputError("contrast is for retrieval, where repeats do no harm; leave out contrast or distinct")

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        """Raise `InputError` if the running covariances would rest on fewer rows than they have columns."""
        rho = float(self._rho(batch_size, stats))
        z_columns = self._running_columns(stats)
        columns = self.n_components + z_columns
        rows = batch_size * (1 + rho) / (1 - rho)  # the effective size of an exponential average
        if rows <= columns:
            given = f" given {z_columns} columns of Z" if z_columns else ""
            raise InputError(
                f"batch_size={batch_size} with rho={rho:g} averages over {rows:.0f} rows, which cannot estimate "
                f"{self.n_components} components{given}; "
                f"use batch_size > {int(columns * (1 - rho) / (1 + rho))} or a larger rho"
            )


def _rho_to_average(rows: int, batch_size: int, least: float) -> float:
    """Return the ρ at which a running average is worth this many rows, or `least` if that is more."""
    batches = rows / batch_size
    return max((batches - 1) / (batches + 1), least)


# Distinct components. Each one after the first has a small network, its predictor, which turns both views' earlier
# components and Z into features. The component is regressed on those features.

_FEATURES = 16
_PREDICTOR = Encoder(MLP((32, 32), _FEATURES), EARLIER)
_ROWS_PER_FEATURE = 16  # that the running moments of those regressions average over
_FEATURE_RIDGE = 1e-3  # the features of a few components are nearly collinear
_REPEAT_PENALTY = 3.0  # on the mean square of what the features explain
# With nothing to correlate, a component's residual would shrink to 0, and leave only what it repeats. The loss is then
# about the residual's variance s², so a reward of 2 × this × s holds its standard deviation s here.
_LEAST_SIZE = 0.3
# This share of the predictors' gradient reaches the earlier components, reversed. Without it, a component that mixed
# two equal factors would block the next one.
_REVERSED_SHARE = 0.5
_TINY_VARIANCE = 1e-12  # keeps a constant column from dividing by zero


class EarlierStats(NamedTuple):
    """The running moments of the regressions on earlier components, and the fixed scaling of Z."""

    regressions: ExactStats  # stacked, for the second component and each after it
    z_mean: Float[Array, " regressors"]
    z_scale: Float[Array, " regressors"]


class _Rest(NamedTuple):
    """What the earlier components leave of F and of G, the variances of that, and the terms that the loss gains."""

    f: Outputs
    g: Outputs
    ff: Variances
    gg: Variances
    penalty: Scalar


def _init_predictors(key: Array, n_components: int, batch: Batch) -> Params:
    """Draw the parameters of the predictors, stacked."""
    count = n_components - 1
    z_columns = 0 if batch.given is None else batch.given[0].size
    inputs = jnp.zeros((1, 2 * count + z_columns), batch.views[0].dtype)
    return jax.vmap(_PREDICTOR.init, (0, None))(jax.random.split(key, count), inputs)


def _first_earlier_stats(params: Params, f: Outputs, g: Outputs, given: Array | None) -> EarlierStats:
    """Return the moments of the first rows. A constant column of Z gets a scale of 0."""
    z = f[:, :0] if given is None else flat(given)
    z_mean = z.mean(0)
    z_scale = rsqrt(z.var(0) + _TINY_VARIANCE) * (z.var(0) > 0)
    f = f - f.mean(0, keepdims=True)
    g = g - g.mean(0, keepdims=True)
    features = _features(params, f, g, f.var(0), g.var(0), (z - z_mean[None]) * z_scale[None])
    regressions = jax.vmap(ExactRegression(_FEATURE_RIDGE).init)(_later(f), _later(g), features)
    return EarlierStats(regressions, z_mean, z_scale)


def _given_earlier(
    params: Params,
    old: EarlierStats,
    f: Outputs,
    g: Outputs,
    ff: Variances,
    gg: Variances,
    given: Array | None,
    rho: Scalar,
) -> tuple[_Rest, EarlierStats]:
    """Regress each component on its features, and return the residuals and the updated moments.

    `f` and `g` are centred, and have the running variances `ff` and `gg`.
    """
    z = f[:, :0] if given is None else flat(given)
    z = (z - old.z_mean[None]) * old.z_scale[None]
    regress = jax.vmap(functools.partial(ExactRegression(_FEATURE_RIDGE).update, rho=rho))
    later, regressions = regress(old.regressions, _later(f), _later(g), _features(params, f, g, ff, gg, z))
    rest = _Rest(
        f=jnp.hstack([f[:, :1], later.f[..., 0].T]),
        g=jnp.hstack([g[:, :1], later.g[..., 0].T]),
        ff=jnp.hstack([ff[:1], later.ff.ravel()]),
        gg=jnp.hstack([gg[:1], later.gg.ravel()]),
        penalty=jax.vmap(_penalty)(later).sum(),
    )
    return rest, old._replace(regressions=regressions)


def _later(outputs: Outputs) -> Float[Array, "components-1 rows 1"]:
    """Return each component after the first as a matrix of one column."""
    return outputs.T[1:, :, None]


def _features(
    params: Params, f: Outputs, g: Outputs, ff: Variances, gg: Variances, z: Regressors
) -> Float[Array, "components-1 rows features"]:
    """Run each predictor on Z and on the components before its own."""

    def standardized_but_last(outputs: Outputs, variances: Variances) -> Array:
        return outputs[:, :-1] * stop_gradient(rsqrt(variances[None, :-1] + _TINY_VARIANCE))

    earlier = jnp.hstack([standardized_but_last(f, ff), standardized_but_last(g, gg)])
    earlier = (1 + _REVERSED_SHARE) * stop_gradient(earlier) - _REVERSED_SHARE * earlier  # only the gradient changes

    def predict(predictor: Params, mask: Array) -> Array:
        return _PREDICTOR.apply({EARLIER: predictor}, jnp.hstack([earlier * mask[None], z]))

    masks = jnp.tile(jnp.tri(f.shape[1] - 1, dtype=f.dtype), 2)  # row k shows components 0 to k of both views
    return jax.vmap(predict)(params[EARLIER], masks)


def _penalty(partial: Partial) -> Array:
    """Return one component's further terms: for what it repeats, for its predictor's error, and to keep its size."""
    rest = jnp.hstack([partial.f, partial.g])
    variances = jnp.hstack([partial.ff, partial.gg])
    standardized = stop_gradient(rest * rsqrt(variances + _TINY_VARIANCE))
    size = (rest * standardized).sum(1).mean()  # the sum of the two residuals' standard deviations
    return _REPEAT_PENALTY * partial.explained_square() + partial.prediction_error() - 2 * _LEAST_SIZE * size
