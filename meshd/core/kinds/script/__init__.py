"""What to tell the ranks of a script.

kind.py       its life, from the first launch to its exit status. Start here
snapshots.py  when to take a snapshot, and the protocol that takes one
standings.py  where each rank stands: deadlocks, mismatches, and who may choose next
retries.py    when recovering has become pointless
"""
