"""Jobs of four ranks under a real mpirun, on two nodes whose link is captured. MPI names the implementation."""

import json
import os
import re
import shlex

from harness.link import run_on_two_nodes
from harness.paths import HUSHRING, TEST_BIN

MPI = os.environ.get("MPI", "openmpi")
MPIRUN = os.environ.get("MPIRUN", f"mpirun.{MPI}")
RANK = os.environ.get("MPI_RANK_PROGRAM", TEST_BIN / f"{MPI}_rank")
SEALED = [HUSHRING, "run", "--mpi", "--"]

# What the launchers take for ssh. The second node runs whatever is written to its pipe.
REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
mkfifo ended
echo "exec 3> ended; $*" > commands
exec cat ended
"""
# A node has its own name and boot id, or MPI and UCX would share memory between the two.
BOOT = """
hostname node{node} && echo 0000000{node}-0000-0000-0000-000000000001 > boot{node} &&
mount --bind boot{node} /proc/sys/kernel/random/boot_id && mkdir tmp{node} && export TMPDIR=$PWD/tmp{node} && exec "$@"
"""
OPTIONS = {
    "openmpi": "--allow-run-as-root --bind-to none --mca mpi_yield_when_idle 1 --mca plm_rsh_agent {shell} --host",
    "mpich": "-launcher rsh -launcher-exec {shell} -iface eth0 -hosts",
}


def run_job(folder, key, command, options=(), **variables):
    """The outcome also has the launcher's `log`, and each rank's `counters` in no order."""
    shell = folder.with_suffix(".sh")
    shell.write_text(REMOTE_SHELL)
    shell.chmod(0o755)
    launcher = [MPIRUN, *shlex.split(OPTIONS[MPI].format(shell=shell)), "node0:2,node1:2", *options, "-n", "4"]

    def on(node):
        if not (folder / "commands").exists():
            os.mkfifo(folder / "commands")
        words = ["sh", "commands"] if node else [*launcher, *command]
        return ["unshare", "--uts", "--ipc", "sh", "-c", BOOT.format(node=node).strip(), "sh", *words]

    ours = {"HUSHRING_KEY_FILE": key, "HUSHRING_POOL_BYTES": "8M", "HUSHRING_STATS_FILE": folder / "stats-%p.json"}
    outcome = run_on_two_nodes(folder, on, ours | {"NCCL_HOSTID": None} | variables)
    outcome.log = outcome.logs[0]
    outcome.counters = [json.loads(file.read_text()) for file in folder.glob("stats-*.json")]
    return outcome


def require_done(outcome):
    """Returns how many reductions each rank expects the executor to have run."""
    assert outcome.statuses[0] == 0
    expected = dict(re.findall(r"rank (\d) is done, with (\d+) to take", outcome.log))
    assert sorted(expected) == list("0123")
    return sorted(map(int, expected.values()))


def require_taken(outcome):
    """Every result was right, with no warning, and the executor ran exactly the reductions that it should."""
    assert require_done(outcome) == sorted(each["collectives"] for each in outcome.counters)
    assert "hushring: warning" not in outcome.log
