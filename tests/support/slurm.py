"""A one-node Slurm cluster of a test's own. It listens on loopback, in a network namespace that nothing else is in."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from doppler_engine.experiments.sweep.slurm import COMMANDS

CPUS = 8
_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=2
MaxArraySize=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=64000 Gres=gpu:1
PartitionName=batch Nodes=node Default=YES PriorityTier=1
PartitionName=spot Nodes=node PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
"""
# Slurm resolves no address, not even 127.0.0.1, while that is the machine's only one.
_NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec cat"


def obstacle():
    missing = [
        name for name in (*COMMANDS, "slurmctld", "slurmd", "unshare", "nsenter", "ip") if not shutil.which(name)
    ]
    if missing:
        return f"{', '.join(missing)} not on the path"
    return "only root can start slurmd" if os.geteuid() else None


def call(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", check=True).stdout


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return value


def queued():
    """The state of each task that has not left the queue."""
    return call("squeue", "--array", "--noheader", "--format=%T").split()


def write_command(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@contextmanager
def cluster(folder: Path, monkeypatch):
    """Meanwhile, Slurm's commands on the path reach this cluster, and no other."""
    for name in ("state", "spool", "bin"):
        (folder / name).mkdir()
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(_CONF.format(folder=folder, host=host, cpus=CPUS))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # a GPU that no driver lists
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with ExitStack() as held:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        namespace = held.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", _NETWORK], **pipes))
        assert namespace.stdout.readline() == b"ready\n"
        enter = ["nsenter", f"--net=/proc/{namespace.pid}/ns/net"]
        for name in COMMANDS:
            write_command(folder / "bin" / name, f'exec {" ".join(enter)} {shutil.which(name)} "$@"')
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
            log = held.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = held.enter_context(subprocess.Popen([*enter, *command], stdout=log, stderr=log))
            held.callback(daemon.terminate)
        wait_until(lambda: "State=IDLE " in call("scontrol", "show", "node"), seconds=30)
        try:
            yield folder
        finally:
            call("scancel", "--user=root")
            wait_until(lambda: not queued())
