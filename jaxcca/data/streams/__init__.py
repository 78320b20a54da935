"""Rows that are not all in this process's memory: in chunks, on disk, or in other processes. Begin with `stream`."""
