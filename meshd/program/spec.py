"""Everything that a group's result depends on, fixed at load."""

import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from msgspec import Struct
from msgspec.structs import replace

from meshd.errors import Error, InputError
from meshd.program import catalog, image, settings
from meshd.program.manifest import Manifest, check_name, read_manifest
from meshd.program.resumed_settings import ResumedSettings
from meshd.relay.links import Link

MAX_MEMBERS = 64
MAX_STEPS = 2**62
AUTO_LINK = "auto"  # direct. Whatever its link, a group that spans hosts is relayed


class ScriptOptions(Struct, frozen=True):
    snapshots: bool = True
    order: int | None = None
    sync_sends: bool = False
    checks_redo: bool = False
    warning_signals: tuple[int, ...] = ()  # Slurm's. A rank that dies of one is not recovered


class RunOptions(Struct, frozen=True, omit_defaults=True):
    """For looking into a run. None changes its result."""

    checkpoint_every: int | None = None  # steps
    keep: int = 3  # checkpoints
    stop_on_nan: bool = False
    sanitize: bool = False
    trace_folder: str | None = None  # where members write their spans


class Spec(Struct, frozen=True):
    name: str
    manifest: Manifest
    size: int
    steps: int | None
    link: Link
    settings: dict[str, Any]
    given: tuple[str, ...]
    source: str  # the folder that the user knows
    image: str  # our copy of it
    files: dict[str, str]  # digests of the image's files, by relative path
    inputs: dict[str, str]  # digests of what the path settings name, by setting
    script: ScriptOptions | None = None  # if it is one of `meshd exec`
    options: RunOptions = RunOptions()

    def check_inputs(self) -> None:
        leaves = settings.flatten(self.settings)
        for key, digest in self.inputs.items():
            if (now := image.digest_of(Path(leaves[key]))) != digest:
                what = (
                    "is missing"
                    if now == image.ABSENT
                    else "has changed since the group was loaded"
                )
                raise InputError(
                    f"{leaves[key]} (the setting {key!r}) {what}, so going on would change the "
                    "result; put it back, or start afresh"
                )

    @property
    def is_compiled(self) -> bool:
        return "program.py" not in self.files

    @property
    def image_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(sorted(self.files.items())).encode())

    def fingerprint(self) -> dict[str, str]:
        """Its code and its settings, by names that a user knows. A path counts by what it names."""
        values = {key: repr(value) for key, value in settings.flatten(self.settings).items()}
        named = {f"the setting {key!r}": it for key, it in (values | self.inputs).items()}
        is_shipped = Path(self.source).parent == catalog.SHIPPED  # so it changes with meshd
        return ({"the program": self.manifest.name} if is_shipped else self.files) | named

    def again(self, program: str, cwd: Path) -> "LoadRequest":
        """The request that led to this group, for other code."""
        leaves = settings.flatten(self.settings)
        given = {key: leaves[key] for key in self.given}
        return LoadRequest(
            program, cwd, self.size, self.steps, self.name, self.link, None, given, self.options
        )

    def copied(self) -> "Spec":
        """The same, with an image of its own."""
        folder = f"{Path(self.image).with_name(self.manifest.name)}-{os.urandom(6).hex()}"
        try:
            shutil.copytree(self.image, folder)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise Error(f"cannot copy the image of {self.name}: {error}") from None
        return replace(self, image=folder)


@dataclass(frozen=True)
class LoadRequest:
    """A group as the user asked for it."""

    program: str
    cwd: Path
    size: int = 1
    steps: int | None = None
    name: str | None = None
    link: str = AUTO_LINK
    config: str | settings.Table | None = None
    assignments: list[str] | settings.Table = field(default_factory=list)
    options: RunOptions = field(default_factory=RunOptions)
    start_from: Path | None = None  # a checkpoint, or a folder of them
    outputs: tuple[Path, ...] = ()  # files that are no part of the program, even in its folder


def check_size(size: int, given_to: str) -> None:
    if not 1 <= size <= MAX_MEMBERS:
        raise InputError(f"{given_to}: a group has 1 to {MAX_MEMBERS} members, not {size}")


def check(request: LoadRequest) -> None:
    check_size(request.size, "-n")
    if request.steps is not None and not 0 <= request.steps <= MAX_STEPS:
        raise InputError(f"--steps must be from 0 to {MAX_STEPS}, not {request.steps}")
    if request.link not in (AUTO_LINK, *Link):
        raise InputError(f"--link must be 'auto', 'direct' or 'relay', not {request.link[:80]!r}")
    if request.name is not None:
        check_name(request.name, "--name")


def prepare(
    request: LoadRequest, images: Path, programs: Path | None = None,
    resumed: ResumedSettings | None = None,
) -> Spec:  # fmt: skip
    """Check a request, and copy its program into a new folder under `images`."""
    check(request)
    folder = None
    try:
        source = catalog.find(request.program, request.cwd, programs)
        manifest = read_manifest(source)
        if request.options.sanitize and (source / "program.py").exists():
            raise InputError(f"--sanitize is for programs in C, and {manifest.name} is in Python")
        values, given = settings.resolve(
            manifest, request.config, request.assignments, request.cwd,
            resumed if resumed and resumed.program == manifest.name else None,
            shipped=source.parent == catalog.SHIPPED,
        )  # fmt: skip
        leaves = settings.flatten(values)
        paths = {key: leaves[key] for key in manifest.paths if os.path.isabs(leaves.get(key, ""))}
        inputs = {key: image.digest_of(Path(path)) for key, path in paths.items()}
        folder = tempfile.mkdtemp(prefix=f"{manifest.name}-", dir=images)
        files = image.capture(source, Path(folder), request.outputs)
    except (InputError, OSError, ValueError) as error:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, InputError):
            raise
        raise InputError(f"cannot load {request.program[:200]!r}: {error}") from None
    return Spec(
        name=request.name or manifest.name,
        manifest=manifest,
        size=request.size,
        steps=request.steps,
        link=Link.DIRECT if request.link == AUTO_LINK else Link(request.link),
        settings=values,
        given=given,
        source=str(source),
        image=folder,
        files=files,
        inputs=inputs,
        options=request.options,
    )
