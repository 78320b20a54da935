"""The measures of retrieval, against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import InputError, metrics


def test_recall_and_reciprocal_rank():
    assert metrics.recall_at_k([1, 2, 4, 8], 2) == 0.5
    assert metrics.mean_reciprocal_rank([1, 2, 4, 8]) == 15 / 32
    with pytest.raises(InputError, match="count from 1"):
        metrics.recall_at_k([0, 1])


def test_bleu_plus_one_by_its_formula():
    # 4 of 5 words match, 2 of 4 bigrams, 1 of 3 trigrams and 0 of 2 four-grams; the reference has 6 words.
    expected = 100 * np.exp(1 - 6 / 5) * (4 / 5 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert_allclose(metrics.bleu_plus_one(["a b c x e", "f g"], ["a b c d e f", "f g"]), (expected + 100) / 2)
