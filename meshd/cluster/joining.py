"""From `serve`'s flags to a host of a real cluster."""

import ipaddress
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from meshd import limits
from meshd.cluster.host import Site
from meshd.cluster.identity import this_host
from meshd.cluster.membership.etcd import Etcd
from meshd.cluster.network import certs
from meshd.cluster.network.tcp import TcpNetwork
from meshd.control import tcp
from meshd.core.cluster.state import HostId
from meshd.daemon.machine import Machine
from meshd.daemon.storage.disk import PARTIAL, ClaimedFolder, Disk, Folder
from meshd.errors import Error, InputError
from meshd.program.manifest import check_name
from meshd.program.scratch import Scratch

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
    unencrypted: bool = False


class _TransientDisk(Disk):
    """Its files end with the daemon, so they need not reach the disk."""

    def sync(self, path: Path) -> None:
        pass


class _ClusterFolder:
    """`FILE.cluster`. Its `id` tells this host's files from those of another with its name."""

    def __init__(self, path: Path, new_id: str) -> None:
        self.path = path
        complaint = f"another meshd is using {path}; stop it, or choose another --state"
        self._claimed = ClaimedFolder(path, Disk(), complaint)
        self.id = (path / "id").read_text() if (path / "id").exists() else new_id
        self.mend()

    def mend(self) -> bool:
        was_deleted = self._claimed.mend()
        if not (self.path / "id").exists():
            with Disk().replacing(self.path / "id", self.path / PARTIAL) as file:
                file.write(self.id.encode())
        return was_deleted

    def close(self) -> None:
        self._claimed.close()


@asynccontextmanager
async def open_site(flags: Flags, state: Path | None) -> AsyncIterator[Site]:
    check_name(flags.host, "--host")
    certs.context(flags.tls, server_side=True)  # a bad folder is refused first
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
        folder: Folder
        if state:
            folder = kept = stack.enter_context(closing(_claim(state, boot)))
            disk, disk_id = Disk(), kept.id
        else:
            folder, disk, disk_id = stack.enter_context(Scratch()), _TransientDisk(), boot
        me = this_host(HostId(flags.host, disk_id), address)
        network = TcpNetwork(listener, flags.tls, encrypts=not flags.unencrypted)
        yield Site(me, boot, folder, store, stack.enter_context(closing(network)), Machine(disk))


def _claim(state: Path, boot: str) -> _ClusterFolder:
    path = state.absolute().with_name(f"{state.name}.cluster")
    try:
        return _ClusterFolder(path, boot)
    except OSError as error:
        raise Error(f"cannot keep state in {path}: {limits.explain(error)}") from None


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
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's; etcd's own client is not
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
