"""Training on rows that are ready for the networks. Nothing here knows a concrete model."""

from jaxcca.train.history import History
from jaxcca.train.runs import Trained, run

__all__ = ["History", "Trained", "run"]
