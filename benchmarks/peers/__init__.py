"""Beside other libraries, in the same run."""
