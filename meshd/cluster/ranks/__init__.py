"""A group's workers on several hosts.

spread.py      the leader's view: its own workers, and a set for each other host. Start here
remote.py      the leader's end of one such set
hosted.py      the other end, which runs the workers
scripts.py     both ends, for a script's ranks
undo_order.py  the order in which hosts undo a script's changes to files
messages.py    what the two ends say to each other
images.py      the programs that this host has been sent
export.py      this host's part of an export
landing.py     other hosts' parts of an export
server.py      answers the other hosts' connections
peer_links.py  makes the lines on which members of two hosts exchange
"""
