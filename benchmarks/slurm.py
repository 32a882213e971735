"""`python -m benchmarks.slurm [--nodes 2]`: an SFT job under a real Slurm requeues twice, and ends as an unbroken one.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. They get a network with only loopback.
"""

import argparse
import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

from harness.jobs import ROOT, run
from harness.models import tiny_checkpoint
from harness.recipes import sft_command

SETTINGS = """
ClusterName=trial
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=sched_interval=2,bf_interval=2
SlurmdParameters=config_overrides
NodeName=node[0-{last}] NodeHostname={host} NodeAddr=127.0.0.1 Port=[7000-700{last}] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""
SLOW = """
import os, time

def before_step(*_):
    time.sleep(8 if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2 else 0)
"""


@contextlib.contextmanager
def slurm(folder: Path, nodes: int):
    host = os.uname().nodename.partition(".")[0]
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, host=host, last=nodes - 1))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    (folder / "key").write_bytes(secrets.token_bytes(64))
    files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
    commands = [["munged", "--foreground", "--force", f"--socket={folder}/munge", *files], ["slurmctld", "-D"]]
    with contextlib.ExitStack() as stack:
        for command in commands + [["slurmd", "-D", "-N", f"node{number}"] for number in range(nodes)]:
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
            time.sleep(2)
        yield


def trial(folder: Path, nodes: int) -> None:
    model = tiny_checkpoint(folder / "model", "qwen3_5")
    job, *command = sft_command(folder / "job", model)
    (job / "slow.py").write_text(SLOW)
    command += ["--custom-megatron-before-train-step-hook-path", "slow.before_step"]
    command += ["--actor-num-nodes", nodes, "--actor-num-gpus-per-node", 2 // nodes]
    variables = os.environ | {"SAVE_SECONDS": "70", "SLIMECP_HEAD_IP": "127.0.0.1", "PYTHONPATH": str(ROOT)}
    with slurm(folder, nodes):
        options = ["--nodes", nodes, "--time", 3, "--output", "log.txt"]
        words = map(str, ["bash", ROOT / "scripts/slurm.sh", *options, "--", *command])
        subprocess.run(list(words), cwd=job, env=variables | {"SLURM_CONF": os.environ["SLURM_CONF"]}, check=True)
        while subprocess.check_output(["squeue", "--noheader"]):
            time.sleep(2)
    print(log := (job / "log.txt").read_text())
    run(*sft_command(folder / "unbroken", model))
    found, expected = (load_file(folder / name / "trained/model.safetensors") for name in ("job", "unbroken"))
    difference = max(abs(found[name] - expected[name]).max() for name in expected)
    print(f"{log.count('Requeueing')} requeues; the weights differ from an unbroken run's by at most {difference:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--nodes", type=int, choices=(1, 2), default=1)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        again = [sys.executable, "-m", "benchmarks.slurm", "--isolated", *sys.argv[1:]]
        # With an address of a kind that getaddrinfo counts, or Slurm resolves no name.
        up = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        os.execvp("unshare", ["unshare", "--net", "sh", "-c", up, "sh", *again])
    with tempfile.TemporaryDirectory() as folder:
        trial(Path(folder), args.nodes)


if __name__ == "__main__":
    main()
