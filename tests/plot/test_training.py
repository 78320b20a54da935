"""Plots of a sweep and of the decoder."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca.decode import Trace
from jaxcca.train.sweep import Sweep

pytestmark = pytest.mark.tiny


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure", reason="install the extra 'plot'").Figure().subplots()


def test_a_sweep_has_a_line_through_the_best_scores_for_each_value(ax):
    table = pd.DataFrame({"rate": [0.1, 0.01, 0.1, 0.1], "rho": [0.5, 0.5, 0.5, 0.9], "score": [1.0, 2.0, 3.0, 4.0]})
    jaxcca.plot.sweep(Sweep(table, None, {}, ()), "rate", by="rho", ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.1", "0.01"]
    assert [label.get_text() for label in ax.get_legend().texts] == ["0.5", "0.9"]
    assert list(ax.lines[0].get_ydata()) == [3, 2]


def test_annealing_shows_the_share_accepted_in_each_stage(ax):
    steps = np.arange(40)
    jaxcca.plot.annealing(Trace(np.geomspace(9, 1, 40), np.sqrt(steps), steps % 2 == 0), ax=ax)
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), [0.5] * 20)
