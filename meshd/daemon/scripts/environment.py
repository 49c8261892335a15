"""The variables that a rank finds: its caller's, and those that torchrun and mpirun would set."""

import socket
from collections.abc import Mapping


def free_port() -> int:
    """Nothing of ours listens there, but a script may start a store of its own on it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def environment_of(
    callers: Mapping[bytes, bytes], rank: int, size: int, name: str, port: int
) -> dict[bytes, bytes]:
    defaults: dict[str, object] = {
        "MASTER_PORT": port,
        "PYTHONHASHSEED": 0,  # the order of a set of strings must be the same on every run
        "TOKENIZERS_PARALLELISM": "false",  # its threads would prevent snapshots
    }
    if size > 1:
        defaults["OMP_NUM_THREADS"] = 1
    ranks = "RANK", "LOCAL_RANK", "ROLE_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"
    sizes = (
        "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    )  # fmt: skip
    fixed: dict[str, object] = {
        **dict.fromkeys(ranks, rank),
        **dict.fromkeys(sizes, size),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": name,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return _encoded(defaults) | dict(callers) | _encoded(fixed)


def _encoded(variables: Mapping[str, object]) -> dict[bytes, bytes]:
    return {name.encode(): str(value).encode() for name, value in variables.items()}
