"""`meshd --help`, with the commands grouped by task."""

import click

TASKS = {
    "Run something to its end": ("exec", "run", "sweep"),
    "Write and debug a program": ("new", "catalog", "sim", "replay", "diff", "stacks"),
    "Keep groups running in a daemon": (
        "serve", "load", "start", "stop", "reset", "upgrade", "rollback", "resize", "unload",
        "shutdown",
    ),
    "Watch a group": ("status", "top", "wait", "logs", "watch", "follow", "get", "peek", "export"),
    "Give a group work": ("task", "req", "input", "advance", "job", "jobs"),
    "Set up": ("certs", "hosts", "completion"),
}  # fmt: skip


class CommandsByTask(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, names in TASKS.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(it.ljust(width), self.commands[it].get_short_help_str(200)) for it in names]
                )
