"""A script's state is its whole process, so its commit is a fork.

process.py      taking a snapshot, and waking from it. Start here
descriptors.py  open files, pipes, sockets and shared mappings, which a fork does not copy
changes.py      the journal of what the script does to files, for the daemon to undo
entries.py      what that journal holds
adapters.py     changes to libraries that start threads, or write files unseen
"""
