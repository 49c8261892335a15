"""What a daemon keeps on disk. docs/recovery.md describes the formats.

group_files.py  one group's image, checkpoints and journal together. Start here
state_file.py   the list of groups
disk.py         writing that survives a crash, and folders that survive being deleted
"""
