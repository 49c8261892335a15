"""What a ticket can ask for, and how it can end."""

from enum import IntEnum

from meshd import native

U32_MAX = 0xFFFFFFFF

OP_TASK = 0
OP_INIT = 1
OP_REQUEST = 2
PROGRAM_OPS = range(3, 254)

# These mean something only on a ticket with a limit.
OP_COMMIT = 254
OP_EXPORT = 255
OP_INPUT = 256
OP_READINGS = 257

R_NONE = 0
R_BAD_OP = U32_MAX

# The daemon's own tickets carry the step limit in force. That turns op 0 into a grant, and is
# what tells the runtime's ops from a client's unknown ones. All other tickets carry this.
NO_LIMIT = native.NO_LIMIT


class Status(IntEnum):
    OK = 0
    FINISHED = 1  # OK, and the program has called finish()
    REFUSED = 2  # it raised InputError
    RAISED = 3  # it raised anything else
    MISMATCH = 4  # its collective differed from another rank's
    LOST = 5  # its worker died, or had already failed
    RESHAPED = 6  # at launch: its arrays are not those of the view that it was given
