"""Reading tables and lines from files, and writing results to them.

A table passes through three stages. `delimited` (for text) or `formats` (for binary files) reads the cells. `tables`
holds them with their places in the file. `frames` chooses columns, and makes a data frame of numbers and labels.
"""
