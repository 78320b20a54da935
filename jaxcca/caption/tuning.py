"""Choosing m, η and the other settings of the search on validation data."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxcca._core.errors import InputError
from jaxcca.caption.captioner import Captioner
from jaxcca.caption.scoring import References, evaluate
from jaxcca.selection import choose

# A change in one of these rebuilds the decoder's lookup tables, so the grid varies them least often.
_SLOW_TO_CHANGE = ("n_components", "max_length", "strictness")


class Tuned(NamedTuple):
    """The best captioner, and a data frame with each setting's scores."""

    captioner: Captioner
    table: Any


def tune(
    captioner: Captioner,
    inputs: Any,
    references: References,
    *,
    min_distinct: float = 0.0,
    seed: int = 0,
    **grid: Sequence[Any],
) -> Tuned:
    """Decode held-out inputs with every combination of some settings.

    Args:
        captioner: A trained captioner. Its components are nested, so a smaller m needs no training.
        inputs: Held-out inputs.
        references: Their captions.
        min_distinct: The best must have at least this many distinct captions, as a share of the inputs. BLEU alone
            favours repeating a few safe ones.
        seed: As in `Captioner.decode`.
        grid: Values to try, as in `n_components=[60, 120], eta=[0, 0.01]`.

    Returns:
        The captioner with the highest BLEU, and each combination's measures.
    """
    import pandas as pd  # slow to import

    if not grid or not all(map(_is_list_of_values, grid.values())):
        raise InputError("give each setting to try a list of values, as in eta=[0, 0.01]")
    names = sorted(grid, key=lambda name: name not in _SLOW_TO_CHANGE)
    combinations = itertools.product(*(grid[name] for name in names))
    points = [dict(zip(names, values, strict=True)) for values in combinations]
    candidates = [captioner.replace(**point) for point in points]
    rows = []
    for point, candidate in zip(points, candidates, strict=True):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*reached max_length")  # the table says so
            decoded = candidate.search(inputs, seed=seed)
        scores = evaluate([captions[0] for captions in decoded.captions], references)
        rows.append(point | scores | {"at_limit": int(decoded.at_limit.sum())})
    table = pd.DataFrame(rows)
    is_varied = table["distinct"] >= min_distinct * len(references)
    if not is_varied.any():
        raise InputError(
            f"no setting has {min_distinct:.0%} distinct captions; the most is {table['distinct'].max()} of "
            f"{len(references)}: lower min_distinct, or try a lower fluency"
        )
    return Tuned(candidates[choose(table["BLEU"].where(is_varied))], table)


def _is_list_of_values(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str) and len(values) > 0
