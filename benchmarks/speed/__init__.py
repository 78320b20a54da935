"""Time and memory, with no peer."""
