"""`fit`, its stages and its result. Begin with `fit.py`, which names the stages in order."""
