"""Saved models and checkpoints. Nothing is pickled, and loading runs no stored code."""
