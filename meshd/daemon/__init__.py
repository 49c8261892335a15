"""Processes, timers and files, on trio. It carries out what `meshd.core` decides.

service.py       what clients can ask of the daemon
registry.py      its groups by name
driver.py        the loop between one group's core, its workers and its files. Start here
workers/         worker processes and their mailboxes
scripts/         a script's ranks and snapshots
commit_store.py  the memory that commits live in
storage/         images, checkpoints, journals and the state file
"""
