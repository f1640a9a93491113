"""Runs one scenario of the hazards program through the plugin, and gathers its log and each rank's counters."""

import json
import os
import signal
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from harness.environment import scrubbed
from harness.keys import new_key
from harness.paths import BUILD, ON_GPU, TEST_BIN, TEST_LIB

TIMEOUT_SECONDS = 120
# Variables under which none of the plugin's workers ever runs.
NO_WORKER = {"ON_GPU": "softgpu", "LD_PRELOAD": TEST_LIB / "libworker_watch.so", "WORKERS": "none"}


@dataclass
class Outcome:
    status: int
    log: str
    ranks: list[dict]

    @property
    def on_softgpu(self):
        return "running on softgpu" in self.log

    def total(self, counter):
        return sum(rank[counter] for rank in self.ranks)


def run(scenario, variables, switches=()):
    """A variable whose value is None is unset."""
    with tempfile.TemporaryDirectory() as folder:
        defaults = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [f"{BUILD}/lib", os.environ.get("LD_LIBRARY_PATH")])),
            "NCCL_NET": "hushring",
            "NCCL_NET_PLUGIN": "hushring",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,NET",
            "HUSHRING_KEY": new_key(),
            "HUSHRING_STATS_FILE": f"{folder}/%p.json",
            "HUSHRING_POOL_BYTES": "32M",
        }
        command = [ON_GPU, *switches, "--", TEST_BIN / "hazards", scenario]
        status, log = _watch(command, scrubbed(defaults | variables))
        return Outcome(status, log, [json.loads(path.read_text()) for path in Path(folder).glob("*.json")])


def _watch(command, environment):
    # Killing the program is enough: its ranks die with it.
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as job:
        timer = threading.Timer(TIMEOUT_SECONDS, job.send_signal, [signal.SIGALRM])
        timer.start()
        log = job.stdout.read()
        timer.cancel()
        return job.wait(), log
