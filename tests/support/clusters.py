"""A real etcd and real daemons, on loopback or each in a network namespace of its own."""

import os
import shutil
import socket
import subprocess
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
