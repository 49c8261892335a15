"""A group's records: those that it has pushed, and those that wait for it.

ends.py      a group's outbox and inbox together, and when a record may leave. Start here
outbox.py    numbered records, until every consumer has them and followers have had their time
inbox.py     records that have arrived, until they are consumed
topology.py  which groups fit together, and when they wait for each other for ever

`core/pipe_records.py` has what a journal holds of all this, and what groups send each other.
"""
