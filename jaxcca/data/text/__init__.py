"""Sentences become matrices. Begin with `vocabulary`."""
