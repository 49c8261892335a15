"""The simulator: the real daemon, workers and program in one process, on a virtual clock.

plan.py    the faults that a seed stands for
play.py    runs one plan, and gives a `record`. Start here
world/     what a run shares: time, the faults that are yet to strike, and the checks
host/      a simulated machine: its disk, its worker processes and their hardware
cluster/   several of them, with a network and etcd
search/    tries seeds, compares each record with a fault-free one, and says why they differ
"""
