"""Every subcommand's arguments and help."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshd.cli.show import Result, array_text, complain, group_text, show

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


def _chosen(option: str) -> Any:
    return click.get_current_context().meta.get(f"meshd.{option}")


_socket = click.option(
    "--socket", metavar="PATH", expose_value=False, callback=_remember,
    help="The daemon's socket. [default: $MESHD_SOCKET, else a private one]",
)  # fmt: skip
_json = click.option(
    "--json", is_flag=True, expose_value=False, callback=_remember,
    help="Print one JSON value on stdout, and nothing else there.",
)  # fmt: skip
_program = _all(
    click.argument("program"),
    click.option("-n", type=int, default=1, metavar="N", help="Members, 1 to 64. [default: 1]"),
    click.option("--steps", type=int, metavar="S", help="End after this many steps."),
    click.option(
        "--link", type=click.Choice(["relay", "direct"]), default="relay",
        help="How members exchange; the results are the same. [default: relay]",
    ),
    click.option("--config", metavar="FILE", help="Settings, as TOML, JSON or YAML."),
    click.option("--set", multiple=True, metavar="KEY=VALUE", help="One setting. Repeatable."),
)  # fmt: skip
_name = click.argument("name")


class _U32(click.ParamType):  # type: ignore[type-arg]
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


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="meshd", message="meshd %(version)s")
@_socket
@_json
def meshd() -> None:
    """Run device programs and data-parallel training without the hardware.

    \b
    meshd run train -n 2 --steps 20000     one group, start to end
    meshd serve &                          or a daemon that holds many
    meshd load train -n 2 && meshd status
    """


def _command(function: Callable[..., Any]) -> click.Command:
    return meshd.command()(_all(_socket, _json)(function))


def _client() -> "Client":
    from meshd.control.client import Client

    return click.get_current_context().with_resource(Client(_chosen("socket")))


def _show(result: Result, text: str | None = None) -> None:
    show(result, group_text(result) if text is None else text, _chosen("json"))


@_command
@_program
@click.option("--out", type=Path, metavar="DIR", help="Write the results here.")
@click.option("--checkpoints", type=Path, metavar="DIR", help="Save here, and resume from here.")
@click.option("--chaos", type=int, metavar="SEED", help="Kill and pause workers along the way.")
def run(
    program: str, n: int, steps: int | None, link: str, config: str | None, set: tuple[str, ...],
    out: Path | None, checkpoints: Path | None, chaos: int | None,
) -> int:  # fmt: skip
    """Run one group to its end, on a daemon of its own.

    PROGRAM is a catalog name, such as train, or a folder.
    """
    from meshd.cli.run import Run
    from meshd.program.spec import Wish

    wish = Wish(program, Path.cwd(), n, steps, None, link, config, list(set))
    return Run(wish, out, checkpoints, chaos, bool(_chosen("json"))).main()


@_command
@click.option(
    "--programs", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR", help="A folder of program folders, to add to the catalog.",
)  # fmt: skip
@click.option("--state", type=Path, metavar="FILE", help="Bring groups back after a restart.")
@click.option(
    "--memory-mb", type=click.IntRange(1), metavar="MB",
    help="The budget for shared memory. [default: 3/4 of the machine's]",
)  # fmt: skip
def serve(programs: Path | None, state: Path | None, memory_mb: int | None) -> None:
    """Run the daemon, until `meshd shutdown`, Ctrl-C or SIGTERM."""
    from meshd.cli.serve import main
    from meshd.daemon.service import Options

    main(_chosen("socket"), Options(programs, state, memory_mb and memory_mb << 20))


@_command
@_program
@click.option("--name", metavar="NAME", help="The group's name. [default: the program's]")
def load(program: str, **options: Any) -> None:
    """Load a group and start it.

    PROGRAM is a catalog name, such as train, or a folder.
    """
    _show(_client().load(program, **options))


@_command
@click.argument("name", required=False)
def status(name: str | None) -> None:
    """Show one group, or all."""
    result = _client().status(name)
    groups = [result] if name is not None else result["groups"]
    _show(result, "\n".join(map(group_text, groups)) or "no groups are loaded")


@_command
@_name
def wait(name: str) -> int:
    """Wait until a group is done (exit 0) or has failed (exit 1)."""
    result = _client().wait(name)
    _show(result, group_text(result, with_error=False))
    if result["error"]:
        complain(f"{name} failed: {result['error']}")
    return int(result["state"] == "failed")


@_command
@_name
@click.argument("op", type=_U32())
@click.argument("arg", type=_U32(), default=0)
def task(name: str, op: int, arg: int) -> None:
    """Run a task on every member. OP and ARG are decimal, or hex with 0x."""
    result = _client().task(name, op, arg)
    _show(result, f"result {result['result']} at step {result['step']}")


@_command
@_name
@click.argument("array")
@click.option("--rank", type=int, default=0, metavar="R", help="Whose copy. [default: 0]")
def get(name: str, array: str, rank: int) -> None:
    """Print a named array from the last commit."""
    result = _client().get(name, array, rank)
    _show(result, f"step {result['step']}\n{array_text(array, result['values'])}")


@_command
@_name
@click.argument("steps", type=int)
def advance(name: str, steps: int) -> None:
    """Run steps of an on_demand step program."""
    _show(_client().advance(name, steps))


@_command
@_name
@click.argument("dir")
def export(name: str, dir: str) -> None:
    """Write what `run --out` would."""
    result = _client().export(name, dir)
    _show(result, f"exported {name} to {result['dir']}")


@_command
@_name
def start(name: str) -> None:
    """Let a stopped group go on."""
    _show(_client().start(name))


@_command
@_name
def stop(name: str) -> None:
    """Stop a group between two steps."""
    _show(_client().stop(name))


@_command
@_name
def unload(name: str) -> None:
    """End a group's workers, and forget it."""
    _show(_client().unload(name), f"unloaded {name}")


@_command
def shutdown() -> None:
    """End the daemon and its workers."""
    _show(_client().shutdown(), "the daemon has shut down")
