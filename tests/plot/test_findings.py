"""Plots of the components."""

import numpy as np
import pytest

import jaxcca
from benchmarks.quality.confounded import Generator
from jaxcca import CCA, fit

pytestmark = pytest.mark.tiny


def test_the_plot_picks_the_column_that_leaks():
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    seen = Generator("linear", 500, 1).draw(5)[0]
    z = seen.z.rename(columns={"z0": "$age_{"}).assign(site=["$a", "b$"] * 250, noise=np.sin(np.arange(500)))
    fitted = fit(CCA(1), seen[:2])
    for column, name in ((None, "$age_{"), ("site", "site"), (2, "noise")):
        ax = jaxcca.plot.leak(fitted, seen[:2], z, column=column)
        ax.figure.canvas.draw()
        assert ax.get_xlabel() == name
