"""Leading a group, and being its deputy.

groups.py    drives each group's `Failover`. Start here
leader.py    one term as a group's leader
mirror.py    the deputy's copy of a group's files
pipes.py     pipes to the groups of other leaders
readings.py  the views of groups that other hosts lead
"""
