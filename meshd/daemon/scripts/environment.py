"""The variables that a rank finds: its caller's, and those that torchrun and mpirun would set."""

import os
import socket
from collections.abc import Mapping
from typing import NamedTuple


class Meeting(NamedTuple):
    """Where rank 0 can be reached."""

    address: str
    port: int


def free_port() -> int:
    """Nothing of ours listens there, but a script may start a store of its own on it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def environment_of(
    callers: Mapping[bytes, bytes], rank: int, hosts: tuple[int, ...], name: str, meeting: Meeting
) -> dict[bytes, bytes]:
    """`hosts` has a number for each rank's."""
    size, host = len(hosts), hosts[rank]
    local_rank, local_size = hosts[:rank].count(host), hosts.count(host)
    defaults: dict[str, object] = {
        "MASTER_PORT": meeting.port,
        "PYTHONHASHSEED": 0,  # the order of a set of strings must be the same on every run
        "TOKENIZERS_PARALLELISM": "false",  # its threads would prevent snapshots
    }
    if size > 1:
        defaults["OMP_NUM_THREADS"] = 1
    fixed: dict[str, object] = {
        **dict.fromkeys(("RANK", "ROLE_RANK", "OMPI_COMM_WORLD_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"), size),
        **dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), local_rank),
        **dict.fromkeys(("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), local_size),
        "GROUP_RANK": host,
        "GROUP_WORLD_SIZE": len(set(hosts)),
        "ROLE_NAME": "default",
        "MASTER_ADDR": meeting.address,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_RUN_ID": name,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if b"SLURM_PROCID" in callers:  # libraries that see these take them for the rank's
        fixed |= {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank, "SLURM_NODEID": host}
        fixed |= {"SLURM_NTASKS": size, "SLURMD_NODENAME": os.environ.get("SLURMD_NODENAME", "")}
    return _encoded(defaults) | dict(callers) | _encoded(fixed)


def _encoded(variables: Mapping[str, object]) -> dict[bytes, bytes]:
    return {name.encode(): str(value).encode() for name, value in variables.items()}
