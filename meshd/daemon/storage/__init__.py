"""What a daemon keeps on disk. docs/guides/recovery.md describes the formats.

group_files.py  one group's image, checkpoints and journal together. Start here
state_file.py   the list of groups
job_files.py    a group's jobs, with their items and results
disk.py         writing that survives a crash, and folders that survive being deleted
"""
