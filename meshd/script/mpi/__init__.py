"""`mpi4py.MPI`, on the engine. It has the interface of mpi4py 4.1, and none of its code.

module.py              the names that it exports
communicators.py       Comm and Intercomm. Start here. They are made of the next four
context.py             a communicator's state
messages.py            sends, receives and probes, on transfers.py
collectives.py         collectives on buffers
objects.py             collectives on pickles
intracommunicators.py  Intracomm
topologies.py          Cartesian grids and graphs, on layouts.py
requests.py, status.py
parts.py               from a buffer specification to the bytes of a message
memory.py, foreign.py  `MPI.buffer`, and the memory behind a Python object
datatypes.py           Datatype, on typemaps.py, predefined.py and external.py
operations.py          Op
handles.py             what all kinds of handle share, and their attributes
groups.py, info.py, errors.py, pickling.py, environment.py, constants.py, lacking.py
"""
