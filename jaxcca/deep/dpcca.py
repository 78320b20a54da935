"""Deep partial CCA."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxcca.deep.losses import mean_square
from jaxcca.deep.networks import first_rows, init_network, run_network
from jaxcca.deep.noi import NOIModel, Running, blend, track
from jaxcca.errors import InputError, require_choice
from jaxcca.linalg import inv_cholesky, matmul, solve
from jaxcca.protocol import Batch, Params, register, static


class PartialStats(NamedTuple):
    """All blocks average the same rows with the same weights, which keeps Σ_FF|Z and Σ_GG|Z positive."""

    f: Running
    g: Running
    z: Running
    cross: Array  # [Σ_ZF, Σ_ZG]


@register("dpcca", "Deep partial CCA; a third network learns what Z predicts, and that is removed")
@register("dpcca-a", "Deep partial CCA, the published Variant A: conditions on Z itself", variant="a")
@register("dpcca-b", "Deep partial CCA, the published Variant B: conditions on a network of Z", variant="b")
class DPCCA(NOIModel):
    """Maximise corr(F(X), G(Y) | Z) by NOI on the residuals F|Z and G|Z (Rotman, Vulić and Reichart 2018).

    Variant "a" regresses on Z itself. Variant "b" regresses on a third network H(Z), trained by the same
    loss; it thus learns to leave shared variation in. In "predictive", H learns only to predict F and G,
    so it removes nonlinear effects of Z too. `given_encoder` is the user's own Flax module for H.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.DPCCA(n_components=4, hidden=(32,)), (left, right), given=digit, epochs=2)
    >>> fitted.transform(left, view=0).shape
    (1797, 4)
    """

    variant: Literal["predictive", "a", "b"] = static(default="predictive")
    given_encoder: nn.Module | None = static(default=None)

    needs_given: ClassVar[bool] = True

    @classmethod
    def published(cls, n_components: int, **settings: Any) -> Self:
        """The paper's form of `variant`, which is "a" or "b"."""
        require_choice("variant", settings.get("variant"), ("a", "b"))
        return super().published(n_components, **settings)

    def validate(self) -> None:
        super().validate()
        require_choice("variant", self.variant, ("predictive", "a", "b"))
        if self.given_encoder is not None and self.variant == "a":
            raise InputError('variant="a" has no network for Z; leave out given_encoder, or use another variant')

    def init(self, key: Array, batch: Batch) -> tuple[Params, PartialStats]:
        key, given_key = jax.random.split(key)
        params, batch = self.init_encoders(key, batch), first_rows(batch)
        assert batch.given is not None
        if self.variant != "a":
            params["given"] = init_network(self._given_network(), given_key, batch.given)
        f, g = self.outputs(params, batch)
        z = self._regressors(params, batch.given)
        f_stats, g_stats, z_stats = map(Running.of, (f, g, z))
        cross = matmul((z - z_stats.mean).T, jnp.hstack([f - f_stats.mean, g - g_stats.mean])) / len(z)
        return params, PartialStats(f_stats, g_stats, z_stats, cross)

    def loss(self, params: Params, stats: PartialStats, batch: Batch, key: Array) -> tuple[Array, PartialStats]:
        assert batch.given is not None
        key, given_key = jax.random.split(key)
        f, g = self.outputs(params, batch, key)
        rho = self.memory(len(f), len(stats.cross))
        f, f_stats = track(stats.f, f, rho)
        g, g_stats = track(stats.g, g, rho)
        h, z_stats = track(stats.z, self._regressors(params, batch.given, given_key), rho)
        z, zz = stop_gradient((h, z_stats.covariance)) if self.variant == "predictive" else (h, z_stats.covariance)

        both = jnp.hstack([f, g])
        cross = blend(stats.cross, z, both, rho)
        if self.variant == "a":  # once Z is white, covariances are coefficients, and the gradient needs no solve
            root = inv_cholesky(zz, self.ridge)
            z = matmul(z, root)
            coefficients = covariances = blend(matmul(root.T, stats.cross), z, both, rho)
        else:
            coefficients, covariances = solve(zz, cross, self.ridge), cross
        f_rest, g_rest = jnp.hsplit(both - matmul(z, coefficients), 2)
        (zf, zg), (bf, bg) = jnp.hsplit(covariances, 2), jnp.hsplit(coefficients, 2)
        loss = self.noi_loss(
            f_rest, g_rest, f_stats.covariance - matmul(zf.T, bf), g_stats.covariance - matmul(zg.T, bg)
        )
        if self.variant == "predictive":
            loss += mean_square(stop_gradient(both) - matmul(h, stop_gradient(coefficients)))
        return loss, PartialStats(f_stats, g_stats, z_stats, cross)

    def condition(self, params: Params, given: Array) -> Array:
        return given if self.variant == "a" else jnp.hstack([given, self._regressors(params, given)])

    def _regressors(self, params: Params, given: Array, key: Array | None = None) -> Array:
        if self.variant == "a":
            return given
        return run_network(self._given_network(), params.get("given", {}), given, key).astype(given.dtype)

    def _given_network(self) -> nn.Module:
        if self.given_encoder is not None:
            return self.given_encoder
        # To predict both views takes up to twice their width; past 128 a batch cannot support the regression.
        width = self.n_components if self.variant == "b" else min(max(32, 2 * self.n_components), 128)
        return self.mlp(width)
