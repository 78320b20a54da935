"""The map of pairs, against a dense matrix."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcca.decode.pairs import PairMap


@pytest.mark.parametrize("seed", range(3))
def test_the_pair_map_equals_the_dense_table(seed):
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 99, (200, 60)) * (rng.random((200, 60)) < rng.random((200, 1)) ** 6)
    lookup = PairMap.of(*np.nonzero(dense), dense[dense > 0], dense.shape)
    assert_array_equal(lookup(*np.indices(dense.shape)), dense)
