"""A NIR file's nodes and edges, with its nested graphs opened up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import meshd
from meshd.programs.kit.extras import need
from meshd.programs.kit.weights import Array
from meshd.programs.kit.wording import there_are

from .form import MAX_FILE_BYTES

Edge = tuple[str, str]


@dataclass(frozen=True)
class Node:
    kind: str
    fields: dict[str, Any]

    def numbers(self, key: str, default: float | None = None, *, finite: bool = True) -> Array:
        if (value := self.fields.get(key, default)) is None:
            raise meshd.InputError(f"it has no {key}")
        try:
            numbers = np.asarray(value, float)
        except (TypeError, ValueError):
            raise meshd.InputError(f"its {key} must be numbers") from None
        if (bad := numbers[~np.isfinite(numbers) if finite else np.isnan(numbers)]).size:
            raise meshd.InputError(f"its {key} must be finite, not {bad[0]}")
        return numbers

    def counts(self, key: str, least: int = 1, length: int | None = None) -> tuple[int, ...]:
        """Whole numbers. With a `length`, one stands for that many."""
        numbers = self.numbers(key).ravel()
        if length and len(numbers) == 1:
            numbers = numbers.repeat(length)
        is_whole = (numbers % 1 == 0) & (least <= numbers) & (numbers < 2**31)
        if not is_whole.all() or length not in (None, len(numbers)):
            raise meshd.InputError(f"its {key} cannot be {str(numbers.tolist())[:80]}")
        return tuple(map(int, numbers))


@contextmanager
def about(name: str) -> Iterator[None]:
    """Puts the node's name before a refusal from within."""
    try:
        yield
    except meshd.InputError as error:
        raise meshd.InputError(f"node {name!r}: {error}") from None


def read_graph(path: Path) -> tuple[dict[str, Node], list[Edge]]:
    """Not by `nir.read`, whose checks of shapes refuse some of what exporters write."""
    need("spike", "nir")
    import h5py  # type: ignore[import-untyped]
    from nir.serialization import hdf2dict  # type: ignore[import-untyped]

    sizes: list[int] = []
    nodes: dict[str, Node] = {}
    try:
        with h5py.File(path, "r") as file:
            file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
            if sum(sizes) > MAX_FILE_BYTES:
                raise meshd.InputError(
                    f"unpacked, it is over the limit of {MAX_FILE_BYTES >> 20} MiB"
                )
            edges = _open(hdf2dict(file["node"]), "", nodes)
    except meshd.InputError:
        raise
    except KeyError as error:
        raise meshd.InputError(
            f"it is no whole NIR graph ({error}): check that `nir.write` ended without an error"
        ) from None
    except Exception as error:  # h5py raises a dozen kinds for a file that is no graph
        raise meshd.InputError(f"cannot read it as a NIR graph: {error!r}") from None
    for source, target in edges:
        if source not in nodes or target not in nodes:
            raise meshd.InputError(f"the edge from {source!r} to {target!r} names no node")
    return nodes, edges


def _open(graph: dict[str, Any], prefix: str, nodes: dict[str, Node]) -> list[Edge]:
    """Adds the graph's nodes, and returns its edges. Node b in the nested graph a becomes `a.b`,
    and that graph's Input and Output nodes only pass values on."""
    edges, inner = [], graph["nodes"]
    for name, fields in inner.items():
        if (kind := fields["type"]) == "NIRGraph":
            edges += _open(fields, f"{prefix}{name}.", nodes)
        elif prefix + name in nodes:
            raise meshd.InputError(f"two nodes have the name {prefix + name!r}")
        else:
            is_port = prefix and kind in ("Input", "Output")
            nodes[prefix + name] = Node("Identity" if is_port else kind, fields)

    def end(name: str, port_kind: str) -> str:
        if name not in inner or inner[name]["type"] != "NIRGraph":
            return prefix + name
        ports = [key for key, it in inner[name]["nodes"].items() if it["type"] == port_kind]
        if len(ports) != 1:
            raise meshd.InputError(
                f"an edge must name one {port_kind} of the nested graph {prefix + name!r}, as in "
                f"'{name}.port'; {there_are(ports)}"
            )
        return f"{prefix}{name}.{ports[0]}"

    return edges + [
        (end(source.decode(), "Output"), end(target.decode(), "Input"))
        for source, target in graph["edges"]
    ]
