"""Processes, timers and files, on trio. It carries out what `meshd.core` decides.

service.py       what clients can ask of the daemon
registry.py      its groups by name
driver.py        the loop between one group's core, its workers and its files. Start here
workers/         worker processes and their mailboxes
scripts/         a script's ranks and snapshots
jobs.py          one group's jobs; job_service.py is what clients can ask about them
plumbing.py      carries records between groups
commit_store.py  the memory that commits live in
storage/         images, checkpoints, journals and the state file
"""
