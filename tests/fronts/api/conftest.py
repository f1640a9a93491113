import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def build():
    return Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()


@pytest.fixture
def hushring(build):
    def call(*arguments, **options):
        command = [build / "bin/hushring", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=60, **options).stdout

    return call


@pytest.fixture
def key(hushring, tmp_path):
    hushring("keygen", tmp_path / "job.key")
    return tmp_path / "job.key"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def start(key):
    """Starts a program with the key and the keywords as its variables, and none of the caller's."""
    started = []

    def call(*command, **variables):
        variables = {"PATH": os.environ["PATH"], "NCCL_SOCKET_IFNAME": "lo", "HUSHRING_KEY_FILE": key} | variables
        environment = {name: str(value) for name, value in variables.items()}
        started.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        return started[-1]

    yield call
    for process in started:
        process.kill()
        process.wait()


class MaskedJob:
    """See masked_job.py."""

    def __init__(self, library, variables):
        command = [sys.executable, "-BS", Path(__file__).with_name("masked_job.py"), library]
        self.process = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def begin(self, *calls):
        pickle.dump(calls, self.process.stdin)
        self.process.stdin.flush()

    def answers(self):
        return pickle.load(self.process.stdout)


@pytest.fixture
def masked_job(build, key):
    """Starts a job for the aggregator at a port of loopback."""
    jobs = []

    def call(port, **variables):
        ours = {"NCCL_SOCKET_IFNAME": "lo", "HUSHRING_KEY_FILE": key, "HUSHRING_POOL_BYTES": "16M"}
        ours |= {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_AGGREGATOR": f"127.0.0.1:{port}"} | variables
        jobs.append(MaskedJob(build / "lib/libhushring.so", {name: str(value) for name, value in ours.items()}))
        return jobs[-1]

    yield call
    for job in jobs:
        job.process.kill()
        job.process.wait()
