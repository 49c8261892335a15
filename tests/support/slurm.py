"""A real Slurm with the nodes n1, n2 and n3, in a network namespace of its own."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.clusters import ip
from support.daemons import MESHD, until

needs_slurm = pytest.mark.skipif(
    os.getuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))),
    reason="needs root, and `apt-get install slurmctld slurmd slurm-client munge iproute2`",
)

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=requeue_delay=1,batch_sched_delay=0,sched_interval=1
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=2 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        self.folder.chmod(0o755)
        self._space = f"meshd{os.getpid()}-slurm"
        (configuration := self.folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=self.folder)
        )
        self.variables = {"SLURM_CONF": str(configuration), "HOME": str(self.folder)}

    def start(self):
        ip("netns", "add", self._space)
        self.callback(ip, "netns", "delete", self._space)
        # Slurm resolves no name unless some interface other than loopback has an address.
        for words in (
            "link set lo up", "link add one type veth peer two", "link set one up",
            "link set two up", "address add 10.78.0.1/24 dev one",
        ):  # fmt: skip
            ip("-n", self._space, *words.split())
        (key := self.folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = (f"--{it}-file={self.folder}/munge.{it}" for it in ("key", "pid", "seed"))
        self._serve("munged", "-F", "-f", f"--socket={self.folder}/munge.socket", *files)
        until((self.folder / "munge.socket").exists)
        self._serve("slurmctld", "-D")
        for node in ("n1", "n2", "n3"):
            self._serve("slurmd", "-D", "-N", node)
        self.await_idle()

    def await_idle(self):
        until(lambda: self.run("sinfo", "-h", "-o", "%t %D").stdout == "idle 3\n")

    def _serve(self, *command):
        with (self.folder / "log").open("a") as log:
            process = self.popen(*command, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.terminate)

    def popen(self, *command, env=os.environ, **options):
        named = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"
        # `ip netns exec` would hide /sys/fs/cgroup, which slurmd looks for.
        line = ["nsenter", f"--net=/run/netns/{self._space}", *named, *map(str, command)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(line, env=env | self.variables, text=True, **(pipes | options))

    def run(self, *command, **options):
        return finish(self.popen(*command, **options))

    def srun(self, shape, *words, **options):
        """Starts `meshd WORDS` under `srun SHAPE`."""
        return self.popen("srun", *shape.split(), *MESHD, *words, **options)

    def signal_step(self, name):
        self.run(
            "scancel", f"--signal={name}", self.run("squeue", "-hs", "-o", "%i").stdout.strip()
        )


def finish(process):
    with process:
        try:
            out, err = process.communicate(timeout=150)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
