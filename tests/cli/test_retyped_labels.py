"""A label that is typed another way in new rows is still the level that training had."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import PCCA, InputError, fit
from jaxcca.data.tables.labels import as_indicators, new_levels
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, _ = reference.views(60)
A, B = (pd.DataFrame(x).add_prefix(name) for x, name in ((X, "a"), (Y, "b")))


@pytest.mark.parametrize(
    ("level", "typed"),
    [
        ("F", ["f", "F ", "\u00a0f", "Ｆ", "F."]),
        ("São Paulo", ["sa\u0303o  paulo"]),
        ("1", [1.0, "01", "1.0", " 1", True, "TRUE", np.float32(1), "+1"]),
        ("1.0", [1, "1"]),
        ("False", [0, 0.0, "false", "-0"]),
        ("0.5", [".5", "0.50"]),
        ("10000000000000000", [1e16]),
    ],
)
def test_a_label_as_people_type_it_is_the_known_level(level, typed):
    column, levels = pd.Series(typed, dtype=object), [["other", level]]
    assert_array_equal(as_indicators(column, levels, "Z"), [[False, True]] * len(typed))
    assert not new_levels(column, levels)


@pytest.mark.parametrize(
    ("level", "label"), [("5", ".5"), ("1", "-1"), ("20", "2E1"), ("A+", "A-"), (str(2**63), str(2**63 + 1))]
)
def test_another_label_is_still_new(level, label):
    assert len(new_levels([label], [[level]])) == 1


@pytest.mark.parametrize(("known", "label"), [(["F", "f"], "F "), (["01", "1"], 1.0)])
def test_a_label_between_two_levels_stops(known, label):
    assert_array_equal(as_indicators(known, [known], "Z"), np.eye(2))
    with pytest.raises(InputError, match="could be any of"):
        as_indicators([label], [known], "Z", allows_new=True)
    with pytest.raises(InputError, match="could be any of"):
        new_levels([label], [known])


@pytest.mark.parametrize(("levels", "typed"), [(["F", "M"], "f "), ([1, 2], 1.0), ([True, False], 1)])
def test_rows_with_a_retyped_label_keep_their_scores(levels, typed, command):
    z = pd.DataFrame({"site": pd.Categorical(levels * 30)})
    jaxcca.save("m", fitted := fit(PCCA(1), (A, B), z))
    rows, retyped = A[::2] + 2, pd.DataFrame({"site": typed}, A.index[::2])
    expected = fitted.transform(rows, 0, z[::2])
    assert_allclose(fitted.transform(rows, 0, retyped), expected)
    rows.to_csv("a.csv", index=False)
    retyped.to_csv("z.csv", index=False)
    command("transform m a.csv --given z.csv --out scores.csv")
    assert_allclose(pd.read_csv("scores.csv", index_col=0), expected, atol=1e-5)
