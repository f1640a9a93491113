import os
import socket
import subprocess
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
