"""Spiking chips: describe a `Network`, and run it on `Chips` with a host in the loop."""

from .host import Chips
from .network import Network

__all__ = ["Chips", "Network"]
