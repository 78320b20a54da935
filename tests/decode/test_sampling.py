"""The sampler against brute force."""

import numpy as np
import pytest

from jaxcca import decode
from tests.decode.two_words import (
    CORPUS,
    ENERGY,
    LENGTHS,
    ORDER,
    SPACE,
    distance_from_target,
    exact_scores,
    kneser_ney,
)


@pytest.mark.tiny
def test_the_chain_samples_the_exact_distribution():
    assert distance_from_target(ENERGY, exact_scores() / 0.5) < 0.02
    steered = exact_scores() / 0.5 - 0.7 * LENGTHS + 0.5 * np.array(list(map(kneser_ney(CORPUS, ORDER), SPACE)))
    options = {"eta": 0.3, "word_cost": 1.0, "prior": 0.5, "proposal": decode.published_proposal}
    assert distance_from_target(ENERGY, steered, **options) < 0.02
