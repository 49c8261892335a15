"""`meshd new`."""

from pathlib import Path
from string import Template

from meshd.errors import InputError
from meshd.program.manifest import check_name


def write_program(folder: Path, *, compiled: bool) -> list[str]:
    check_name(folder.name, "a program's name")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} exists and is not empty; choose another name")
        names = "program.c" if compiled else "program.py", "program.toml", "test_program.py"
        templates = [Path(__file__).with_name("template") / f"{name}.txt" for name in names]
        for template in templates:
            text = Template(template.read_text()).substitute(name=folder.name)
            (folder / template.stem).write_text(text)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    return [str(folder / template.stem) for template in templates]
