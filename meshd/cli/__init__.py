"""The `meshd` command. Each subcommand imports what it needs late, because start-up time counts.

options.py                    the command itself, and the options that subcommands share. Start here
commands.py, job_commands.py  the subcommands that talk to a daemon
tools.py, looking.py          the other subcommands, most of which have a module of their own name
exec_command.py               the options of `exec`; execute.py runs the script
show.py, job_text.py          results as text
output.py                     writing to stdout and stderr
"""

import os
import sys
from typing import NoReturn

import click

from meshd import slurm
from meshd.cli import commands, exec_command, job_commands, looking, tools  # noqa: F401 (commands)
from meshd.cli.options import meshd
from meshd.cli.output import complain, lost_output
from meshd.errors import Error, InputError

INTERRUPTED = 130

# The original meshd has no subcommands: started with one of these, it serves.
_ORIGINAL_FLAGS = (
    "--programs", "--autoload", "--state", "--control", "--http", "--logs", "--backend",
    "--cluster", "--peer",
)  # fmt: skip
_ORIGINAL_PORT = "127.0.0.1:7700"


def main() -> NoReturn:
    _fill_closed_streams()
    args = sys.argv[1:]
    step = slurm.job_step() if "--slurm" in args else None
    is_echo = bool(step and step.task)  # under srun, only task 0 prints a usage error
    if args and args[0].partition("=")[0] in _ORIGINAL_FLAGS:
        args = ["serve", "--control", _ORIGINAL_PORT, *args]  # a later --control wins
    try:
        status = meshd.main(args, prog_name="meshd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "meshd"
        if args[:1] in (["run"], ["sim"]) and any(word.endswith(".py") for word in args):
            command = "meshd exec"  # which is the one for scripts
        if not is_echo:
            complain(f"{error.format_message()}\nSee `{command} --help`.")
        status = 2
    except click.Abort:
        status = INTERRUPTED
    except Error as error:
        if not (is_echo and isinstance(error, InputError)):
            complain(str(error))
        status = 2 if isinstance(error, InputError) else 1
    if lost_output:
        complain(f"the work is done, but stdout could not be written: {lost_output[0].strerror}")
        status = status or 1
    sys.exit(status or 0)


def _fill_closed_streams() -> None:
    """Otherwise the next socket or file would take a closed stream's number, and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, nowhere := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(nowhere.fileno(), True)
