"""Deep CCA with a stochastic decorrelation loss."""

from typing import Any, ClassVar, Literal

from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative, Share
from jaxcca._core.model import register, static
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import PAPER_NETWORKS, DeepModel
from jaxcca.stats import running


@register("dcca-sdl", "Deep CCA with a soft decorrelation penalty in place of whitening")
class DCCASDL(DeepModel):
    """Minimise ½|F - G|² of standardised outputs, plus a penalty on their correlations within each view.

    (Chang, Xiang and Hospedales 2017.) Nothing is inverted.

    It has the settings of `DeepModel`, and these.

    Args:
        decorrelation: The penalty's weight, which is divided by √n_components.
        rho: The share of the running correlation matrices that each step keeps.
        penalty: "absolute" is the paper's L1 norm. That prefers a few large correlations to many small ones, and so
            lets components repeat. "squared" does not.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.DCCASDL(n_components=4, hidden=(32,)), (left, right), epochs=2).correlations.shape
    (4,)
    """

    decorrelation: NonNegative = 0.4
    rho: Share = 0.1
    penalty: Literal["squared", "absolute"] = static(default="squared", kw_only=True)

    paper: ClassVar[dict[str, Any]] = PAPER_NETWORKS | {"penalty": "absolute"}

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        f, g = self.outputs(params, batch, key)
        within = running(stats, losses.own_correlations(f, g), self.rho)
        return losses.sdl(f, g, self.decorrelation, within, self.penalty), within

    def init_stats(self, params: Params, batch: Batch) -> Stats:
        return losses.own_correlations(*self.outputs(params, batch))
