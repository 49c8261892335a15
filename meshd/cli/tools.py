"""The subcommands that are more than one call to a daemon."""

import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from meshd.cli.head_start import head_start
from meshd.cli.job_step import OpenDaemon, run_alone_or_in_step, size_asked_for
from meshd.cli.options import (
    Between,
    chosen,
    connect,
    meshd,
    program_argument,
    program_options,
    report,
    run_options,
    settings_options,
    slurm_options,
    subcommand,
    unencrypted_option,
    was_given,
    watcher_options,
)
from meshd.errors import InputError


@subcommand(
    "meshd run train -n 2 --steps 20000",
    "meshd run ./mine -n 4 --set lr=0.01 --checkpoints saved --out results",
    "meshd run collatz -n 2 --items 1-1000000 --out results",
    socket=False,
)
@program_options
@click.option("--out", type=Path, metavar="DIR", help="Write the results here.")
@click.option("--checkpoints", type=Path, metavar="DIR", help="Save here, and resume from here.")
@click.option("--chaos", type=int, metavar="SEED", help="Kill and pause workers along the way.")
@click.option(
    "--items", metavar="ITEMS", help="For a job program: a count, a set, or a .jsonl file."
)
@click.option("--attempts", type=click.IntRange(1, 100), help="Tries for each item. [default: 3]")
@slurm_options
@run_options
@watcher_options
def run(
    program: str, n: int, steps: int | None, link: str, config: str | None, set: tuple[str, ...],
    out: Path | None, checkpoints: Path | None, chaos: int | None, items: str | None,
    attempts: int | None, start_from: Path | None, trace: Path | None, tensorboard: Path | None,
    http: str | None, is_one_run: bool, unencrypted: bool, **options: Any,
) -> int:  # fmt: skip
    """Run one group to its end, on a daemon of its own.

    PROGRAM is a catalog name, such as train, or a folder. Ctrl-C, SIGTERM or SIGHUP stops the group
    between two steps, and still writes --out. A second signal, or five seconds, ends it at once.
    """
    if attempts and items is None:
        raise InputError("--attempts needs --items")
    if was_given("keep") and not checkpoints:
        raise InputError("--keep needs --checkpoints")
    size, as_json = size_asked_for(n, is_one_run=is_one_run), bool(chosen("json"))
    # In a job step the fork server must wait until the tasks have pooled their CPUs.
    with nullcontext() if is_one_run else head_start() as fork_server:
        from meshd.cli.run import Run
        from meshd.cli.watchers import Watchers
        from meshd.program.spec import LoadRequest, RunOptions

    def main(open_daemon: OpenDaemon | None) -> int:
        request = LoadRequest(
            program, Path.cwd(), size, steps, None, link, config, list(set), RunOptions(**options),
            start_from,
        )  # fmt: skip
        watchers = Watchers(trace, tensorboard, http)
        common = request, out, checkpoints, chaos, as_json, fork_server, watchers
        if items is None:
            return Run(*common).main(open_daemon)
        from meshd.cli.run_items import RunItems

        return RunItems(*common, items=items, attempts=attempts or 3).main(open_daemon)

    return run_alone_or_in_step(main, size, is_one_run=is_one_run, unencrypted=unencrypted)


@subcommand(
    "meshd sweep ./mine --steps 2000 --grid lr=0.001,0.01,0.1 --grid seed=0,1 --out swept",
    socket=False,
)
@program_options
@click.argument("more", nargs=-1, metavar="")
@click.option(
    "--grid", multiple=True, required=True, metavar="KEY=A,B", help="Values to try. Repeatable."
)
@click.option("--out", type=Path, required=True, metavar="DIR", help="Write the results here.")
@click.option("--checkpoints", type=Path, metavar="DIR", help="Save here. [default: in --out]")
@click.option("--chaos", type=int, metavar="SEED", help="Kill and pause workers along the way.")
@click.option(
    "--at-once", type=click.IntRange(1, 1024), metavar="K",
    help="How many runs. [default: the cores, divided by -n]",
)  # fmt: skip
@click.option("--lowest", metavar="METRIC", help="What is best. [default: from the names]")
@click.option("--highest", metavar="METRIC", help="Likewise.")
@run_options
def sweep(
    program: str, n: int, steps: int | None, link: str, config: str | None, set: tuple[str, ...],
    more: tuple[str, ...], grid: tuple[str, ...], out: Path, checkpoints: Path | None,
    chaos: int | None, at_once: int | None, lowest: str | None, highest: str | None,
    start_from: Path | None, **options: Any,
) -> int:  # fmt: skip
    """Run a step program once for each combination of settings, and say which was best.

    Given again, it does only what is missing.
    """
    if lowest and highest:
        raise InputError("give --lowest or --highest, but not both")
    from meshd.cli.sweep.command import Sweep
    from meshd.cli.sweep.grid import combinations_of
    from meshd.cli.sweep.summary import Goal
    from meshd.program.spec import LoadRequest, RunOptions

    request = LoadRequest(
        program, Path.cwd(), n, steps, None, link, config, list(set), RunOptions(**options),
        start_from,
    )  # fmt: skip
    goal = Goal(metric, is_highest=bool(highest)) if (metric := lowest or highest) else None
    combinations, as_json = combinations_of([*grid, *more], set), bool(chosen("json"))
    return Sweep(request, combinations, out, checkpoints, chaos, at_once, goal, as_json).main()


