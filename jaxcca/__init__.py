"""Canonical correlation analysis in JAX: linear, deep and partial."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcca import (
        caption,
        data,
        estimators,
        inference,
        linalg,
        linear,
        metrics,
        plot,
        retrieval,
        scenes,
        stats,
        words,
    )
    from jaxcca.data.stream import Stream
    from jaxcca.data.text import TextFeatures
    from jaxcca.deep.bcn import BCN
    from jaxcca.deep.dcca import DCCA
    from jaxcca.deep.dcca_ey import DCCAEY
    from jaxcca.deep.dcca_noi import DCCANOI
    from jaxcca.deep.dcca_sdl import DCCASDL
    from jaxcca.deep.dccae import DCCAE
    from jaxcca.deep.dpcca import DPCCA
    from jaxcca.deep.dpcca_online import OnlineDPCCA
    from jaxcca.deep.image_pivot import ImagePivot
    from jaxcca.errors import DivergenceError, InputError, JaxccaWarning
    from jaxcca.linear.canonical import CCA
    from jaxcca.linear.generalized import GCCA
    from jaxcca.linear.kernelized import KCCA
    from jaxcca.linear.lasso import SparseCCA
    from jaxcca.linear.nonparametric import NCCA
    from jaxcca.linear.partial import PCCA
    from jaxcca.linear.pls import PLS
    from jaxcca.linear.probabilistic import PPCCA
    from jaxcca.protocol import Batch
    from jaxcca.train.fitted import Fitted
    from jaxcca.train.fitting import fit
    from jaxcca.train.saving import load, save
    from jaxcca.train.sweeping import sweep
    from jaxcca.train.update import init, step

__version__ = "0.1.0"

__all__ = [
    "BCN",
    "CCA",
    "DCCA",
    "DCCAE",
    "DCCAEY",
    "DCCANOI",
    "DCCASDL",
    "DPCCA",
    "GCCA",
    "KCCA",
    "NCCA",
    "PCCA",
    "PLS",
    "PPCCA",
    "Batch",
    "DivergenceError",
    "Fitted",
    "ImagePivot",
    "InputError",
    "JaxccaWarning",
    "OnlineDPCCA",
    "SparseCCA",
    "Stream",
    "TextFeatures",
    "caption",
    "data",
    "estimators",
    "fit",
    "inference",
    "init",
    "linalg",
    "linear",
    "load",
    "metrics",
    "plot",
    "retrieval",
    "save",
    "scenes",
    "stats",
    "step",
    "sweep",
    "words",
]

# Names load on first use, so that `jaxcca --help` does not wait for JAX.
_HOMES = {
    "data.stream": ["Stream"],
    "data.text": ["TextFeatures"],
    "deep.bcn": ["BCN"],
    "deep.dcca": ["DCCA"],
    "deep.dcca_ey": ["DCCAEY"],
    "deep.dcca_noi": ["DCCANOI"],
    "deep.dcca_sdl": ["DCCASDL"],
    "deep.dccae": ["DCCAE"],
    "deep.dpcca": ["DPCCA"],
    "deep.dpcca_online": ["OnlineDPCCA"],
    "deep.image_pivot": ["ImagePivot"],
    "errors": ["DivergenceError", "InputError", "JaxccaWarning"],
    "linear.canonical": ["CCA"],
    "linear.generalized": ["GCCA"],
    "linear.kernelized": ["KCCA"],
    "linear.lasso": ["SparseCCA"],
    "linear.nonparametric": ["NCCA"],
    "linear.partial": ["PCCA"],
    "linear.pls": ["PLS"],
    "linear.probabilistic": ["PPCCA"],
    "protocol": ["Batch"],
    "train.fitted": ["Fitted"],
    "train.fitting": ["fit"],
    "train.saving": ["load", "save"],
    "train.sweeping": ["sweep"],
    "train.update": ["init", "step"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxcca' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxcca.{home}"), name)
    return importlib.import_module(f"jaxcca.{name}")


def __dir__() -> list[str]:
    return __all__
