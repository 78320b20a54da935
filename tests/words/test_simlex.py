"""Scoring vectors against ratings of similarity."""

import math

import numpy as np
import pytest

from jaxcca import words
from jaxcca.words import SimLex, Vectors


def fan(*angles):
    return Vectors("oabcdefgh"[: len(angles) + 1], [[math.cos(angle), math.sin(angle)] for angle in (0, *angles)])


def test_similarity_and_coverage():
    simlex = SimLex([("o", word) for word in "abcdz"], np.array([4.0, 3, 1, 2, 9]))
    assert words.similarity(fan(0.1, 0.2, 0.3, 0.4), simlex) == {"all": pytest.approx(0.8), "coverage": 0.8}


def test_two_fold_tuning_never_scores_the_half_that_it_chose_on():
    rng = np.random.default_rng(0)
    names = [f"w{i}" for i in range(400)]
    simlex = SimLex(list(zip(names[::2], names[1::2], strict=True)), rng.random(200))
    noise = [Vectors(names, rng.normal(size=(400, 5))) for _ in range(200)]
    assert max(words.similarity(vectors, simlex)["all"] for vectors in noise) > 0.15
    assert abs(words.two_fold(noise, simlex)["all"]) < 0.12
    truth = Vectors(names, np.c_[np.ones(400), np.c_[np.zeros(200), 1 - simlex.ratings].ravel()])
    assert words.two_fold([*noise, truth], simlex)["all"] == pytest.approx(1)


def test_simlex_files(data_folder):
    original = words.read_simlex(data_folder / "simlex" / "SimLex-999.txt")
    assert (original.pairs[1], original.ratings[1]) == (("smart", "intelligent"), 9.2)
    for language in ("english", "german", "italian", "russian"):
        assert words.read_simlex(data_folder / "simlex" / f"simlex-{language}.txt").parts == original.parts
    scores = words.similarity(words.read_vectors(data_folder / "words" / "en_glove6B_50d.npz"), original)
    assert scores["all"] == pytest.approx(0.265, abs=0.005)  # as commonly reported for these vectors


def simulated_gain(seed, noises):
    """Return `gain` for vectors on a circle whose angles are the truth plus each noise. The first is the baseline."""
    rng = np.random.default_rng(seed)
    truth = rng.uniform(0, 3, 120)
    names = [str(i) for i in range(121)]
    all_angles = (np.r_[0, (truth + noise * rng.normal(size=120)).clip(0, 3.1)] for noise in noises)
    baseline, *candidates = (Vectors(names, np.c_[np.cos(angles), np.sin(angles)]) for angles in all_angles)
    return words.gain(candidates, baseline, SimLex([("0", word) for word in names[1:]], -truth), draws=60)["all"]


def test_the_interval_of_a_gain_covers_zero_if_no_candidate_is_better():
    _, low, high = simulated_gain(0, [1.0] * 9)
    assert low < 0 < high


def test_a_gain_is_found_among_candidates_that_have_none():
    mean, low, high = simulated_gain(0, [1.0, 1.0, 0.0, 2.0])
    assert 0.2 < low < mean < high < 0.6
