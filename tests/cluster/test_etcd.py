"""The client of etcd, against a real one."""

import socket
import ssl
import subprocess
from functools import partial

import pytest
import trio

from meshd.cluster.membership.etcd import Etcd
from support.clusters import free_port, needs_etcd
from support.daemons import until

pytestmark = needs_etcd


def add_root(cluster):
    cluster.ask_etcd("auth/user/add", {"name": "root", "password": "secret"})
    cluster.ask_etcd("auth/role/add", {"name": "root"})
    cluster.ask_etcd("auth/user/grant", {"user": "root", "role": "root"})


def certificate(folder, name):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj"
    extra = "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key
    subprocess.run([*making.split(), f"/CN={name}", *extra], check=True, capture_output=True)
    return cert, key


@pytest.mark.slow
def test_etcds_compaction_leases_and_logins(cluster):
    async def watch_and_lease():
        etcd = Etcd([f"http://127.0.0.1:{free_port()}", cluster.url], None, None)
        assert await etcd.swap("/k/a", 0, b"1") and not await etcd.swap("/k/a", 0, b"2")
        lease = await etcd.grant(60)
        assert await etcd.swap("/k/b", 0, b"2", lease) and await etcd.renew(lease)
        await etcd.revoke(lease)
        revision, values = await etcd.read("/k/")
        assert list(values) == ["/k/a"] and not await etcd.renew(lease)
        cluster.ask_etcd("kv/compaction", {"revision": revision})
        with trio.fail_after(9):  # sooner than a quiet watch ends
            await etcd.await_change("/k/", 1)
        with trio.move_on_after(0.2) as quiet:
            await etcd.await_change("/k/", revision)
        assert quiet.cancelled_caught
        await etcd.aclose()

    cluster.start_etcd()
    add_root(cluster)
    trio.run(watch_and_lease)
    cluster.ask_etcd("auth/enable", {})
    cluster.start("a", "--etcd-user", "root", env={"MESHD_ETCD_PASSWORD": "secret"})
    wrong = cluster.start("b", "--etcd-user", "root", env={"MESHD_ETCD_PASSWORD": "guess"})
    until(lambda: "authentication failed" in wrong.log)
    cluster.await_hosts("a")
    cluster.stop_etcd()
    cluster.start_etcd()  # which forgets its tokens
    until(lambda: cluster.hosts["a"].cli("load", "hello").returncode == 0)


def test_a_login_works_before_auth_is_on_and_after_the_users_change(cluster, tmp_path):
    async def read_through_changes():
        etcd = Etcd([cluster.url], None, ("root", "secret"))
        assert await etcd.swap("/k/a", 0, b"1")
        cluster.ask_etcd("auth/enable", {})
        assert list((await etcd.read("/k/"))[1]) == ["/k/a"]
        token = cluster.ask_etcd("auth/authenticate", {"name": "root", "password": "secret"})
        user = {"name": "other", "password": "x"}
        cluster.ask_etcd("auth/user/add", user, headers={"Authorization": token["token"]})
        assert await etcd.swap("/k/b", 0, b"1")
        await etcd.aclose()

    cert, key = certificate(tmp_path, "signer")
    cluster.start_etcd(f"--auth-token=jwt,pub-key={cert},priv-key={key},sign-method=ES256")
    add_root(cluster)
    trio.run(read_through_changes)


def test_the_watch_leaves_a_member_that_hangs(cluster):
    async def watch_and_call(silent_url):
        etcd = Etcd([silent_url, cluster.url], None, None)
        with trio.fail_after(8):  # sooner than a quiet watch ends
            async with trio.open_nursery() as nursery:
                nursery.start_soon(etcd.await_change, "/k/", 1)
                await etcd.read("/k/")
        await etcd.aclose()

    cluster.start_etcd()
    cluster.ask_etcd("kv/range", {"key": "AA=="})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        trio.run(watch_and_call, f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_a_gateway_that_is_off_is_named(cluster):
    cluster.start_etcd("--enable-grpc-gateway=false")
    a = cluster.start("a")
    until(lambda: "start etcd with --enable-grpc-gateway" in a.log)


def test_etcd_over_mutual_tls_and_what_can_be_wrong_with_that(cluster, tmp_path):
    (cert, key), (other, _) = certificate(tmp_path, "etcd"), certificate(tmp_path, "other")
    cluster.url = url = cluster.url.replace("http", "https")
    cluster.start_etcd(
        "--cert-file", cert, "--key-file", key, "--trusted-ca-file", cert, "--client-cert-auth"
    )
    cluster.url = url.replace("https", "HTTPS")  # which is the same scheme
    own = "--etcd-cert", cert, "--etcd-key", key
    a, b = cluster.start("a", "--etcd-ca", cert, *own), cluster.start("b", "--etcd-ca", other, *own)
    cluster.await_hosts("a")
    until(lambda: "check --etcd-ca" in b.log)

    (tls := ssl.create_default_context(cafile=cert)).load_cert_chain(cert, key)
    cluster.ask_etcd = partial(cluster.ask_etcd, verify=tls)
    add_root(cluster)
    cluster.ask_etcd("auth/enable", {})
    until(lambda: "cannot log in by certificate" in a.log)
