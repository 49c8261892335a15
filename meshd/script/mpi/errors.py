"""MPI's error classes, and its exception."""

from functools import total_ordering
from operator import index

_NAMES = """
    BUFFER COUNT TYPE TAG COMM RANK REQUEST ROOT GROUP OP TOPOLOGY DIMS ARG UNKNOWN TRUNCATE OTHER
    INTERN IN_STATUS PENDING ACCESS AMODE ASSERT BAD_FILE BASE CONVERSION DISP DUP_DATAREP
    FILE_EXISTS FILE_IN_USE FILE INFO_KEY INFO_NOKEY INFO_VALUE INFO IO KEYVAL LOCKTYPE NAME NO_MEM
    NOT_SAME NO_SPACE NO_SUCH_FILE PORT QUOTA READ_ONLY RMA_CONFLICT RMA_SYNC SERVICE SIZE SPAWN
    UNSUPPORTED_DATAREP UNSUPPORTED_OPERATION WIN RMA_RANGE RMA_ATTACH RMA_FLAVOR RMA_SHARED
    PROC_ABORTED PROC_FAILED PROC_FAILED_PENDING REVOKED SESSION VALUE_TOO_LARGE ERRHANDLER ABI
    LASTCODE
"""
SUCCESS = 0
CODES = {"SUCCESS": SUCCESS} | {f"ERR_{name}": n for n, name in enumerate(_NAMES.split(), 1)}

_classes = {code: code for code in CODES.values()}
_strings = {code: f"MPI_{name}" for name, code in CODES.items()}


@total_ordering
class MPIError(RuntimeError):
    """`MPI.Exception`."""

    _detail = ""

    def __init__(self, ierr: int = SUCCESS, /) -> None:
        self.error_code = index(ierr) if ierr >= SUCCESS else CODES["ERR_UNKNOWN"]
        super().__init__(self.error_code)

    @property
    def error_class(self) -> int:
        return Get_error_class(self.error_code)

    @property
    def error_string(self) -> str:
        return Get_error_string(self.error_code)

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return self.error_class

    def Get_error_string(self) -> str:
        return self.error_string

    def __str__(self) -> str:
        return f"{self.error_string}: {self._detail}" if self._detail else self.error_string

    def __repr__(self) -> str:
        return f"MPI.Exception({self.error_code})"

    def __int__(self) -> int:
        return self.error_code

    def __bool__(self) -> bool:
        return self.error_code != SUCCESS

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __eq__(self, other: object) -> bool:
        return self.error_code == (other.error_code if isinstance(other, MPIError) else other)

    def __lt__(self, other: "int | MPIError") -> bool:
        return self.error_code < int(other)


MPIError.__name__ = MPIError.__qualname__ = "Exception"


def error(name: str, detail: str) -> MPIError:
    """`name` is an error class without its ERR_."""
    made = MPIError(CODES[f"ERR_{name}"])
    made._detail = detail
    return made


def last_used_code() -> int:
    return max(_classes.values())


def Get_error_class(errorcode: int) -> int:
    return _classes.get(errorcode, CODES["ERR_UNKNOWN"])


def Get_error_string(errorcode: int) -> str:
    return _strings.get(errorcode, "")


def Add_error_class() -> int:
    code = max(_classes) + 1
    _classes[code] = code
    return code


def Add_error_code(errorclass: int) -> int:
    code = max(_classes) + 1
    _classes[code] = errorclass
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    _strings[_added(errorcode)] = string


def Remove_error_code(errorcode: int) -> None:
    if _added(errorcode) in _strings:
        raise error("ARG", f"{errorcode} still has its string; remove that first")
    del _classes[errorcode]


def Remove_error_class(errorclass: int) -> None:
    if list(_classes.values()).count(errorclass) > 1:
        raise error("ARG", f"the class {errorclass} still has codes; remove those first")
    Remove_error_code(errorclass)


def Remove_error_string(errorcode: int) -> None:
    _strings.pop(_added(errorcode), None)


def _added(code: int) -> int:
    if code <= CODES["ERR_LASTCODE"] or code not in _classes:
        raise error("ARG", f"{code} is no error code that the script has added")
    return code
