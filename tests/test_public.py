import importlib
import inspect
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import meshd
from meshd.control.methods import METHODS
from meshd.testing import launch


def test_the_public_surface_is_exactly_this():
    assert dir(meshd) == [
        "AsyncClient", "Client", "Context", "Error", "InputError", "OP_INIT", "OP_REQUEST",
        "OP_TASK", "Program", "R_BAD_OP", "R_NONE", "testing", "warp_sum",
    ]  # fmt: skip
    assert all(getattr(meshd, name) is not None for name in dir(meshd))


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("testing", "Member Report launch simulate"),
        ("programs.fit", "Info Session"),
        ("programs.spike", "Chips Network"),
    ],
)
def test_and_that_of_the_packages_this(module, names):
    assert importlib.import_module(f"meshd.{module}").__all__ == names.split()


@pytest.mark.parametrize(
    ("cls", "names"),
    [
        (
            meshd.Context,
            "allgather allreduce alltoall array barrier broadcast config count default_steps "
            "finish folder gather given metric param push rank read recv reduce_scatter rng rows "
            "scatter send sendrecv size slot step steps subgroup take_input",
        ),
        (meshd.testing.Member, "call consume counters metrics pid publish pushed rank view wait"),
    ],
)
def test_and_that_of_the_classes_this(cls, names):
    offered = {*dir(cls), *(name for it in cls.__mro__ for name in inspect.get_annotations(it))}
    assert sorted(name for name in offered if not name.startswith("_")) == names.split()


@pytest.mark.parametrize("client", [meshd.Client, meshd.AsyncClient])
def test_the_clients_follow_the_table_of_methods(client):
    for name, params in METHODS.items():
        if name in ("records", "changes"):  # `follow` and `watch` call these
            continue
        keywords = list(inspect.signature(getattr(client, name)).parameters)[1:]
        assert keywords == list(params.__struct_fields__)


@pytest.mark.parametrize(
    ("module", "heavy"), [("worker.fork_server", "trio"), ("cli.run", "numpy")]
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, meshd.{module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_run_loads_openssl_only_once_it_is_used():
    code = """if True:
        import sys
        from meshd.cli.head_start import head_start
        with head_start() as fork_server:
            import meshd.cli.run, trio
        fork_server.close()
        assert not {"_ssl", "_hashlib"} & sys.modules.keys()
        import ssl
        trio.SSLStream(None, ssl.create_default_context(), server_hostname="host")
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_kept_view_outlives_its_group():
    with launch("hello") as (member,):
        member.call(meshd.OP_INIT)
        view = member.view
    del member
    assert bytes(view[:4]) == b"HELO"


def test_the_harness_reports_refusals_exceptions_and_deaths(write_program):
    folder = write_program("""
        def task(self, op, arg):
            if op == 3: raise meshd.InputError("not today")
            if op == 4: return 1 // 0
            os._exit(9)
    """)
    with launch(folder) as (member,):
        with pytest.raises(meshd.InputError, match=r"^not today$"):
            member.call(3)
        with pytest.raises(meshd.Error, match="ZeroDivisionError"):
            member.call(4)
        with pytest.raises(meshd.Error, match="rank 0 exited with status 9"):
            member.call(5)


@pytest.fixture
def stuck(write_program):
    with launch(write_program("def task(self, op, arg): time.sleep(1000)")) as (member,):
        yield member, member.publish(0)


def test_ctrl_c_ends_a_native_wait(stuck):
    member, ticket = stuck
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        member._mailbox.collect(ticket, 1000)  # one long wait: `wait` takes many short ones
    timer.join()


def test_other_signals_neither_end_nor_extend_a_native_wait(stuck):
    member, ticket = stuck
    heard, over = [], threading.Event()
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))

    def pester():  # a wait that began anew at each signal would never end
        while not over.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    thread = threading.Thread(target=pester)
    thread.start()
    try:
        began = time.monotonic()
        assert member._mailbox.collect(ticket, 0.5) is None
        assert time.monotonic() - began >= 0.5
        assert heard
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGUSR1, before)
