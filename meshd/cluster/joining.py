"""From `serve`'s flags to a host of a real cluster."""

import ipaddress
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from meshd.cluster import certs
from meshd.cluster.cluster import Site
from meshd.cluster.etcd import Etcd
from meshd.cluster.records import VERSION, Build, HostId, HostRecord
from meshd.cluster.tcp import TcpNetwork
from meshd.control import tcp
from meshd.daemon import disk
from meshd.daemon.machine import Machine
from meshd.errors import Error, InputError
from meshd.program.image import open_scratch
from meshd.program.manifest import check_name

PASSWORD = "MESHD_ETCD_PASSWORD"


@dataclass(frozen=True)
class Flags:
    etcd: str
    host: str
    peer_listen: str
    tls: Path
    advertise: str | None = None
    etcd_ca: Path | None = None
    etcd_cert: Path | None = None
    etcd_key: Path | None = None
    etcd_user: str | None = None


class _Transient(Machine):
    """Its files end with the daemon, so they need not reach the disk."""

    def sync(self, path: Path) -> None:
        pass


@asynccontextmanager
async def open_site(flags: Flags, state: Path | None) -> AsyncIterator[Site]:
    check_name(flags.host, "--host")
    server, client = (certs.context(flags.tls, server_side=side) for side in (True, False))
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(aclosing(_etcd(flags)))
        listener = stack.enter_context(tcp.listen(flags.peer_listen, "--peer-listen"))
        address = flags.advertise or tcp.spell(listener)
        host, port = tcp.split(address, "--advertise")
        if not host or not port:
            raise InputError(f"--advertise takes HOST:PORT, not {address!r}")
        if not flags.advertise and ipaddress.ip_address(host).is_unspecified:
            raise InputError(f"other hosts cannot dial {address}; add --advertise HOST:PORT")

        boot = os.urandom(8).hex()
        if state:
            folder = state.absolute().with_name(f"{state.name}.cluster")
            disk_id = _claim(folder, boot, stack)
        else:
            folder, disk_id = stack.enter_context(open_scratch()), boot
        me = HostRecord(HostId(flags.host, disk_id), address, this_build(), VERSION)
        network = TcpNetwork(listener, server, client)
        yield Site(me, boot, folder, store, network, Machine() if state else _Transient())


def _claim(folder: Path, boot: str, stack: AsyncExitStack) -> str:
    try:
        complaint = f"another meshd is using {folder}; stop it, or choose another --state"
        stack.callback(os.close, disk.claim_folder(folder, complaint))
        if not (folder / "id").exists():
            with disk.replacing(folder / "id", folder / disk.PARTIAL, disk.sync) as file:
                file.write(boot.encode())
        return (folder / "id").read_text()
    except OSError as error:
        raise Error(f"cannot keep state in {folder}: {error.strerror}") from None


def _etcd(flags: Flags) -> Etcd:
    urls = [url.strip().rstrip("/") for url in flags.etcd.split(",")]
    for url in urls:
        try:
            sound = (
                (parts := urlsplit(url)).scheme in ("http", "https")
                and parts.hostname
                and parts.port != 0
            )
        except ValueError:
            sound = False
        if not sound or "@" in url:
            raise InputError("--etcd takes URLs like http://HOST:2379, with commas between them")
    tls = None
    if any(urlsplit(url).scheme == "https" for url in urls):
        try:
            tls = ssl.create_default_context(cafile=flags.etcd_ca)
            if flags.etcd_cert:
                tls.load_cert_chain(flags.etcd_cert, flags.etcd_key, password=b"")
        except OSError as error:
            raise InputError(f"cannot use --etcd-ca, --etcd-cert or --etcd-key: {error}") from None
    elif flags.etcd_ca or flags.etcd_cert:
        raise InputError("--etcd-ca and --etcd-cert need an https:// URL in --etcd")
    password = os.environ.pop(PASSWORD, None)  # programs inherit the environment
    if flags.etcd_user and password is None:
        raise InputError(f"--etcd-user needs its password in ${PASSWORD}")
    return Etcd(urls, tls, (flags.etcd_user, password or "") if flags.etcd_user else None)


def this_build() -> Build:
    import numpy as np

    config = np.show_config(mode="dicts")
    blas = config["Build Dependencies"]["blas"]
    simd = config["SIMD Extensions"]
    features = (*simd.get("baseline", ()), *simd.get("found", ()))  # type: ignore[attr-defined,unused-ignore]
    return Build(
        f"{np.__version__} with {blas['name']} {blas.get('version', '')}".strip(), features
    )
