"""One run over the tasks of a Slurm job step. Task 0 leads, so there is no etcd and no election.

leader.py    task 0: it gathers the others, runs the daemon, and ends the step. Start here
follower.py  every other task. The first one on each node runs that node's ranks
meeting.py   the private folder through which they find task 0, and what they say to it
node.py      what task 0 and the followers that run ranks have in common
"""
