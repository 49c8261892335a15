"""Every decision, free of I/O and clocks: events in, actions out.

group.py          one group's launches, losses and recoveries. Start here
kinds/            what to publish, for each kind of program
redo.py           whether steps that are run again give the same bits; trial.py provokes that
deadlock.py       when members will wait for ever
jobs/             who gets which of a job's items
pipes/            when a record may leave, and how it arrives exactly once
durability.py     when a reply is safe to send
replacement.py    the steps of a reset, an upgrade, a rollback or a resize
cluster/          who leads a group, who holds its copy, and where its ranks are
"""
