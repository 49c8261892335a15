"""Leading groups, and standing by to.

groups.py  drives each group's `Failover`. Start here
leader.py  one term as a group's leader
mirror.py  the deputy's copy of a group's files
"""
