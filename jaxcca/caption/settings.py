"""The settings of a captioner, with their defaults and those of the paper."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import numpy as np

from jaxcca._core.errors import (
    Count,
    InputError,
    NonNegative,
    Whole,
    Within,
    require_count,
    require_fields,
    require_range,
)

_MOST_STEPS = 10**7  # a chain holds the random numbers of all its proposals at once
_Weight = Annotated[float, Within(0, 1e6)]  # the bound keeps a score finite in float32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """How a captioner learns and searches.

    The defaults were tuned on the validation scenes. For other data, `tune` at least `eta` and `fluency`.

    Attributes:
        n_components: m, the most dimensions of the shared space.
        whitening: "diagonal" is the paper's Figure 1. "ridge" whitens the inputs in full, and gives more weight to
            long and to common phrases.
        ridge: The ridge of that whitening, as a share of the inputs' mean variance.
        interactions: Add the scene features that the paper lacks.
        symmetric: Learn from each scene a second time, with the children's places and names swapped.
        max_phrase: The most words in a phrase of a learned table.
        min_count: How often a phrase or a named feature must occur in training.
        order: The order of the language model.
        history: How many words before each word are compared with the training captions.
        epochs: How long the network behind `consensus` trains, within 100 to 1,000 steps. With 0 there is none.
        seed: Fixes that network's training.
        eta: The score's bonus for each word.
        fluency: The weight of the language model's log probability.
        strictness: What that loses for each word of such history that training never showed. By default, it grows as
            the training captions repeat each other, since a new one is then less likely to be right.
        consensus: The weight of the expected BLEU, if there is a network.
        splice_cost: The weight of `Sentence.splice`, the signs that a caption is no whole sentence.
        shortfall_cost: The weight of `Sentence.shortfall`, which tells of a fragment or a misplaced word in any text.
        length_cost: The weight of the log probability of the caption's length, as training predicts it from the input.
            By default, `train` sets these three by the share of its captions that are unlike all others.
        proposal: "backoff" or "published", as in `decode.backoff_proposal` and `decode.published_proposal`.
        cool_eta: Divide the bonus by the temperature, like the rest of the score. The paper does not.
        word_cost: What a chain pays for each word, at any temperature. It keeps a hot chain from running long, and is
            no part of the score.
        prior: The weight of the log probability that steers a chain in the same way. With 1, a hot chain wanders among
            likely sentences, and not among all strings of words.
        start: Chains start at the "best" training captions for the input, or at "random" ones.
        chains: How many run for each input.
        start_temperature: The temperature of the first proposal.
        stop_temperature: A chain ends below it.
        cooling: The factor on the temperature after each proposal, from the start down to the stop.
        min_length: The fewest words. By default, what all but a twentieth of the training captions have.
        max_length: The most words. By default, one more than all but a thousandth of the training captions have,
            leaving out any that are three times as long as most.
    """

    n_components: Count = 320
    whitening: Literal["ridge", "diagonal"] = "ridge"
    ridge: NonNegative = 0.12
    interactions: bool = True
    symmetric: bool = True
    max_phrase: Count = 4
    min_count: Count = 4
    order: Count = 5
    history: Whole = 6
    epochs: Whole = 12
    seed: Whole = 0

    eta: Annotated[float, Within(-1e6, 1e6)] = 0.01
    fluency: _Weight = 0.003
    strictness: _Weight | None = None
    consensus: _Weight = 0.025
    splice_cost: _Weight | None = None
    shortfall_cost: _Weight | None = None
    length_cost: _Weight | None = None
    proposal: Literal["backoff", "published"] = "backoff"
    cool_eta: bool = True
    word_cost: _Weight = 0.0
    prior: _Weight = 1.0
    start: Literal["best", "random"] = "best"
    chains: Count = 4
    start_temperature: float = 0.04
    stop_temperature: Annotated[float, Within(1e-12)] = 0.004
    cooling: Annotated[float, Within(1e-6, 1)] = 0.995
    min_length: Count | None = None
    max_length: int | None = None

    @classmethod
    def published(cls, **changes: Any) -> "Settings":
        """Return the paper's method, with its misprints corrected. m, η, the stop and `word_cost` suit our phrases.

        Args:
            changes: Any to set otherwise.

        Returns:
            The settings.
        """
        paper = cls(
            n_components=300,
            whitening="diagonal",
            interactions=False,
            symmetric=False,
            max_phrase=7,
            min_count=3,
            order=1,
            history=0,
            epochs=0,
            eta=0.01,
            fluency=0.0,
            strictness=0.0,
            consensus=0.0,
            splice_cost=0.0,
            shortfall_cost=0.0,
            length_cost=0.0,
            proposal="published",
            cool_eta=False,
            word_cost=4.5,
            prior=0.0,
            start="random",
            chains=1,
            start_temperature=10_000.0,
            stop_temperature=0.003,
            cooling=0.995,
            min_length=1,
        )
        return dataclasses.replace(paper, **changes)

    def __post_init__(self) -> None:
        require_fields(self)
        if self.max_length is not None:
            require_count("max_length", self.max_length, self.min_length or 1)
        require_range("start_temperature", self.start_temperature, self.stop_temperature)
        if self.steps > _MOST_STEPS:
            raise InputError(f"cooling={self.cooling} takes {self.steps:,} proposals to reach the stop; lower it")

    @property
    def window(self) -> int:
        """The longest n-gram that fluency looks at."""
        return max(self.order, self.history + 1)

    @property
    def steps(self) -> int:
        """The number of proposals in a chain."""
        return 1 + int(math.log(self.stop_temperature / self.start_temperature) / math.log(self.cooling))

    def temperatures(self) -> np.ndarray:
        """Return the cooling schedule.

        Returns:
            The temperature of each proposal.
        """
        return (self.start_temperature * self.cooling ** np.arange(self.steps)).astype(np.float32)


# For captions that follow a few patterns, and for wholly open text. They were chosen on validation scenes, photographs
# and translations. The signs of a splice weigh little in open text, and the costs make up for that.
_COSTS = {"splice_cost": (0.06, 0.56), "shortfall_cost": (0.0, 0.1), "length_cost": (0.0, 0.3)}


def with_costs(settings: Settings, openness: float) -> Settings:
    """Return the settings with the costs that are None filled in, for text whose `openness` is from 0 to 1."""
    costs: dict[str, Any] = {}
    for name, (if_patterned, if_open) in _COSTS.items():
        if getattr(settings, name) is None:
            costs[name] = round(if_patterned + openness * (if_open - if_patterned), 3)
    return dataclasses.replace(settings, **costs)


# These fix what training learns, and cannot change afterwards.
LEARNED = (
    "whitening",
    "ridge",
    "interactions",
    "symmetric",
    "max_phrase",
    "min_count",
    "order",
    "history",
    "epochs",
    "seed",
)
