"""`meshd diff`: how two runs differ, from what they wrote to --out."""

import csv
import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from meshd.cli.plot import metric_named, read_history
from meshd.cli.show import Result
from meshd.daemon.exports import RUN_FILE, VERSION
from meshd.errors import InputError
from meshd.program.settings import flatten

Points = dict[tuple[int, str], dict[int, float]]  # by rank and metric, and then by step

_MAX_CODE_LINES = 200
_MAX_CURVES_SHOWN = 8


class _Record(msgspec.Struct):
    """What is compared of `run.json`."""

    version: int
    program: str
    size: int
    steps: int | None
    settings: dict[str, Any]
    versions: dict[str, str]
    status: dict[str, Any]
    inputs: dict[str, str]
    files: dict[str, str]
    sources: dict[str, str]

    @property
    def run(self) -> dict[str, Any]:
        return {"program": self.program, "-n": self.size, "--steps": self.steps}

    @property
    def end(self) -> dict[str, Any]:
        return {key: self.status.get(key) for key in ("state", "committed_step", "digest")}


def _read(folder: Path) -> tuple[_Record, Points]:
    try:
        fields = json.loads((folder / RUN_FILE).read_bytes())
        if (version := fields["version"]) != VERSION:
            raise InputError(f"{folder / RUN_FILE} has format version {version}; upgrade meshd")
        return msgspec.convert(fields, _Record), _read_points(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{folder} has no {RUN_FILE}; give folders that --out has written"
        ) from None
    except (OSError, ValueError, TypeError, LookupError, csv.Error) as error:
        raise InputError(f"cannot read the run in {folder}: {error!r}") from None


def _read_points(folder: Path) -> Points:
    """Runs of different lengths keep different extremes, and share more evenly spaced points."""
    points: Points = {}
    if (folder / "history.csv").exists():
        points = {key: dict(zip(*it, strict=True)) for key, it in read_history(folder).items()}
    if (folder / "metrics.csv").exists():
        with (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file:
            (_, *names), *rows = filter(None, csv.reader(file))
        for column, name in enumerate(names, 1):
            even = {int(row[0]): float(row[column]) for row in rows if row[column]}
            points[0, metric_named(name)] = even | points.get((0, metric_named(name)), {})
    return points


def compare(first: Path, second: Path) -> Result:
    (a, a_points), (b, b_points) = _read(first), _read(second)
    partings = [
        parting
        for key in a_points.keys() & b_points.keys()
        if (parting := _parting(*key, a_points[key], b_points[key]))
    ]
    partings.sort(key=lambda it: (it["step"], it["rank"], it["name"]))
    shared = [a_points[key].keys() & b_points[key].keys() for key in a_points if key in b_points]
    names = [{name for _, name in points} for points in (a_points, b_points)]
    return {
        "a": str(first),
        "b": str(second),
        "run": _differing(a.run, b.run),
        "settings": _differing(flatten(a.settings), flatten(b.settings)),
        "inputs": sorted(_differing(a.inputs, b.inputs)),
        "versions": _differing(a.versions, b.versions),
        "code": {name: _patch(name, a, b) for name in _differing(a.files, b.files)},
        "end": _differing(a.end, b.end),
        "first_step": partings[0]["step"] if partings else None,
        "curves": partings,
        "compared_points": sum(map(len, shared)),
        "only_in_one": sorted(names[0] ^ names[1]),
    }


def _differing(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    """By spelling, so that 1 differs from 1.0 and NaN equals NaN."""
    pairs = {key: [a.get(key), b.get(key)] for key in a | b}
    return {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _parting(rank: int, name: str, a: dict[int, float], b: dict[int, float]) -> Result | None:
    agreed = None
    for step in sorted(a.keys() & b.keys()):
        if repr(a[step]) != repr(b[step]):
            values = [a[step], b[step]]
            return {"name": name, "rank": rank, "step": step, "agreed": agreed, "values": values}
        agreed = step
    return None


def _patch(name: str, a: _Record, b: _Record) -> str:
    if name not in a.files or name not in b.files:
        return f"{name} is only in {'the first' if name in a.files else 'the second'}"
    texts = [it.sources[name].splitlines() for it in (a, b) if name in it.sources]
    lines = list(difflib.unified_diff(*texts, n=2, lineterm=""))[2:] if len(texts) == 2 else []  # type: ignore[arg-type, misc]
    more = ["..."] * (len(lines) > _MAX_CODE_LINES)
    return "\n".join([f"{name} differs", *lines[:_MAX_CODE_LINES], *more])


def comparison_text(result: Result) -> str:
    def changes(part: str) -> list[str]:
        return [f"{key}: {_spelled(a)} -> {_spelled(b)}" for key, (a, b) in result[part].items()]

    inputs = [f"{key}: its file has other contents" for key in result["inputs"]]
    sections = {
        "settings": changes("run") + changes("settings") + inputs,
        "code": "\n".join(result["code"].values()).splitlines(),
        "versions": changes("versions"),
        "end": changes("end"),
    }
    lines = [f"{result['a']} -> {result['b']}"]
    for title, body in sections.items():
        lines += [f"{title}:" if body else f"{title}: the same", *(f"  {it}" for it in body)]
    return "\n".join([*lines, *_curve_lines(result)])


def _spelled(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _curve_lines(result: Result) -> Iterator[str]:
    if result["curves"]:
        yield f"curves: they part at step {result['first_step']}"
    elif count := result["compared_points"]:
        yield f"curves: the same, at all {count:,} points that both have"
    else:
        yield "curves: they have no point in common"
    first_of_each = {it["name"]: it for it in reversed(result["curves"])}
    for it in sorted(first_of_each.values(), key=lambda it: it["step"])[:_MAX_CURVES_SHOWN]:
        a, b = it["values"]
        line = f"  {it['name']} on rank {it['rank']}, step {it['step']}: {a!r} -> {b!r}"
        has_gap = it["agreed"] is not None and it["agreed"] < it["step"] - 1
        yield line + (f" (the point before, of step {it['agreed']}, is the same)" * has_gap)
    if result["only_in_one"]:
        yield f"  only one run has {', '.join(result['only_in_one'])}"
