"""The `meshd` command. Each subcommand imports what it needs late, because start-up time counts."""

import sys
from typing import NoReturn

import click

from meshd.cli.commands import meshd
from meshd.cli.show import complain
from meshd.errors import Error, InputError

INTERRUPTED = 130


def main() -> NoReturn:
    try:
        status = meshd.main(prog_name="meshd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "meshd"
        complain(f"{error.format_message()}\nSee `{command} --help`.")
        status = 2
    except click.Abort:
        status = INTERRUPTED
    except Error as error:
        complain(str(error))
        status = 2 if isinstance(error, InputError) else 1
    sys.exit(status or 0)
