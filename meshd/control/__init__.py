"""The control socket and its clients."""
