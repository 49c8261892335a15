"""A group's workers on several hosts.

spread.py      the leader's view: its own workers, and a set for each other host. Start here
remote.py      the leader's end of one such set
hosted.py      the other end, which runs the workers
peer_links.py  the connections that rounds travel on, straight from host to host
"""
