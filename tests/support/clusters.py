"""A real etcd and real daemons, on loopback or each in a network namespace of its own."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from meshd.cluster.network import certs
from support.daemons import Daemon, until

needs_etcd = pytest.mark.skipif(
    not shutil.which("etcd"), reason="needs etcd: `apt-get install etcd-server`, or conda's etcd"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True, capture_output=True)


class Cluster(ExitStack):
    """Hosts are named a, b, c and so on."""

    def __init__(self, folder, *, namespaces=False):
        super().__init__()
        self.folder, self.hosts, self.etcd = folder, {}, None
        self._tag = f"meshd{os.getpid()}" if namespaces else None
        self.url = "http://10.77.0.1:2379" if namespaces else f"http://127.0.0.1:{free_port()}"
        certs.make(folder / "tls")
        self.callback(self.stop_etcd)

    def _inside(self, name):
        """What to put before a command, to run it as this host or as "etcd", the hub."""
        if not self._tag:
            return []
        space, hub = f"{self._tag}-{name}", f"{self._tag}-etcd"
        if not os.path.exists(f"/run/netns/{space}"):
            try:
                ip("netns", "add", space)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("making network namespaces needs root, and iproute2")
            self.callback(ip, "netns", "delete", space)
            ip("-n", space, "link", "set", "lo", "up")
            if space == hub:
                ip("-n", hub, "link", "add", "net", "type", "bridge")
            else:
                ip(*f"-n {hub} link add to-{name} type veth peer net netns {space}".split())
                ip("-n", hub, "link", "set", f"to-{name}", "master", "net", "up")
            ip("-n", space, "address", "add", f"{self._address(name)}/24", "dev", "net")
            ip("-n", space, "link", "set", "net", "up")
        return ["ip", "netns", "exec", space]

    def _address(self, name):
        return f"10.77.0.{1 if name == 'etcd' else ord(name)}" if self._tag else "127.0.0.1"

    def plug(self, name, *, plugged):
        """Unlike a link that is down, a port off the bridge swallows packets without a word."""
        where = ("master", "net") if plugged else ("nomaster",)
        ip("-n", f"{self._tag}-etcd", "link", "set", f"to-{name}", *where)

    def cut_link(self, one, other):
        """Each of the two sends the other's packets to a card that is not there."""
        for name, far in ((one, other), (other, one)):
            nowhere = self._address(far), "lladdr", "02:00:00:00:00:01", "dev", "net"
            ip("-n", f"{self._tag}-{name}", "neighbour", "replace", *nowhere)

    def start_etcd(self, *flags):
        peer = f"http://127.0.0.1:{2380 if self._tag else free_port()}"
        command = [
            *self._inside("etcd"), "etcd", "--data-dir", self.folder / "etcd", *flags,
            "--listen-client-urls", self.url, "--advertise-client-urls", self.url,
            "--listen-peer-urls", peer, "--heartbeat-interval=20", "--election-timeout=200",
        ]  # fmt: skip
        with (self.folder / "etcd.log").open("a") as log:
            self.etcd = subprocess.Popen(command, stdout=log, stderr=log)

    def stop_etcd(self):
        if self.etcd:
            self.etcd.kill()
            self.etcd.wait()

    def ask_etcd(self, path, body, **options):
        def ask():
            with suppress(httpx.TransportError):
                return httpx.post(f"{self.url}/v3/{path}", json=body, trust_env=False, **options)

        return until(ask).raise_for_status().json()

    def start(self, name, *flags, **options):
        (home := self.folder / name).mkdir(exist_ok=True)
        joining = "--etcd", self.url, "--host", name, "--tls", self.folder / "tls"
        listen = "--peer-listen", f"{self._address(name)}:0"
        options = {"wait": False, "prefix": self._inside(name)} | options
        self.hosts[name] = daemon = Daemon(home, *joining, *listen, *flags, **options)
        self.callback(daemon.close)
        return daemon

    def form(self, names="abc", *flags):
        self.start_etcd()
        daemons = [self.start(name, *flags) for name in names]
        self.await_hosts(names)
        return daemons

    def await_hosts(self, names):
        for daemon in map(self.hosts.get, names):
            until(daemon.answers)
            until(lambda d=daemon: [h["name"] for h in d.client.hosts()["hosts"]] == list(names))


class Proxy(ExitStack):
    """Forwards a port, and can drop every connection."""

    def __init__(self, port):
        super().__init__()
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port, self._target, self.open = self._server.getsockname()[1], port, []
        self.carried = bytearray()  # in both directions
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def __exit__(self, *_):
        self._end()
        super().__exit__(*_)

    def _accept(self):
        with suppress(OSError):
            while True:
                self.open.append(near := self.enter_context(self._server.accept()[0]))
                with suppress(ConnectionError):
                    far = self.enter_context(socket.create_connection(("127.0.0.1", self._target)))
                    self.open.append(far)
                    for pair in ((near, far), (far, near)):
                        pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        self._threads.append(threading.Thread(target=self._pump, args=pair))
                        self._threads[-1].start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += data
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def drop(self):
        while self.open:
            with suppress(OSError):
                self.open.pop().shutdown(socket.SHUT_RDWR)

    def _end(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._server.close()
        self.drop()
        for thread in self._threads:
            thread.join()
