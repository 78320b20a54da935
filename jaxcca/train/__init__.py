"""Training on rows that are ready for the networks. Nothing here knows a concrete model.

Read the files in this order:

- `step`: the state, and one gradient step;
- `optimizer`: the default optimiser, and a run's schedule;
- `batches`: which rows each step gets, and how they reach the device;
- `validation`: the score of an epoch, and when to stop;
- `loop`: how a run begins, and the loop over its steps and epochs;
- `runs`: the public `run`, and what a callback is told.
"""

from jaxcca.train.runs import Trained, run
from jaxcca.train.validation import History

__all__ = ["History", "Trained", "run"]
