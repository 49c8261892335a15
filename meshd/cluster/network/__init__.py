"""Connections between hosts. `interface.py` says what the rest of the cluster needs of them."""
