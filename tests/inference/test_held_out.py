"""The test on new rows knows the training rows again."""

import numpy as np
import pytest

from jaxcca import (
    CCA,
    InputError,
    fit,
    inference,
)
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


def test_a_test_on_the_training_rows_stops():
    fitted = fit(CCA(1), (X[:200], Y[:200]))
    for rows in (slice(200), slice(100, None), slice(199, None, -3)):
        with pytest.raises(InputError, match="fitted to some of these rows"):
            inference.held_out_test(fitted, (X[rows], Y[rows]))
    assert inference.held_out_test(fitted, (X[200:], Y[200:]))["p"][1] < 0.01


@pytest.mark.parametrize("items", [6, 30])
def test_training_rows_of_likert_items_are_known_and_new_ones_are_not_mistaken(items):
    rows = np.random.default_rng(1).integers(1, 6, (600, items))
    rows[1], rows[301] = rows[0], rows[300]
    seen, new = (np.hsplit(part, 2) for part in np.split(rows, 2))
    fitted = fit(CCA(1), seen)
    with pytest.raises(InputError, match="fitted to some of these rows"):
        inference.held_out_test(fitted, seen)
    assert inference.held_out_test(fitted, new)["p"][1] > 0.01
