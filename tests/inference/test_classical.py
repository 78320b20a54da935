"""The classical tests."""

import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import (
    CCA,
    PCCA,
    fit,
)
from tests.inference.studies import (
    are_seldom_small,
    confounded_views,
)

pytestmark = pytest.mark.tiny


def test_mmreg_matches_r_from_python_and_the_command_line(data_folder, command):
    file = data_folder / "mmreg" / "mmreg.csv"
    table = pd.read_csv(file)
    summary = fit(CCA(1), (table.iloc[:, :3], table.iloc[:, 3:])).summary()
    line = f"fit {file} {file} --columns-a Control:Motivation --columns-b !1:3"
    printed = pd.DataFrame(json.loads(command(f"{line} --json").out)["tests"]).set_index(["test", "dimension"])
    wilks = [
        [0.4640861, 0.7543611, 11.715733, 15, 1634.653, 0],
        [0.1675092, 0.9614300, 2.944459, 8, 1186, 0.002905057],
        [0.1039911, 0.9891858, 2.164612, 3, 594, 0.091092180],
    ]
    for tests in (summary.tests, printed):
        assert_allclose(tests.loc["Wilks"], wilks, atol=1e-6, rtol=1e-6)
        assert_allclose(tests.loc["Hotelling-Lawley", "statistic"], [0.31429738, 0.03980175, 0.01093238], atol=1e-7)
        assert_allclose(tests.loc["Pillai", "statistic"], [0.25424936, 0.03887348, 0.01081416], atol=1e-7)
        assert_allclose(tests.loc["Roy", "statistic"], 0.2153759, atol=1e-7)
    assert_allclose(summary.weights(0).loc[["Control", "Concept"], 1], [1.2538339, -0.3513499], atol=1e-6)
    assert "0.7543611" in command(line).out


@pytest.mark.parametrize("test", ["Wilks", "Pillai", "Hotelling-Lawley"])
def test_independent_views_that_share_a_confound_are_seldom_rejected(test):
    summaries = (fit(PCCA(1), *confounded_views(seed)).summary() for seed in range(8))
    assert are_seldom_small([summary.tests.loc[test, "p"][1] for summary in summaries])
