"""The linear CCA that orders and decorrelates the outputs of a deep model's encoders."""

import jax

from jaxcca._core.arrays import all_finite, formula, namespace, on_device
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.types import Pair, Scalar
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import Solution, Structure
from jaxcca.linear._dense import of_many, of_pair, of_rows
from jaxcca.linear._joint import Joint
from jaxcca.stats.repeats import repeated_shares
from jaxcca.stats.whitening import residuals

_REPEAT_ROWS = 4096  # enough to see whether one score repeats another


@formula("count", "pairs", "distinct")
def of_outputs(outputs: Rows, count: int, pairs: tuple[Pair, ...], distinct: bool = False) -> Solution:
    """It can be traced, and then checks nothing: follow it with `require_rank`."""
    if not on_device(outputs):
        require_finite(outputs)
    if outputs.present is not None:
        return of_rows(outputs, count, pairs)._replace(structure=Structure())
    solution = of_joint(joint := Joint.of(outputs), count, pairs)
    if not distinct:
        return solution

    sample = jax.tree.map(lambda x: x[:: max(outputs.size // _REPEAT_ROWS, 1)], outputs)

    def repetition(head: Solution) -> Scalar:
        scores = (project(x) for project, x in zip(head.projections, sample.views, strict=True))
        rests = (x if sample.given is None else residuals(x, sample.given, sample.weights) for x in scores)
        return sum(repeated_shares(x).clip(min=0).sum() for x in rests)

    # CCA may turn or swap components that correlate about equally, and so undo what the training did.
    unturned = as_trained(joint, solution)
    is_better = repetition(unturned) < repetition(solution) - 0.02
    return jax.tree.map(lambda a, b: namespace(outputs).where(is_better, a, b), unturned, solution)


def as_trained(joint: Joint, solution: Solution) -> Solution:
    """In place of this solution, the outputs in their own order."""
    weights, rho = canonical.in_order(joint.blocks)
    return solution._replace(
        projections=tuple(b.then(w) for b, w in zip(joint.bases, weights, strict=True)), correlations=rho
    )


def of_joint(joint: Joint, count: int, pairs: tuple[Pair, ...]) -> Solution:
    solution = of_pair(joint, count) if len(joint.bases) == 2 else of_many(joint, count, pairs)
    return solution._replace(structure=Structure())  # loadings on the outputs would mean nothing to a user


def require_rank(count: int, rank: Scalar, outputs: Rows | None = None) -> None:
    if (rank := int(rank)) < count:
        require_finite(outputs)
        raise RankError(
            f"n_components={count} is more than the rank of the networks' outputs, which is {rank}; "
            "use fewer components, wider layers, more rows or a lower learning rate",
            rank,
        )


def require_finite(outputs: Rows | None) -> None:
    if outputs is not None and not all_finite(outputs):
        raise InputError("the networks' outputs are not finite; lower the learning rate, or check your encoders")
