"""Nonlinear orthogonal iterations (NOI): what the models that are trained by them share."""

from typing import Any, ClassVar

from jax import Array

from jaxcca import losses, stats
from jaxcca._core.errors import InputError, NonNegative, Share
from jaxcca._core.model import Traits, static
from jaxcca._core.types import Scalar, Stats
from jaxcca.deep.base import PAPER_NETWORKS, DeepModel
from jaxcca.linalg import Whitening, matmul
from jaxcca.stats import Moments

CONTRAST = 10.0  # chosen on held-out Multi30K sentences


def mean_product(a: Array, b: Array) -> Array:
    return matmul(a.T, b) / len(a)


def track(old: Moments, rows: Array, rho: Scalar) -> tuple[Array, Moments]:
    """Centre a batch on the running mean, and fold it in. The published algorithms average products of centred rows."""
    mean = stats.running(old.mean, rows.mean(0), rho)
    centred = rows - mean[None]
    covariance = stats.running(old.covariance, mean_product(centred, centred), rho)
    return centred, old._replace(mean=mean, covariance=covariance)


class NOIModel(DeepModel):
    """A model trained by NOI. `DCCANOI` describes the settings."""

    rho: Share | None = None
    ridge: NonNegative = 1e-4
    whitening: Whitening = static(default="newton")
    contrast: NonNegative | None = static(default=None, kw_only=True)

    paper: ClassVar[dict[str, Any]] = PAPER_NETWORKS | {"rho": 0.75}

    def _noi_loss(self, f: Array, g: Array, ff: Array, gg: Array, groups: Array | None) -> Array:
        loss = losses.noi(f, g, ff, gg, self.ridge, self.whitening)
        if not self._contrast:
            return loss
        return loss + self._contrast * self.n_components * losses.contrastive(f, g, groups=groups)

    def _rho(self, batch_size: int, stats: Stats) -> Scalar:
        """`rho`, or the least that averages over 8 rows a component. Stale statistics slow learning down."""
        if self.rho is not None:
            return self.rho
        batches = max(1, (8 * self.n_components + 2 * self._running_columns(stats)) / batch_size)
        return max((batches - 1) / (batches + 1), 0.75 if self.needs_given else 0.0)

    def _running_columns(self, stats: Stats) -> int:
        """The columns of Z whose covariance is a running one."""
        return 0

    @property
    def _suits_tables(self) -> bool:
        """Whether embedding tables and a contrastive term are its default on sparse views."""
        return False

    @property
    def _contrast(self) -> float:
        return CONTRAST * bool(self.tables and self._suits_tables) if self.contrast is None else self.contrast

    @property
    def traits(self) -> Traits:
        by_default = self._suits_tables and self.linear_start is None and self.encoders is None
        return super().traits._replace(
            embeds_sparse=by_default if self.tables is None else self.tables,
            similarity="cosine" if self._contrast else None,  # whitening would undo some of the contrastive term
            centres_outputs=True,
            min_gain=2e-3,  # its epochs cost twice those of a contrastive loss alone
        )

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        rho, given = float(self._rho(batch_size, stats)), self._running_columns(stats)
        rows = batch_size * (1 + rho) / (1 - rho)  # the effective size of an exponential average
        if rows <= self.n_components + given:
            raise InputError(
                f"batch_size={batch_size} with rho={rho:g} averages over {rows:.0f} rows, which cannot estimate "
                f"{self.n_components} components{f' given {given} columns of Z' if given else ''}; "
                f"use batch_size > {int((self.n_components + given) * (1 - rho) / (1 + rho))} or a larger rho"
            )
