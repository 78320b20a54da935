"""Every function takes a study as its author states it, and says what is wrong with a slip."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import (
    CCA,
    DCCANOI,
    PCCA,
    InputError,
    JaxccaWarning,
    SparseCCA,
    fit,
    inference,
)
from jaxcca.inference import bootstrap, choose_ridge, cross_validate, permutation_test
from tests import reference
from tests.inference.studies import (
    noise,
    related,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


ROWS = np.arange(240)


DESIGNS = {
    "sample_weight": (1.0 + ROWS % 3, "independent"),
    "groups": (ROWS % 40, "40 groups"),
    "blocks": (ROWS % 4, "within 4 blocks"),
    "coordinates": (np.c_[ROWS % 15, ROWS // 15], "places on a map"),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_every_function_takes_the_study(name):
    (values, said), (x, y), z = DESIGNS[name], related(480), noise(480, 2, seed=1)[0]
    views, given, design = (x[:240], y[:240]), z[:240], {name: values}
    other = fit(PCCA(1), (x[240:], y[240:]), z[240:])
    methods = [
        fit(PCCA(1), views, given, **design).summary().held_out_method,
        permutation_test(PCCA(1), views, given, permutations=19, **design).method,
        bootstrap(PCCA(1), views, given, draws=5, **design).correlations.attrs["method"],
        cross_validate(PCCA(1), views, given, **design).attrs["method"],
        inference.choose_ridge(PCCA(1), views, given, ridges=[0.1, 1], **design)[1].attrs["method"],
        inference.held_out_test(other, views, given, **design).attrs["method"],
        inference.leak(other, views, given, **design).attrs["method"],
    ]
    assert all(said in method for method in methods)
    assert inference.stability(SparseCCA(1, keep=1), views, draws=4, **design)[0][1].sum() == pytest.approx(1)
    assert (inference.importance(other, views, given, **design)[0][1] > 0).all()
    labelled = (x[:240], pd.Categorical(y[:240, 0] > 0))
    counts = inference.confusion(fit(CCA(1), labelled), labelled, **design)
    assert counts.to_numpy().sum() == (480 if name == "sample_weight" else 240)
    for call in (fit, permutation_test):
        with pytest.raises(InputError, match="row counts differ"):
            call(PCCA(1), views, given, **{name: values[:-1]})


def test_the_command_takes_the_study(command):
    x, y = related(240)
    columns = {"w": DESIGNS["sample_weight"][0], "east": ROWS % 15, "north": ROWS // 15, "stratum": ROWS % 4}
    pd.DataFrame(x).add_prefix("x").assign(**columns).to_csv("x.csv", index=False)
    pd.DataFrame(y).add_prefix("y").to_csv("y.csv", index=False)
    pd.DataFrame({"weight": columns["w"]}).to_csv("w.csv", index=False)
    design = {name: DESIGNS[name][0] for name in ("sample_weight", "blocks", "coordinates")}
    expected = permutation_test(CCA(2), (x, y), permutations=99, **design)
    line = "fit x.csv y.csv --components 2 --coordinates east,north --blocks stratum --permutations 99 --json"
    for options in ("--weights w", "--weights w.csv --columns-a x0:x2"):
        found = json.loads(command(f"{line} {options}").out)
        assert_allclose(found["correlations"], expected.table["correlation"], atol=1e-6)
        assert_allclose([row["p"] for row in found["permutation_test"]], expected.table["p"])


def test_designs_that_cannot_be_tested_say_so():
    views = noise(5001, 1, 1)
    for design, message in [
        ({"coordinates": np.arange(5001)}, "limit is 5,000"),
        ({"coordinates": np.zeros(5001)}, "not a place for each row"),
        ({"coordinates": np.arange(5001), "dependence": "series"}, "leave out dependence"),
    ]:
        with pytest.raises(InputError, match=message):
            permutation_test(CCA(1), views, **design)
    unit = np.arange(5001) % 30
    with pytest.warns(JaxccaWarning, match="2 groups.*start again in each block"):
        permutation_test(CCA(1), views, groups=unit % 2, blocks=unit // 2, permutations=19)


def test_groups_do_not_shuffle_the_pairs_of_a_table():
    shared, x, y = noise(2000, 1, 3, 3)
    x, y = np.c_[shared**2, x], np.c_[shared, y]
    fitted = fit(DCCANOI(1, hidden=(32,)), (x[:1500], y[:1500]), groups=np.arange(1500) % 20, epochs=60)
    assert reference.correlations(fitted.transform(x[1500:]), fitted.transform(y[1500:], 1))[0] > 0.7


def test_slips_get_short_messages():
    x, y = pd.DataFrame(X), pd.DataFrame(Y)
    for slip, message in [
        (lambda: fit((x, y), CCA(2)), "<tuple> is not a model"),
        (lambda: choose_ridge((x, y), CCA(2)), "<tuple> is not a model"),
        (lambda: fit(CCA(2), (x, y)).transform(x, y), "view=<DataFrame>"),
        (lambda: fit(CCA(2, "cv"), (x, y)), "choose_ridge"),
    ]:
        with pytest.raises(InputError, match=message):
            slip()


def test_a_model_in_place_of_a_result_and_the_reverse():
    views, model = (X, Y), CCA(1)
    for draw in (jaxcca.plot.correlations, jaxcca.plot.loadings, jaxcca.plot.history):
        with pytest.raises(InputError, match="cannot plot a CCA here; pass the result of"):
            draw(model)
    with pytest.raises(InputError, match=r"pass fitted\.model"):
        bootstrap(fit(model, views), views)


@pytest.mark.parametrize("column", [X[:, 0], 32 - 1.8 * X[:, 0]])
def test_one_column_in_both_views_stops_the_fit(column):
    with pytest.raises(InputError, match="'column 1' of view 0 and 'copy' of view 1 are one column"):
        fit(CCA(1), (X, pd.DataFrame(Y).assign(copy=column)))


def test_a_deep_model_of_four_rows_gets_a_warning():
    with pytest.warns(JaxccaWarning, match="any 4 rows"):
        fit(DCCANOI(1, hidden=(4,)), (X[:4], Y[:4]), epochs=0)
