"""Distinct components: each is regressed on Z and on those before it, as if they were a confound.

Uncorrelated is not distinct. The square of a strong factor correlates across the views too, and outranks a weaker one.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt, stop_gradient

from jaxcca._core.batch import Batch
from jaxcca._core.types import Params, Scalar
from jaxcca.deep.regression import ExactRegression, ExactStats, Partial
from jaxcca.encoders.encoder import EARLIER, Encoder
from jaxcca.encoders.modules import MLP, flat

FEATURES = 16
_PENALTY = 3.0  # on the mean square of what is explained
_YIELD, _LEAST_SIZE = 0.5, 0.3
_PREDICTOR = Encoder(MLP((32, 32), FEATURES), EARLIER)


class EarlierStats(NamedTuple):
    regressions: ExactStats  # stacked, for the second component and each after it
    z_mean: Array
    z_scale: Array


class Rest(NamedTuple):
    """What the earlier components leave of F and of G, the variances of that, and the terms that the loss gains."""

    f: Array
    g: Array
    ff: Array
    gg: Array
    penalty: Scalar


def init_predictors(key: Array, count: int, batch: Batch) -> Params:
    """A network for each component but the first, stacked. It takes both views' earlier outputs, and Z."""
    inputs = jnp.zeros((1, 2 * (count - 1) + (0 if batch.given is None else batch.given[0].size)), batch.views[0].dtype)
    return jax.vmap(_PREDICTOR.init, (0, None))(jax.random.split(key, count - 1), inputs)


def init(params: Params, f: Array, g: Array, given: Array | None) -> EarlierStats:
    z = f[:, :0] if given is None else flat(given)
    z_mean, z_scale = z.mean(0), rsqrt(z.var(0) + 1e-12) * (z.var(0) > 0)
    f, g = (x - x.mean(0, keepdims=True) for x in (f, g))
    features = _features(params, f, g, f.var(0), g.var(0), (z - z_mean[None]) * z_scale[None])
    return EarlierStats(jax.vmap(ExactRegression(0).init)(_later(f), _later(g), features), z_mean, z_scale)


def update(
    params: Params, old: EarlierStats, f: Array, g: Array, ff: Array, gg: Array, given: Array | None, rho: Scalar
) -> tuple[Rest, EarlierStats]:
    """`f` and `g` are centred, and have the running variances `ff` and `gg`."""
    z = ((f[:, :0] if given is None else flat(given)) - old.z_mean[None]) * old.z_scale[None]
    regress = functools.partial(ExactRegression(1e-3).update, rho=rho)
    later, regressions = jax.vmap(regress)(old.regressions, _later(f), _later(g), _features(params, f, g, ff, gg, z))
    rest = Rest(
        jnp.hstack([f[:, :1], later.f[..., 0].T]),
        jnp.hstack([g[:, :1], later.g[..., 0].T]),
        jnp.hstack([ff[:1], later.ff.ravel()]),
        jnp.hstack([gg[:1], later.gg.ravel()]),
        jax.vmap(_penalty)(later).sum(),
    )
    return rest, old._replace(regressions=regressions)


def _penalty(partial: Partial) -> Array:
    # With nothing to correlate, a component would shrink until what it repeats was all of it. So it keeps some size.
    rest, variances = jnp.hstack([partial.f, partial.g]), jnp.hstack([partial.ff, partial.gg])
    size = (rest * stop_gradient(rest * rsqrt(variances + 1e-12))).sum(1).mean()
    return _PENALTY * partial.explained_square() + partial.prediction_error() - 2 * _LEAST_SIZE * size


def _later(outputs: Array) -> Array:
    return outputs.T[1:, :, None]


def _features(params: Params, f: Array, g: Array, ff: Array, gg: Array, z: Array) -> Array:
    """Components but the first × rows × features."""
    count = f.shape[1] - 1
    earlier = jnp.hstack([x[:, :-1] * stop_gradient(rsqrt(v[None, :-1] + 1e-12)) for x, v in ((f, ff), (g, gg))])
    # The predictors' gradient goes on reversed. Or a component that mixed two equal factors would block the next one.
    earlier = (1 + _YIELD) * stop_gradient(earlier) - _YIELD * earlier

    def of_component(predictor: Params, mask: Array) -> Array:
        return _PREDICTOR.apply({EARLIER: predictor}, jnp.hstack([earlier * mask[None], z]))

    return jax.vmap(of_component)(params[EARLIER], jnp.tile(jnp.tri(count, dtype=f.dtype), 2))
