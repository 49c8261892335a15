"""Worker processes and their mailboxes: the core's actions go in, and events come out.

interface.py     what the driver needs of a set of workers, wherever they run
local.py         the set on this host. Start here
member.py        one rank's mailbox and open tickets
processes.py     starting, hearing and reaping the processes
poller.py        one descriptor that stands for many
fork_servers.py  the warm processes that workers are forked from
"""
