import pickle
import subprocess

import pytest

from harness.environment import LOOPBACK, PYTHON_CHILD, scrubbed
from harness.node import driver_command
from harness.paths import HUSHRING
from harness.processes import CAPTURED


@pytest.fixture
def hushring():
    """Runs the command, which must succeed, and gives its output."""

    def call(*arguments, **options):
        return subprocess.check_output([HUSHRING, *arguments], text=True, timeout=60, **options)

    return call


@pytest.fixture
def start_program(processes, key):
    """Starts a program on loopback, with the key and with the keywords as its settings."""

    def call(*command, **variables):
        return processes.start(command, scrubbed(LOOPBACK | {"HUSHRING_KEY_FILE": key} | variables), **CAPTURED)

    return call


class MaskedJob:
    """The test's end of harness/drivers/masked_job.py."""

    def __init__(self, process):
        self.process = process

    def begin(self, *calls):
        pickle.dump(calls, self.process.stdin)
        self.process.stdin.flush()

    def answers(self):
        return pickle.load(self.process.stdout)


@pytest.fixture
def masked_job(processes, key):
    """Starts a job for the aggregator at a port of loopback."""

    def call(port, **variables):
        ours = PYTHON_CHILD | LOOPBACK | {"HUSHRING_KEY_FILE": key, "HUSHRING_POOL_BYTES": "16M"}
        ours |= {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_AGGREGATOR": f"127.0.0.1:{port}"} | variables
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return MaskedJob(processes.start(driver_command("masked_job"), scrubbed(ours), **pipes))

    return call
