"""Groups across hosts.

etcd says which hosts are alive, and for each group who leads it and where its ranks are
(`directory`). The leader runs an ordinary daemon for the group (`lead`), whose crew (`lead_crew`)
reaches the ranks elsewhere through an `outpost` on each of their hosts. That daemon's state folder
is copied to a deputy (`mirror`) before anything is acknowledged, so taking over is just a daemon's
restart. Rounds go straight from host to host (`crossing`). Start at `cluster.py`.
"""
