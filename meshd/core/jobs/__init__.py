"""A group's jobs. They outlast its epochs, and its resets and upgrades too.

queue.py    who gets which items, what a loss costs, and what must be written. Start here
job.py      one job's items, and what is known of it for certain
records.py  what a job's journal holds
"""
