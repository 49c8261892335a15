"""The `meshd` command itself, and the options that its subcommands share."""

import os
from collections.abc import Callable
from functools import partial
from glob import escape, glob
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshd.cli.by_task import CommandsByTask
from meshd.cli.output import complain
from meshd.cli.show import Result, group_text, show
from meshd.errors import Error

if TYPE_CHECKING:
    from meshd.control.client import Client

Command = TypeVar("Command", bound=Callable[..., Any])


def _all(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    """These options may stand before the subcommand or after it."""
    if value:
        context.meta[f"meshd.{option.name}"] = value


def chosen(option: str) -> Any:
    return click.get_current_context().meta.get(f"meshd.{option}")


def _complete_program(context: click.Context, param: click.Parameter, start: str) -> list[str]:
    from meshd.program.catalog import catalog

    folders = (os.path.dirname(path) for path in glob(f"{escape(start)}*/program.toml"))
    return [*(name for name in catalog() if name.startswith(start)), *folders]


_socket = partial(
    click.option, "--socket", metavar="PATH", expose_value=False, callback=_remember,
    help="The daemon's socket. [default: $MESHD_SOCKET, else a private one]",
)  # fmt: skip
_json = partial(
    click.option, "--json", is_flag=True, expose_value=False, callback=_remember,
    help="Print one JSON value on stdout, and nothing else there.",
)  # fmt: skip
program_argument = click.argument("program", shell_complete=_complete_program)
settings_options = _all(
    click.option("--config", metavar="FILE", help="Settings, as TOML, JSON or YAML."),
    click.option("--set", multiple=True, metavar="KEY=VALUE", help="One setting. Repeatable."),
)
link_option = click.option(
    "--link", type=click.Choice(["auto", "direct", "relay"]), default="auto",
    help="How members exchange; the results are the same. [default: auto, which is direct on one "
    "host]",
)  # fmt: skip
program_options = _all(
    program_argument,
    click.option("-n", type=int, default=1, metavar="N", help="Members, 1 to 64. [default: 1]"),
    click.option("--steps", type=int, metavar="S", help="End after this many steps."),
    link_option,
    settings_options,
)  # fmt: skip


run_options = _all(
    click.option(
        "--from", "start_from", type=Path, metavar="PATH",
        help="Start from a checkpoint, or a folder's newest, under any code and settings.",
    ),
    click.option(
        "--checkpoint-every", type=click.IntRange(1, 2**63), metavar="STEPS",
        help="Save at exactly these steps. [default: by the clock]",
    ),
    click.option(
        "--keep", type=click.IntRange(1, 10**6), default=3, metavar="K",
        help="How many checkpoints stay. [default: 3]",
    ),
    click.option("--stop-on-nan", is_flag=True, help="Fail at the first value that is not finite."),
    click.option("--sanitize", is_flag=True, help="Build a C program with the address sanitizer."),
)  # fmt: skip
unencrypted_option = click.option(
    "--unencrypted", is_flag=True,
    help="On a trusted network: members prove who they are, and then send their data as it is.",
)  # fmt: skip
slurm_options = _all(
    click.option("--slurm", "is_one_run", is_flag=True, help="Under srun: make all tasks one run."),
    unencrypted_option,
)
watcher_options = _all(
    click.option("--trace", type=Path, metavar="FILE", help="Write a timeline for Perfetto."),
    click.option("--tensorboard", type=Path, metavar="DIR", help="Write event files here."),
    click.option("--http", metavar="HOST:PORT", help="Serve a live page meanwhile."),
)


def was_given(parameter: str) -> bool:
    source = click.get_current_context().get_parameter_source(parameter)
    return source is not click.core.ParameterSource.DEFAULT


def _complete_group(context: click.Context, param: click.Parameter, start: str) -> list[str]:
    from meshd.control.client import Client

    try:
        with Client(context.meta.get("meshd.socket"), timeout=1) as client:
            return [g["name"] for g in client.status()["groups"] if g["name"].startswith(start)]
    except (Error, TimeoutError):
        return []


group_name = click.argument("name", shell_complete=_complete_group)
any_group_name = click.argument("name", required=False, shell_complete=_complete_group)


class U32(click.ParamType):  # type: ignore[type-arg]
    name = "u32"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).lower()
        try:
            number = int(text, 16 if text.startswith("0x") else 10)
        except ValueError:
            number = -1
        if not 0 <= number <= 0xFFFFFFFF:
            self.fail(f"{value!r} is not a number from 0 to 0xffffffff.", param, ctx)
        return number


class Between(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if (number := super().convert(value, param, ctx)) != number:
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


@click.group(cls=CommandsByTask, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="meshd", message="meshd %(version)s")
@_socket()
@_json()
def meshd() -> None:
    """Run MPI scripts, data-parallel training and device programs, with the same bits through any
    crash.

    \b
    meshd exec -n 2 python script.py       in place of mpirun or torchrun
    meshd run train -n 2 --steps 20000     one group, start to end
    meshd serve &                          or a daemon that holds many
    meshd load train -n 2 && meshd status
    """


def subcommand(
    *examples: str,
    socket: bool = True,
    json: bool = True,
    name: str | None = None,
    passes_options_on: bool = False,
    parent: click.Group = meshd,
) -> Callable[[Callable[..., Any]], click.Command]:
    """Every command takes --socket and --json, but its help shows only those that it heeds."""
    shared = _all(_socket(hidden=not socket), _json(hidden=not json))
    epilog = "\b\nFor example:\n" + "\n".join(f"  {example}" for example in examples)
    settings = {"allow_interspersed_args": not passes_options_on}
    command = parent.command(name, epilog=epilog, context_settings=settings)
    return lambda function: command(shared(function))


def connect() -> "Client":
    from meshd.control.client import Client

    return click.get_current_context().with_resource(Client(chosen("socket")))


def report(result: Result, text: str | None = None) -> None:
    for warning in result.get("warnings", ()):
        complain(warning)
    show(result, group_text(result) if text is None else text, chosen("json"))
