"""What a worker or a script's rank does so that its user can look inside it.

stacks.py   writes its stack when the daemon asks
prompt.py   `breakpoint()`, with the prompt on the daemon's terminal
spans.py    records where its time goes, for `--trace`
"""
