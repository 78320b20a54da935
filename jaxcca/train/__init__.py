"""The pure step, the optimiser and the loop over epochs. Nothing here knows a concrete model."""
