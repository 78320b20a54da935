"""Partial CCA whose scores Z cannot predict."""

from typing import Any

from jaxcca._core.arrays import formula, namespace
from jaxcca.linear import _canonical as canonical
from jaxcca.stats.sums import Blocks, inverse_sqrt
from jaxcca.stats.whitening import whitener


def explained(covariance: Any, views: int, stop: int | None = None) -> Any:
    """The covariance of what columns `views` to `stop` predict of those before them."""
    z = slice(views, stop)
    scale = inverse_sqrt(covariance[z, z].diagonal(), 1e-12)
    root = covariance[:views, z] * scale @ whitener(scale[:, None] * covariance[z, z] * scale, null=1e-6).matrix
    return root @ root.T


@formula("widths", "count", "earlier")
def invariant_cca(
    covariance: Any, widths: tuple[int, int], count: int, strength: Any, earlier: int = 0, penalty: Any = 0.0
) -> tuple[list[Any], Blocks]:
    """Maximise cov(Xa, Yb | Z), with var(Xa | Z) + `strength` × var(E[Xa | Z]) = 1, and the same for Yb.

    `covariance` is that of [X, Y, Z], with X and Y whitened under a ridge. What that took from a column's variance
    of 1 is its ridge here. The last `earlier` columns of Z are features of earlier scores, which have their own
    `penalty`. Returns the weights, and the views' covariances given Z.
    """
    xp, views = namespace(covariance), sum(widths)
    known = explained(covariance, views)
    rest = covariance[:views, :views] - known
    limit = rest + strength * known + xp.diag((1 - covariance.diagonal()[:views]).clip(1e-6))
    if earlier:
        limit += (penalty - strength) * (known - explained(covariance, views, -earlier))
    x, y = spans = slice(widths[0]), slice(widths[0], views)
    wx, wy = (whitener(limit[own, own]).matrix for own in spans)
    u, v = canonical.cca(wx.T @ rest[x, y] @ wy, count, min(widths))[0]
    return [wx @ u, wy @ v], [[rest[a, b] for b in spans] for a in spans]
