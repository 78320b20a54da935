"""The linear CCA that orders and decorrelates the outputs of a deep model's encoders."""

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.types import Pair, Scalar
from jaxcca._runtime.arrays import all_finite, formula, on_device
from jaxcca.linear._base import Solution, Structure
from jaxcca.linear._dense import of_many, of_pair, of_rows
from jaxcca.linear._joint import Joint


@formula("count", "pairs")
def of_outputs(outputs: Rows, count: int, pairs: tuple[Pair, ...]) -> Solution:
    """It can be traced, and then checks nothing: follow it with `require_rank`."""
    if not on_device(outputs):
        require_finite(outputs)
    if outputs.present is None:
        return of_joint(Joint.of(outputs), count, pairs)
    return of_rows(outputs, count, pairs)._replace(structure=Structure())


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
