"""What a host tells the others about itself."""

from contextlib import suppress
from importlib import metadata

from meshd.core.cluster.state import PROTOCOL, VERSION, Build, HostId, HostRecord

_COMPARED_LIBRARIES = "torch", "gymnasium"


def this_host(holder: HostId, address: str) -> HostRecord:
    libraries = {}
    for name in _COMPARED_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    return HostRecord(holder, address, this_build(), VERSION, PROTOCOL, tuple(libraries.items()))


def this_build() -> Build:
    import numpy as np

    config = np.show_config(mode="dicts")
    blas = config["Build Dependencies"]["blas"]
    simd = config["SIMD Extensions"]
    features = (*simd.get("baseline", ()), *simd.get("found", ()))  # type: ignore[attr-defined,unused-ignore]
    return Build(
        f"{np.__version__} with {blas['name']} {blas.get('version', '')}".strip(), features
    )
