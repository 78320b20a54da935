"""The level of a test given a label with many levels, and the chance level of the measures of similarity."""

import pytest

from tests.metrics.test_networks import METHODS, assert_noise_scores_0_and_a_rotation_1
from tests.stats.test_whitening import p_value


def test_the_test_given_many_levels_keeps_its_level_and_has_power():
    assert sum(p_value(seed, 0) <= 0.05 for seed in range(60)) <= 7
    assert p_value(0, 0.5) == 0.01


@pytest.mark.parametrize("shape", [(300, 256), (500, 384), (100, 400), (3000, 64)])
@pytest.mark.parametrize("method", METHODS)
def test_noise_scores_0_and_a_rotation_1(method, shape):
    assert_noise_scores_0_and_a_rotation_1(method, shape)
