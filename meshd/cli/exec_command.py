"""The options of `meshd exec`: its own, and those of mpirun and torchrun."""

import os
from collections.abc import Callable
from pathlib import Path
from signal import SIGINT
from typing import Any

import click

from meshd import slurm
from meshd.cli.job_step import run_alone_or_in_step, size_asked_for
from meshd.cli.launch_line import split_launch_line
from meshd.cli.options import (
    connect,
    link_option,
    report,
    slurm_options,
    subcommand,
    watcher_options,
)
from meshd.errors import InputError

# These choose hosts, cores or transports, and one host needs none of that. Each has its arity.
_NEEDLESS = {
    "--standalone": 0, "--oversubscribe": 0, "--allow-run-as-root": 0, "--use-hwthread-cpus": 0,
    "--bind-to": 1, "--map-by": 1, "--mca": 2, "--master-addr": 1, "--node-rank": 1,
    "--rdzv-backend": 1, "--rdzv-endpoint": 1, "--rdzv-id": 1, "--max-restarts": 1,
    "--monitor-interval": 1,
}  # fmt: skip


def _spellings(flag: str) -> list[str]:
    """mpirun also takes one dash, and torchrun underscores."""
    return list(dict.fromkeys([flag[1:], flag, "--" + flag[2:].replace("-", "_")]))


def _accept_needless(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag, arity in _NEEDLESS.items():
        kind: dict[str, Any] = {"nargs": arity, "multiple": True} if arity else {"is_flag": True}
        command = click.option(*_spellings(flag), hidden=True, expose_value=False, **kind)(command)
    return command


def _count_ranks(text: str) -> int:
    from meshd.limits import cores

    if text not in ("auto", "cpu") and not text.isdecimal():
        raise InputError(f"-n needs a number of ranks, not {text[:80]!r}")
    return int(text) if text.isdecimal() else cores()


def _check_hosts(hosts: str, nnodes: str) -> None:
    advice = "For several, use `srun meshd exec --slurm`, whose -n counts the ranks of all nodes"
    if nnodes not in ("1", "1:1"):
        raise InputError(f"--nnodes must be 1, not {nnodes[:80]}. {advice}")
    names = {it.partition(":")[0] for it in hosts.split(",")}
    if names - {"localhost", "127.0.0.1", os.uname().nodename}:
        raise InputError(f"--host must be this host, not {hosts[:80]}. {advice}")


@subcommand(
    "meshd exec -n 4 python halo.py 512",
    "meshd exec --nproc-per-node 2 --chaos 7 train.py --epochs 3",
    "meshd exec -n 5 -m mpi4py.futures pool.py",
    name="exec", passes_options_on=True,
)  # fmt: skip
@click.option(
    "-n", "-np", "--np", "--nproc-per-node", "--nproc_per_node", "n", default="1", metavar="N",
    help="Ranks, 1 to 64. [default: 1]",
)  # fmt: skip
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with `python -m`.")
@click.option("-x", "variables", multiple=True, metavar="NAME=VALUE", help="Set a variable.")
@link_option
@click.option("--chaos", type=int, metavar="SEED", help="Kill and pause ranks along the way.")
@click.option(
    "--order", type=int, metavar="SEED", help="Let a seed decide receives from any source."
)
@click.option("--sync-sends", is_flag=True, help="Make every send wait for its receive.")
@click.option("--no-snapshots", is_flag=True, help="Save memory; a recovery starts from the top.")
@click.option("--tag-output", is_flag=True, help="Begin each line with its rank.")
@click.option("--status", type=Path, metavar="FILE", help="Write the final status here, as JSON.")
@click.option("--detach", is_flag=True, help="Hand the script to the daemon, and return.")
@click.option("--name", metavar="NAME", help="Its name there. [default: the script's]")
@click.option("-H", "-host", "--host", "hosts", default="localhost", hidden=True)
@click.option("--nnodes", default="1", hidden=True)
@click.option("--master-port", "--master_port", type=click.IntRange(0, 65535), hidden=True)
@slurm_options
@watcher_options
@_accept_needless
@click.argument("words", metavar="[python] SCRIPT [ARG]...", nargs=-1, type=click.UNPROCESSED)
def execute(
    n: str, module: bool, variables: tuple[str, ...], link: str, chaos: int | None,
    order: int | None, sync_sends: bool, no_snapshots: bool, tag_output: bool, status: Path | None,
    detach: bool, name: str | None, hosts: str, nnodes: str, is_one_run: bool, unencrypted: bool,
    master_port: int | None, words: tuple[str, ...], **watched: Any,
) -> int:  # fmt: skip
    """Run an mpi4py or PyTorch script as it is, in place of mpirun or torchrun."""
    _check_hosts(hosts, nnodes)
    if order is not None and not 0 <= order < 2**63:
        raise InputError(f"--order needs a seed from 0 to 2**63 - 1, not {order}")
    interpreter, script = split_launch_line(words, is_module=module)
    environment = dict(os.environb)
    if master_port:
        environment[b"MASTER_PORT"] = b"%d" % master_port
    for variable, sign, value in (os.fsencode(it).partition(b"=") for it in variables):
        if not variable:
            raise InputError("-x needs NAME=VALUE, or the NAME of a variable to pass on")
        if sign:
            environment[variable] = value
    size = size_asked_for(_count_ranks(n), is_one_run=is_one_run)
    command = [list(map(os.fsencode, it)) for it in (interpreter, script)]

    if detach:
        if chaos is not None or status or tag_output:
            raise InputError("--chaos, --status and --tag-output do not go with --detach")
        if any(watched.values()) or is_one_run or unencrypted:
            raise InputError("--trace, --tensorboard, --http and --slurm do not go with --detach")
        report(connect().exec(
            command[0], command[1], os.getcwdb(),
            environment=[b"=".join(item) for item in environment.items()], n=size, name=name,
            link=link, snapshots=not no_snapshots, order=order, sync_sends=sync_sends,
        ))  # fmt: skip
        return 0

    from meshd.cli.head_start import quick_imports

    with quick_imports():
        from meshd.cli.execute import Execution
        from meshd.cli.watchers import Watchers
        from meshd.program.script import Command, ScriptRequest
        from meshd.program.spec import ScriptOptions

    warnings = tuple(map(int, (SIGINT, *slurm.SIGNALS))) if slurm.is_in_a_job() else ()
    options = ScriptOptions(not no_snapshots, order, sync_sends, chaos is not None, warnings)
    request = ScriptRequest(
        Command(command[0], command[1], os.getcwdb(), environment), size, options, name, link
    )
    execution = Execution(request, chaos, status, Watchers(**watched), tags=tag_output)
    return run_alone_or_in_step(
        execution.main,
        size,
        is_one_run=is_one_run,
        unencrypted=unencrypted,
        environment=environment,
    )
