"""Finding a program's folder by name or by path."""

from pathlib import Path

from meshd.errors import Code, InputError
from meshd.program.manifest import read_manifest
from meshd.text import suggest

SHIPPED = Path(__file__).absolute().parent.parent / "programs"
# A program that was shipped later must not hide a user's folder of the same name.
_FIRST_SHIPPED = {"fit", "hello", "infer", "ppo", "rans", "spike", "train", "train-c"}


def catalog(extra: Path | None = None) -> dict[str, Path]:
    """Program folders by name. Those in `extra` hide shipped ones."""
    return {
        manifest.parent.name: manifest.parent
        for root in (SHIPPED, extra)
        if root is not None
        for manifest in sorted(root.glob("*/program.toml"))
    }


def find(program: str, cwd: Path, extra: Path | None = None) -> Path:
    """A bare word is a catalog name first. Write `./train` for a folder that shares one."""
    known = catalog(extra)
    if program in known:
        gives_way = known[program].parent == SHIPPED and program not in _FIRST_SHIPPED
        if not (gives_way and (cwd / program / "program.toml").exists()):
            return known[program]
    try:
        folder = (cwd / program).resolve(strict=True)
    except (OSError, ValueError):
        raise InputError(
            f"no program {program[:200]!r}, here or in the catalog; {suggest(program, known)}",
            Code.NOT_FOUND,
        ) from None
    if folder.is_file() and folder.suffix == ".py" and folder.name != "program.py":
        raise InputError(f"{program} is a script, and not a program's folder; use `meshd exec`")
    if folder.is_file():
        raise InputError(f"{folder} is a file; give the program's folder, {folder.parent}")
    for names in (["program.toml"], ["program.py", "program.c"]):
        if not any((folder / name).is_file() for name in names):
            raise InputError(f"{folder} is not a program folder: it has no {' or '.join(names)}")
    return folder


def describe(extra: Path | None = None) -> list[dict[str, object]]:
    """What `meshd catalog` shows. A broken manifest is listed with its error."""
    entries: list[dict[str, object]] = []
    for name, folder in sorted(catalog(extra).items()):
        entry: dict[str, object] = {"name": name, "folder": str(folder), "error": None}
        try:
            manifest = read_manifest(folder)
            entry |= {
                "description": manifest.description,
                "settings": manifest.defaults,
            }
        except InputError as error:
            entry |= {"description": "", "settings": {}, "error": str(error)}
        entries.append(entry)
    return entries
