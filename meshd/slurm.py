"""What Slurm tells a process through its environment. See srun(1)."""

import os
import signal
from typing import NamedTuple

from meshd.errors import InputError

# Slurm sends these to every process of a job step, as a warning or at the time limit.
SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


class JobStep(NamedTuple):
    """One `srun`, as one of its tasks sees it."""

    job: int
    step: int
    restarts: int  # a requeued job keeps its id
    tasks: int
    task: int
    node: str
    is_first_on_node: bool

    def __str__(self) -> str:
        return f"{self.job}.{self.step}"


def _number(name: str) -> int | None:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else None


def is_in_a_job() -> bool:
    return _number("JOB_ID") is not None


def job_step() -> JobStep | None:
    """A batch script and the shell of `salloc` have some of these variables, but are no tasks."""
    job, step, tasks, task = map(_number, ("JOB_ID", "STEP_ID", "STEP_NUM_TASKS", "PROCID"))
    if job is None or step is None or tasks is None or task is None:
        return None
    node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
    return JobStep(
        job, step, _number("RESTART_COUNT") or 0, tasks, task, node, not _number("LOCALID")
    )


def required_job_step() -> JobStep:
    if not (step := job_step()):
        raise InputError(
            "--slurm is for commands that srun starts, such as `srun -N 3 meshd run PROGRAM "
            "--slurm`. A batch script needs the srun too"
        )
    return step


def cpus() -> int | None:
    """How many this node has given us. Slurm enforces that only where it is set up to."""
    return _number("CPUS_ON_NODE") or None


def memory_bytes() -> int | None:
    megabytes = _number("MEM_PER_NODE") or (_number("MEM_PER_CPU") or 0) * (cpus() or 0)
    return megabytes << 20 or None
