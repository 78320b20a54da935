"""Plots. They need the extra `plot`."""

from jaxcca.plot._columns import circle, heatmap, loadings, stability
from jaxcca.plot._effects import effects
from jaxcca.plot._findings import correlations, leak, scores, tuning
from jaxcca.plot._layers import similarity
from jaxcca.plot._training import annealing, history, sweep

__all__ = [
    "annealing",
    "circle",
    "correlations",
    "effects",
    "heatmap",
    "history",
    "leak",
    "loadings",
    "scores",
    "similarity",
    "stability",
    "sweep",
    "tuning",
]
