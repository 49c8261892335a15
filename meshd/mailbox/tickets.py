"""What a ticket can ask for, and how it can end."""

from enum import Enum, IntEnum, auto

from meshd import native

U32_MAX = 0xFFFFFFFF

OP_TASK = 0
OP_INIT = 1
OP_REQUEST = 2
PROGRAM_OPS = range(3, 254)
OP_ITEM = 254  # what `task` is given for a job's item, in a program without `item`

# These mean something only on a ticket with a limit.
OP_COMMIT = 254
OP_EXPORT = 255
OP_INPUT = 256
OP_READINGS = 257
OP_LEASE = 258
OP_RECORDS = 259

R_NONE = 0
R_BAD_OP = U32_MAX

# The daemon's own tickets carry the step limit in force. That turns op 0 into a grant, and is
# what tells the runtime's ops from a client's unknown ones. All other tickets carry this.
NO_LIMIT = native.NO_LIMIT


class TicketKind(Enum):
    INIT = auto()
    GRANT = auto()
    TASK = auto()  # one of the program's own ops
    REQUEST = auto()
    INPUT = auto()
    READINGS = auto()
    LEASE = auto()  # of a job's items
    RECORDS = auto()  # from the inbox
    COMMIT = auto()
    EXPORT = auto()


_KINDS_WITH_A_LIMIT = {
    OP_TASK: TicketKind.GRANT,
    OP_REQUEST: TicketKind.REQUEST,
    OP_INPUT: TicketKind.INPUT,
    OP_READINGS: TicketKind.READINGS,
    OP_LEASE: TicketKind.LEASE,
    OP_RECORDS: TicketKind.RECORDS,
    OP_COMMIT: TicketKind.COMMIT,
    OP_EXPORT: TicketKind.EXPORT,
}


def kind_of(op: int, limit: int) -> TicketKind:
    """What a ticket on the ring is."""
    if limit != NO_LIMIT:
        return _KINDS_WITH_A_LIMIT[op]
    return TicketKind.INIT if op == OP_INIT else TicketKind.TASK


class TicketStatus(IntEnum):
    OK = 0
    FINISHED = 1  # OK, and the program has called finish()
    REFUSED = 2  # it raised InputError
    RAISED = 3  # it raised anything else
    MISMATCH = 4  # its collective differed from another rank's
    LOST = 5  # its worker died, or had already failed
    RESHAPED = 6  # at launch: its arrays are not those of the view that it was given
