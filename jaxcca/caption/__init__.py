"""Canonical correlation inference (Papasarantopoulos, Jiang and Cohen 2018): writing a sentence for an input.

`learning` trains a `Captioner`: it maps an input x to u(x), and a sentence y to v(y), in one space. `search` then runs
the chains of `jaxcca.decode` to minimise the `energy` of y, whose main term is the cosine of those two.
"""

from jaxcca.caption.captioner import Captioner, Decoded
from jaxcca.caption.learning import train
from jaxcca.caption.retrieved import baselines
from jaxcca.caption.saving import load, save
from jaxcca.caption.scoring import agreement, evaluate
from jaxcca.caption.settings import Settings
from jaxcca.caption.tuning import tune
from jaxcca.decode.phrases import read_phrases

__all__ = [
    "Captioner",
    "Decoded",
    "Settings",
    "agreement",
    "baselines",
    "evaluate",
    "load",
    "read_phrases",
    "save",
    "train",
    "tune",
]
