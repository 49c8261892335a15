"""Building a `program.c` with the system's compiler. Only workers do."""

import fcntl
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

from meshd.errors import InputError
from meshd.program.image import digest_of
from meshd.program.scratch import cache_folder

INCLUDE = Path(__file__).parent.parent / "native/include"
KEPT = 64
_TIMEOUT_S = 50  # within a launch's deadline
# No flag may let the compiler change a float's bits. -Bsymbolic, since libc has a `step` too.
_FLAGS = (
    "-std=gnu11", "-O3", "-ffp-contract=off", "-Wall", "-Werror=implicit-function-declaration",
    "-shared", "-fPIC", "-Wl,-Bsymbolic,--no-undefined", "-g", "-fno-optimize-sibling-calls",
)  # fmt: skip
_SANITIZING = (
    "-O1", "-fsanitize=address", "-fno-omit-frame-pointer",
    "--param=asan-instrument-allocas=0",  # their guards lie on the stack, which greenlet copies
)  # fmt: skip
_SEARCH_PATHS = "CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH"
_SETTLED_HEADERS = "/usr/include/", "/usr/lib/", f"{INCLUDE}/"
_SANITIZER_OPTIONS = (
    "detect_leaks=0:abort_on_error=1"
    ":detect_stack_use_after_return=1"  # arrays then lie off the stack, which greenlet copies whole
    ":fast_unwind_on_fatal=1:malloc_context_size=4:print_legend=0"  # it leaves out Python's frames
)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def sanitizer_environment() -> dict[str, str]:
    """For a process that will load a sanitized program. It is empty if there is no sanitizer."""
    with suppress(OSError, subprocess.SubprocessError):
        asking = [*_compiler(), "-print-file-name=libasan.so"]
        found = subprocess.run(asking, stdout=subprocess.PIPE, timeout=_TIMEOUT_S).stdout.strip()
        if os.path.isabs(found):
            options = f"{_SANITIZER_OPTIONS}:{os.environ.get('ASAN_OPTIONS', '')}"
            return {"LD_PRELOAD": os.fsdecode(found), "ASAN_OPTIONS": options}
    return {}


def build(image: str, source: str, macros: list[str], sanitize: bool) -> bytes:
    """The shared library for every .c file at the top of the image. Errors name `source`."""
    compiler = _compiler()
    if not (found := shutil.which(compiler[0])):
        raise InputError(
            f"{source}/program.c needs a C compiler: install {compiler[0]}, or set $CC"
        )
    made, compiler = os.stat(found), [*compiler, *_FLAGS, *(f"-D{macro}" for macro in macros)]
    compiler += f"-fdebug-prefix-map=.={source}", *(_SANITIZING if sanitize else ())
    recipe = (
        digest_of(Path(image)), digest_of(INCLUDE), compiler, platform.machine(), made.st_size,
        made.st_mtime_ns, [os.environ.get(name) for name in _SEARCH_PATHS],
    )  # fmt: skip
    files = sorted(f"./{path.name}" for path in Path(image).glob("*.c"))
    command = [*compiler, f"-I{INCLUDE}", *files]

    with tempfile.TemporaryDirectory() as scratch:
        folder = cache_folder() or Path(scratch)
        # What lies outside the image may change, so such a build serves only its own recoveries.
        for_all, for_image = (folder / f"{_hash(it)}.so" for it in (recipe, (recipe, image)))
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a group's members all come at once
            if not (library := next(filter(Path.exists, (for_all, for_image)), None)):
                _compile(command, image, source, partial := folder / "partial")
                reaches_out = len(_compiler()) > 1 or _has_outside_headers(command, image, source)
                library = partial.rename(for_image if reaches_out else for_all)
                for old in sorted(folder.glob("*.so"), key=os.path.getmtime)[:-KEPT]:
                    old.unlink()
            return library.read_bytes()


def _hash(recipe: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(recipe).encode())


def _has_outside_headers(command: list[str], image: str, source: str) -> bool:
    rules = _run([*command, "-M"], image, source)  # for make, with a backslash before a space
    paths = re.findall(r"(?<!\\)\s((?:/|\.\./)\S*)", rules)
    return not all(path.startswith(_SETTLED_HEADERS) for path in paths)


def _compile(command: list[str], image: str, source: str, output: Path) -> None:
    print(_run([*command, "-lm", "-o", str(output.absolute())], image, source), end="")  # warnings
    with output.open("rb") as file:
        os.fsync(file.fileno())


def _run(command: list[str], image: str, source: str) -> str:
    try:
        done = subprocess.run(
            command, cwd=image, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
            errors="replace", timeout=_TIMEOUT_S,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise InputError(f"{source}/program.c took over {_TIMEOUT_S} s to compile") from None
    if done.returncode:
        raise InputError(f"cannot compile the program in {source}:\n{done.stdout.rstrip()}")
    return done.stdout
