"""Looking into a live rank: stacks, breakpoints and gdb."""

import os
import pty
import select
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from support.daemons import MESHD, cli, kill, pids, until

ONE_IS_LATE = """
    def dawdle(self):
        while not (TMP / "go").exists(): time.sleep(0.01)
    async def step(self):
        if self.ctx.rank == 1: self.dawdle()
        await self.ctx.allreduce(self.v)
"""
HANGS_IN_C = """#include <meshd.h>
void step(meshd_ctx *ctx) {
    for (volatile int spin = ctx->rank; spin;) {}
    meshd_barrier(ctx);
}
"""


def stacks_when(client, name, words):
    def look():
        time.sleep(0.15)  # a look interrupts a wait, which is reported once it has lasted 0.1 s
        stacks = client.stacks(name)["stacks"]
        return words in stacks[0]["doing"] and stacks

    return until(look)


@pytest.fixture
def hanging(tmp_path):
    (folder := tmp_path / "hanging").mkdir()
    (folder / "program.toml").write_text('name = "it"\ntask_ms = 60000')
    (folder / "program.c").write_text(HANGS_IN_C)
    return folder


def test_like_ranks_are_folded_with_what_they_wait_for(daemon, write_program):
    program = write_program(ONE_IS_LATE, "task_ms = 60000")
    workers = pids(daemon.client.load(program, n=4))
    waiting, late = stacks_when(daemon.client, "it", "for rank 1")
    assert (waiting["ranks"], late["ranks"]) == ([0, 2, 3], [1])
    assert waiting["doing"] == "waits in allreduce(int64 (4,), op='sum'), for rank 1"
    assert [it["function"] for it in late["frames"]] == ["step", "dawdle"]
    assert late["frames"][0]["file"] == str(program / "program.py")
    kill(workers[3], signal.SIGSTOP)
    until(lambda: "rank 3 is stopped by a signal" in daemon.cli("stacks", "it").stdout)
    assert "await self.ctx.allreduce(self.v)" in daemon.cli("stacks", "it").stdout
    kill(workers[3], signal.SIGCONT)
    daemon.client.unload("it")


def test_a_program_in_c_shows_its_lines(client, hanging):
    client.load(hanging, n=2)
    waiting, spinning = stacks_when(client, "it", "waits in barrier()")
    assert (waiting["frames"][0]["line"], spinning["frames"][0]["line"]) == (4, 3)
    client.unload("it")


def test_a_script_shows_its_stacks(daemon, scripts):
    scripts.write("if rank: time.sleep(600)\nworld.recv(source=1, tag=5)")
    daemon.cli("exec", "-n", 2, "--detach", "it.py", cwd=scripts.folder, env=scripts.environment)
    waiting, sleeping = stacks_when(daemon.client, "it", "waits in recv(source=1, tag=5)")
    assert (waiting["frames"][-1]["line"], sleeping["frames"][-1]["line"]) == (3, 2)
    daemon.client.unload("it")


class Screen:
    def __init__(self, fd):
        self.fd, self._unread = fd, ""

    def expect(self, words):
        """Returns what came before."""
        while words not in self._unread:
            assert select.select([self.fd], [], [], 60)[0], self._unread
            try:
                self._unread += os.read(self.fd, 4096).decode(errors="replace")
            except OSError:
                pytest.fail(self._unread)
        before, _, self._unread = self._unread.partition(words)
        return before

    def type(self, text):
        os.write(self.fd, text.encode())


@contextmanager
def on_a_terminal(*words, status, **options):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "-c", *map(str, words)], **streams, **options) as process:
        os.close(theirs)
        try:
            yield Screen(ours)
            with suppress(OSError):
                while select.select([ours], [], [], 60)[0] and os.read(ours, 4096):
                    pass
            assert process.wait(10) == status
        finally:
            process.kill()
            os.close(ours)


def test_ranks_take_turns_at_the_prompt_and_no_deadline_fires(write_program):
    body = """
        async def step(self):
            mine = 40 + self.ctx.rank
            if self.ctx.step == 5: breakpoint()
            await self.ctx.barrier()
    """
    run = *MESHD, "run", write_program(body, "task_ms = 500"), "-n", 2, "--steps", 9
    with on_a_terminal(*run, status=0) as screen:
        seen = set()
        for _ in range(2):
            screen.expect("(Pdb) ")
            time.sleep(0.8)  # past the deadline
            screen.type("p mine * 2\n")
            seen.add(screen.expect("\r\n[").split()[-1])
            screen.expect("(Pdb) ")
            screen.type("c\n")
        assert seen == {"80", "82"}
        assert "going back" not in screen.expect("done at step 9")


def test_a_script_stops_at_a_breakpoint_in_any_rank(scripts):
    scripts.write("x = 6 * rank\nif rank: breakpoint()\nprint('sum', world.allreduce(x))")
    with on_a_terminal(
        *scripts.line(), status=0, cwd=scripts.folder, env=scripts.environment
    ) as it:
        assert "it.py(" in it.expect("[1] (Pdb) ")
        it.type("x += 1\nc\n")
        it.expect("sum 7")


def test_ctrl_backslash_shows_a_runs_stacks_and_it_goes_on(write_program, tmp_path):
    program = write_program(ONE_IS_LATE.replace("while", "print('late')\n        while"))
    with on_a_terminal(*MESHD, "run", program, "-n", 2, "--steps", 1, status=0) as screen:
        screen.expect("late")
        screen.type("\x1c")
        screen.expect("in dawdle")
        (tmp_path / "go").touch()


def test_quitting_ends_the_run_at_once(write_program):
    program = write_program("async def step(self):\n breakpoint()\n self.v += 1")
    for typed in ("w\nq\n", ""):
        run = cli("run", program, "--steps", 3, input=typed)
        assert run.returncode == 1 and "the debugger of rank 0 was quit" in run.stderr
        assert "going back" not in run.stderr and "meshd/worker" not in run.stdout


def test_a_daemon_passes_over_a_breakpoint(client, write_program):
    client.load(write_program("async def step(self): breakpoint()"), steps=5)
    assert client.wait("it")["state"] == "done"
    until(lambda: "passing over breakpoint()" in str(client.logs("it")))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_finds_the_line_and_no_deadline_fires_meanwhile(client, hanging):
    (hanging / "program.toml").write_text('name = "it"\ntask_ms = 1500')
    (hanging / "program.c").write_text(HANGS_IN_C.replace("ctx->rank", "0"))
    pid = pids(client.load(hanging, n=2))[1]
    commands = "break step", "continue", "backtrace 1", "shell sleep 3", "detach"
    words = ["gdb", "-q", "-nx", "-batch", "-p", str(pid), *(f"-ex={it}" for it in commands)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert "#0  step (ctx=" in done.stdout and "program.c:" in done.stdout, done.stderr
    assert client.status("it")["recoveries"] == 0
