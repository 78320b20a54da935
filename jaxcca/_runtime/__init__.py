"""Where work runs: the host or a device, compilation, and memory."""
