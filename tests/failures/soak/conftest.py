import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from processes import DRIVER, free_port

sys.path.append(str(Path(__file__).parents[1]))
from plugin.conftest import start  # noqa: F401

# isort: split
from node import BUILD, environment


@pytest.fixture
def node(start):  # noqa: F811
    """Starts a process with the plugin."""
    return partial(start, driver=DRIVER, HUSHRING_THREADS=1)


@pytest.fixture
def rank(node):
    """Starts a process for the C API."""
    return partial(node, comm_id=None)


@pytest.fixture
def command():
    """Starts `hushring`, and waits for a line of its log."""
    processes = []

    def call(*arguments, awaited, under=(), **variables):
        process = subprocess.Popen(
            [*under, BUILD / "bin/hushring", *map(str, arguments)],
            env=environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        assert any(awaited in line for line in process.stdout)
        return process

    yield call
    for process in processes:
        process.kill()
        print(process.communicate()[0])


@pytest.fixture
def aggregator(command):
    """Starts one. Its `port` is where it listens, and its `clients` the variables that use it."""

    def call(**options):
        address = f"127.0.0.1:{(port := free_port())}"
        server = command("aggregate", "--listen", address, awaited="aggregating on", HUSHRING_KEY=None, **options)
        server.port, server.clients = port, {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_AGGREGATOR": address}
        return server

    return call