@subcommand(
    "meshd sim train -n 3",
    "meshd sim ./mine -n 3 --seed 17 --trace timeline.json",
    "meshd sim train -n 256 --steps 20 --seed 0 --faults none --step-ms 2 --latency-us 50",
    socket=False,
)
@program_argument
@click.option("-n", type=int, default=1, metavar="N", help="Members, 1 to 256. [default: 1]")
@click.option("--steps", type=int, metavar="S", help="[default: the manifest's sim_steps, or 200]")
@click.option("--items", metavar="ITEMS", help="For a job program. [default: as many as --steps]")
@settings_options
@click.option(
    "--seeds",
    type=click.IntRange(1, 10**9),
    metavar="K",
    help="Try seeds 0 to K - 1. [default: 100]",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**63), metavar="X", help="Replay one seed, in one process."
)
@click.option("--hosts", type=click.IntRange(1, 16), metavar="H", help="Spread over a cluster.")
@click.option("--faults", metavar="KIND,...", help="Only these kinds of fault, or `none`.")
@click.option(
    "--op", "ops", type=click.IntRange(3, 253), multiple=True, metavar="OP",
    help="An op for the `task` fault. Repeatable. [default: 3 and 4]",
)  # fmt: skip
@click.option("--trace", type=Path, metavar="FILE", help="Write a timeline for Perfetto.")
@click.option("--step-ms", type=Between(1e-6, 1e4), help="How long a step computes.")
@click.option("--latency-us", type=Between(0, 1e7), help="How long a link takes to cross.")
@click.option("--bandwidth-gbps", type=Between(1e-3, 1e6), help="Of a member's or host's link.")
def sim(
    program: str, n: int, steps: int | None, config: str | None, set: tuple[str, ...],
    seeds: int | None, seed: int | None, hosts: int | None, faults: str | None, trace: Path | None,
    step_ms: float | None, latency_us: float | None, bandwidth_gbps: float | None,
    items: str | None, ops: tuple[int, ...],
) -> int:  # fmt: skip
    """Look for bugs: run a program under simulated faults, drawn from seeds."""
    if seeds is not None and seed is not None:
        raise InputError("give --seeds to search, or --seed to replay one, but not both")
    from meshd.cli.sim import Sim
    from meshd.program.spec import LoadRequest

    timing = {
        "step_s": ("--step-ms", step_ms, 1e-3),
        "latency_s": ("--latency-us", latency_us, 1e-6),
        "bytes_per_s": ("--bandwidth-gbps", bandwidth_gbps, 1e9 / 8),
    }
    given = [("--config", config), *(("--set", one) for one in set), ("--faults", faults)]
    given += [("--hosts", str(hosts) if hosts else None), ("--items", items)]
    given += [("--op", str(op)) for op in ops]
    given += [(flag, str(value)) for flag, value, _ in timing.values() if value is not None]
    return Sim(
        request=LoadRequest(program, Path.cwd(), n, steps, config=config, assignments=list(set)),
        seeds=range(seeds or 100) if seed is None else range(seed, seed + 1),
        replaying=seed is not None,
        hosts=hosts or 1,
        faults=faults,
        pace={key: value * unit for key, (_, value, unit) in timing.items() if value is not None},
        trace=trace,
        flags=[word for flag, value in given if value is not None for word in (flag, value)],
        as_json=bool(chosen("json")),
        items=items,
        ops=ops,
    ).main()


