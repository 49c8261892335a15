"""`make reference`: writes the pages of the reference that come from the code."""

import importlib
import inspect
import re
from pathlib import Path

import click
import msgspec

from meshd.cli import meshd
from meshd.cli.by_task import TASKS
from meshd.control.methods import METHODS

REFERENCE = Path(__file__).parent / "reference"
MARK = "<!-- The rest is written by `make reference`, from the code. -->\n"
MODULES = "meshd", "meshd.testing", "meshd.torch", "meshd.programs.fit", "meshd.programs.spike"
_SHARED_FLAGS = "--socket", "--json"


def _cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def _command(path, command):
    context = click.Context(command)
    usage = " ".join([path, *command.collect_usage_pieces(context)]).strip()
    lines = [f"### `{path}`", "", inspect.cleandoc(command.help), "", "```text", usage, "```", ""]
    records = [it for param in command.params if (it := param.get_help_record(context))]
    if flags := [
        it for it in records if it[0].startswith("-") and not it[0].startswith(_SHARED_FLAGS)
    ]:
        lines += ["| Option | Meaning |", "|---|---|"]
        lines += [f"| `{flag.replace('|', ' or ')}` | {_cell(text)} |" for flag, text in flags]
        lines.append("")
    examples = (f"$ {line.strip()}" for line in command.epilog.splitlines()[2:])
    lines += ["```console", *examples, "```", ""]
    for name, subcommand in getattr(command, "commands", {}).items():
        lines += _command(f"{path} {name}", subcommand)
    return lines


def commands():
    lines = []
    for task, names in TASKS.items():
        lines += [f"## {task}", ""]
        for name in names:
            lines += _command(f"meshd {name}", meshd.commands[name])
    return lines


def methods():
    lines = ["## Methods", "", "| Method | Parameters, with optional ones in brackets | Does |"]
    lines.append("|---|---|---|")
    for name, params in METHODS.items():
        fields = msgspec.structs.fields(params)
        spelled = ", ".join(f"`{it.name}`" if it.required else f"[`{it.name}`]" for it in fields)
        lines.append(f"| `{name}` | {spelled} | {_cell(params.__doc__)} |")
    return [*lines, ""]


def _signature(function):
    """Without annotations, which spell differently in each version of Python and numpy."""
    parameters = [
        it.replace(annotation=it.empty)
        for it in inspect.signature(function).parameters.values()
        if it.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def _entry(heading, name, it, text):
    function = inspect.unwrap(it.fget if isinstance(it, property) else it)
    call = "" if isinstance(it, property) else _signature(function)
    spelled = f"{'await ' if inspect.iscoroutinefunction(function) else ''}{name}{call}"
    if not text:
        raise SystemExit(f"{heading} is public, so it needs a docstring")
    return [heading, "", "```text", spelled, "```", "", text, ""]


def _class(path, cls):
    lines = [f"### `{path}`", "", inspect.getdoc(cls), ""]
    if path == "meshd.AsyncClient":  # its docstring says that it has the methods of `Client`
        return lines
    if cls.__name__ in ("Client", "Chips", "Network", "Session"):  # those that users make
        lines[2:2] = ["```text", cls.__name__ + _signature(cls.__init__), "```", ""]
    for name in (it for it in dir(cls) if not it.startswith("_")):
        member = inspect.getattr_static(cls, name)
        if inspect.isfunction(member) or isinstance(member, property):
            is_call = path == "meshd.Client" and name in METHODS
            text = inspect.getdoc(member) or (is_call and inspect.getdoc(METHODS[name]))
            lines += _entry(f"#### `{cls.__name__}.{name}`", name, member, text)
    return lines


def python():
    lines = []
    for module in map(importlib.import_module, MODULES):
        lines += [f"## `{module.__name__}`", ""]
        found = {name: getattr(module, name) for name in module.__all__}
        if constants := [f"`{name}` = {it:#x}" for name, it in found.items() if not callable(it)]:
            lines += [f"Constants: {', '.join(constants)}.", ""]
        for name, it in found.items():
            path = f"{module.__name__}.{name}"
            if inspect.isclass(it):
                lines += _class(path, it)
            elif callable(it):
                lines += _entry(f"### `{path}`", name, it, inspect.getdoc(it))
    return lines


PAGES = {"commands.md": commands, "control.md": methods, "python.md": python}


def page(name):
    """Its introduction is kept."""
    introduction = (REFERENCE / name).read_text().partition(MARK)[0]
    return re.sub(r"\n+$", "\n", "\n".join([introduction + MARK, *PAGES[name]()]))


if __name__ == "__main__":
    for name in PAGES:
        (REFERENCE / name).write_text(page(name))
