"""The main jobs on synthetic data: timed on the default device, or compiled for a card that is not here."""
