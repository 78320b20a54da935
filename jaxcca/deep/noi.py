"""Nonlinear orthogonal iterations (NOI): what the models that are trained by them share."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca import losses, stats
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, NonNegative, Share
from jaxcca._core.model import Traits, static
from jaxcca._core.types import Params, Scalar, Stats
from jaxcca.deep import distinct
from jaxcca.deep.base import PAPER_NETWORKS, DeepModel, Task
from jaxcca.deep.regression import mean_product
from jaxcca.linalg import Whitening
from jaxcca.stats import Moments

CONTRAST = 10.0  # chosen on held-out Multi30K sentences


def track(old: Moments, rows: Array, rho: Scalar) -> tuple[Array, Moments]:
    """Centre a batch on the running mean, and fold it in. The published algorithms average products of centred rows."""
    mean = stats.running(old.mean, rows.mean(0), rho)
    centred = rows - mean[None]
    covariance = stats.running(old.covariance, mean_product(centred, centred), rho)
    return centred, old._replace(mean=mean, covariance=covariance)


def _least_rho(batches: float, floor: float) -> float:
    """For a running average that is worth this many batches."""
    return max((batches - 1) / (batches + 1), floor)


class NOIModel(DeepModel):
    """A model trained by NOI. `DCCANOI` describes the settings."""

    rho: Share | None = None
    ridge: NonNegative = 1e-4
    whitening: Whitening = static(default="newton")
    contrast: NonNegative | None = static(default=None, kw_only=True)
    distinct: bool | None = static(default=None, kw_only=True)

    paper: ClassVar[dict[str, Any]] = PAPER_NETWORKS | {"rho": 0.75}

    def _noi_loss(
        self, params: Params, stats: Stats, batch: Batch, f: Array, g: Array, ff: Array, gg: Array
    ) -> tuple[Array, Stats]:
        """Of centred outputs, which have these running covariances."""
        if stats.earlier is not None:
            rho = jnp.maximum(self._rho(len(f), stats), _least_rho(16 * distinct.FEATURES / len(f), 0.75))
            rest, earlier = distinct.update(params, stats.earlier, f, g, ff.diagonal(), gg.diagonal(), batch.given, rho)
            loss = losses.noi(rest.f, rest.g, jnp.diag(rest.ff), jnp.diag(rest.gg), self.ridge, self.whitening)
            return loss + rest.penalty, stats._replace(earlier=earlier)
        loss = losses.noi(f, g, ff, gg, self.ridge, self.whitening)
        if self._contrast:
            loss += self._contrast * self.n_components * losses.contrastive(f, g, groups=batch.groups)
        return loss, stats

    def init_params(self, key: Array, batch: Batch) -> Params:
        params = super().init_params(key, batch)
        if not self.traits.distinct:
            return params
        return params | distinct.init_predictors(jax.random.fold_in(key, 2), self.n_components, batch)

    def _init_earlier(self, params: Params, batch: Batch, f: Array, g: Array) -> Stats:
        return distinct.init(params, f, g, batch.given) if self.traits.distinct else None

    def settle(self, task: Task) -> Self:
        if self.distinct is None and isinstance(task.start, NOIModel):
            return super().settle(task).replace(distinct=task.start.distinct)
        return super().settle(task)

    def validate(self) -> None:
        super().validate()
        if self.distinct and self.contrast:
            raise InputError("contrast is for retrieval, where repeats do no harm; leave out contrast or distinct")

    def _rho(self, batch_size: int, stats: Stats) -> Scalar:
        """`rho`, or the least that averages over 8 rows a component. Stale statistics slow learning down."""
        if self.rho is not None:
            return self.rho
        rows = 8 * self.n_components + 2 * self._running_columns(stats)
        return _least_rho(rows / batch_size, 0.75 if self.needs_given else 0.0)

    def _running_columns(self, stats: Stats) -> int:
        """The columns of Z whose covariance is a running one."""
        return 0

    @property
    def _suits_tables(self) -> bool:
        """Whether embedding tables and a contrastive term are its default on sparse views."""
        return False

    @property
    def _contrast(self) -> float:
        by_default = CONTRAST * bool(self.tables and self._suits_tables and not self.distinct)
        return by_default if self.contrast is None else self.contrast

    @property
    def traits(self) -> Traits:
        by_default = self._suits_tables and self.linear_start is None and self.encoders is None
        return super().traits._replace(
            embeds_sparse=by_default if self.tables is None else self.tables,
            similarity="cosine" if self._contrast else None,  # whitening would undo some of the contrastive term
            centres_outputs=True,
            distinct=bool(self.distinct) and self.n_components > 1,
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
