"""Long checks of text features and of word similarity. The tests have a quick sample of each."""

import functools

import numpy as np
import pytest

import jaxcca
from benchmarks.quality import scripts
from jaxcca import CCA, DPCCA, fit
from tests.data.test_text import recall
from tests.words.test_simlex import simulated_gain


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_a_script_does_as_well_without_its_spaces(script, data_folder):
    english, german = (own[8000:13_000] for own in jaxcca.data.load_multi30k(data_folder / "multi30k").views)
    spaced = scripts.respelled(german, script, seed=3)
    recall = functools.partial(scripts.recall, functools.partial(fit, CCA(256)), english, held=1000)
    assert recall([sentence.replace(" ", "") for sentence in spaced]) >= recall(spaced) - 0.02


@pytest.mark.filterwarnings("ignore:.*unknown words")
def test_multi30k_retrieval_with_the_default_dpcca(data_folder):
    train, held = (jaxcca.data.load_multi30k(data_folder / "multi30k", split) for split in ("train", "val"))
    assert min(recall(fit(DPCCA(256), train.views, train.given, epochs=1), *held.views)) >= 0.97


def test_the_interval_of_a_gain_covers_the_truth_and_allows_for_the_choice():
    gains, lows, highs = np.transpose([simulated_gain(seed, [1.0] * 9) for seed in range(30)])  # no candidate is better
    assert abs(gains.mean()) < 0.02
    assert np.mean((lows < 0) & (highs > 0)) >= 0.9
