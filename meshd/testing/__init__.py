"""Testing a program: by hand on real workers, or under simulated faults."""

from meshd.testing._launch import Member, launch
from meshd.testing._simulate import Report, simulate

__all__ = ["Member", "Report", "launch", "simulate"]
