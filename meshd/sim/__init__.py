"""The simulator: the real daemon, workers and program in one process, on a virtual clock.

`plan` draws a seed's faults, `play` runs them in a `world`, `search` compares the record with a
fault-free one, and `diagnosis` says why they differ.
"""
