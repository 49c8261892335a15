"""One rank of a script under `meshd exec`. It may run in another environment's interpreter, and
every script waits for it to start, so it imports only the standard library and the C core.

boot.py, main.py   from the start of the process to the end of the script. Start here
rank.py            its place in the group, and what it tells the daemon
messages.py        what the two say to each other
engine.py          progress and waiting, for every request and thread
matching.py        which message goes to which receive
requests.py        sends, receives and tasks
choices.py         the outcomes that depend on timing, logged for a recovery
redo.py            under --chaos, whether a recovery sends the same again
team.py            collectives
marks.py           what a message says of its contents
places.py          the script's calls and lines, for messages
tracing.py         records each call, under --trace
streams.py         stdout and stderr
libraries.py       what happens as the script imports certain libraries
mpi_finder.py      how it finds our `mpi4py.MPI`
snapshot/          forking, waking, and the journal of changes to files
mpi/               `mpi4py.MPI`
distributed/       a backend for `torch.distributed`
"""
