"""`meshd replay`: a failed group, run again from its last commit in one process.

group.py    takes the ranks through the steps and the tasks, in turns
member.py   one rank, with modules and random generators of its own
"""

OWN_STATUS = 200  # is added to the replay's exit status, to tell it from one of the program's
