"""Training on rows that are ready for the networks. Nothing here knows a concrete model.

Read the files in this order:

- `step`: the state, and one gradient step;
- `optimizer`: the default optimiser, and a run's schedule;
- `batches`: which rows each step gets, and how they reach the device;
- `validation`: the score of an epoch, and when to stop;
- `loop`: the loop over steps and epochs;
- `runs`: how a run begins, and the public `run`.
"""

from jaxcca.train.runs import Trained, run
from jaxcca.train.validation import History

__all__ = ["History", "Trained", "run"]