@subcommand("meshd serve --state meshd.json --http 127.0.0.1:7780", json=False)
@click.option(
    "--programs", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR", help="A folder of program folders, to add to the catalog.",
)  # fmt: skip
@click.option(
    "--autoload", is_flag=True,
    help="Load every program that has `autostart`: those in --programs, or else the shipped ones.",
)  # fmt: skip
@click.option("--state", type=Path, metavar="FILE", help="Bring groups back after a restart.")
@click.option("--control", metavar="HOST:PORT", help="Open the text port, on loopback.")
@click.option("--control-open", is_flag=True, help="Let any user and host use the text port.")
@click.option("--http", metavar="HOST:PORT", help="Serve a live page, /status and /metrics.")
@click.option("--logs", type=Path, metavar="DIR", help="Write workers' output to DIR/NAME.log.")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="How the log is written. [default: text]",
)
@click.option(
    "--memory-mb", type=click.IntRange(1), metavar="MB",
    help="The budget for shared memory. [default: 3/4 of what the machine or cgroup has]",
)  # fmt: skip
@click.option("--etcd", metavar="URL[,URL]", help="Join the cluster that this etcd coordinates.")
@click.option("--host", metavar="NAME", help="This host's name in the cluster.")
@click.option("--peer-listen", metavar="HOST:PORT", help="Where to listen for other hosts.")
@click.option("--advertise", metavar="HOST:PORT", help="What they dial. [default: --peer-listen]")
@click.option("--tls", type=Path, metavar="DIR", help="The folder from `meshd certs`.")
@unencrypted_option
@click.option("--etcd-ca", type=Path, metavar="FILE", help="The authority of etcd's certificate.")
@click.option("--etcd-cert", type=Path, metavar="FILE", help="A client certificate for etcd.")
@click.option("--etcd-key", type=Path, metavar="FILE", help="That certificate's key.")
@click.option("--etcd-user", metavar="NAME", help="The password is $MESHD_ETCD_PASSWORD.")
@click.option("--backend", default="wasm", hidden=True)
@click.option("--cluster", hidden=True)
@click.option("--peer", hidden=True)
def serve(
    programs: Path | None, autoload: bool, state: Path | None, control: str | None,
    control_open: bool, http: str | None, logs: Path | None, log_format: str, memory_mb: int | None,
    backend: str, cluster: str | None, peer: str | None, **joining: Any,
) -> None:  # fmt: skip
    """Run the daemon, until `meshd shutdown`, Ctrl-C or SIGTERM."""
    if backend != "wasm":
        raise InputError(f"--backend {backend} is not supported: programs run on the CPU (`wasm`)")
    if cluster or peer:
        raise InputError(
            "--cluster and --peer are not supported: this meshd joins hosts through etcd, with "
            "--etcd, --host, --peer-listen and --tls; see docs/guides/cluster.md"
        )
    flags = None
    if any(joining.values()):
        needed = "etcd", "host", "peer_listen", "tls"
        if missing := [f"--{name.replace('_', '-')}" for name in needed if not joining[name]]:
            raise InputError(f"a host of a cluster also needs {', '.join(missing)}")
        _need_cluster_extra()
        from meshd.cluster.joining import Flags

        flags = Flags(**joining)
    from meshd.cli.serve import Serve
    from meshd.daemon.service import Options

    options = Options(programs, state, memory_mb and memory_mb << 20)
    json_logs = log_format == "json"
    Serve(
        chosen("socket"), options, autoload, control, control_open, http, logs, json_logs, flags
    ).main()


def _need_cluster_extra() -> None:
    if not find_spec("httpx"):
        raise InputError(
            "this needs httpx, from meshd's `cluster` extra: run `pip install '.[cluster]'` in "
            "meshd's folder"
        )


@subcommand("meshd certs cluster-tls", socket=False)
@click.argument("folder", metavar="DIR", type=Path)
def certs(folder: Path) -> None:
    """Make the certificates that `serve --tls DIR` needs."""
    from meshd.cluster.network.certs import make

    files = list(map(str, make(folder)))
    hint = "Copy the folder to every host. Whoever has it can run code on all of them."
    report({"files": files}, f"wrote {', '.join(files)}\n{hint}")


@subcommand("meshd top", json=False)
def top() -> None:
    """Watch the daemon's groups, and start, stop or reset them.

    The key `s` starts the chosen group, `x` stops it, and `r` twice resets it.
    """
    connect().status()  # if there is no daemon, say so in a plain line
    if not sys.stdout.isatty():
        raise InputError("top needs a terminal; for scripts there is `meshd status --json`")
    from meshd.cli.top import Top

    Top(chosen("socket")).run()


@subcommand("meshd new mine", socket=False)
@click.argument("name", type=Path)
@click.option("--c", "compiled", is_flag=True, help="Write it in C.")
def new(name: Path, compiled: bool) -> None:
    """Write a working program, with a test, into a new folder NAME."""
    from meshd.cli.new import write_program

    files = write_program(name, compiled=compiled)
    path = name if name.parent.name or name.is_absolute() else f"./{name}"
    hint = f"Run it: meshd run {path} -n 2 --steps 1000\nTest it: python -m pytest {name}"
    report({"files": files}, f"wrote {', '.join(files)}\n{hint}")


@subcommand('eval "$(meshd completion bash)"', socket=False, json=False)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, programs and groups in a shell.

    Add the line of the example to ~/.bashrc.
    """
    from click.shell_completion import shell_complete

    shell_complete(meshd, {}, "meshd", "_MESHD_COMPLETE", f"{shell}_source")
