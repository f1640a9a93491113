"""The fixtures that more than one test folder uses."""

import os
from functools import partial

import pytest

pytest.register_assert_rewrite("harness")

from harness.environment import SETTINGS, environment  # noqa: E402
from harness.keys import KEY, OTHER_KEY, encoded, keygen  # noqa: E402
from harness.node import Node  # noqa: E402
from harness.paths import HUSHRING  # noqa: E402
from harness.processes import Processes, free_port  # noqa: E402
from harness.waiting import wait_for  # noqa: E402


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        monkeypatch.delenv(name)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def key(tmp_path):
    """The path of a new key file."""
    return keygen(tmp_path / "job.key")


@pytest.fixture
def processes():
    with Processes() as started:
        yield started


@pytest.fixture
def start(tmp_path):
    """Starts nodes. Whatever a test does to them, they must not crash or log a key."""
    nodes = []

    def start_node(**options):
        nodes.append(Node(tmp_path / f"node{len(nodes)}", **options))
        return nodes[-1]

    yield start_node
    statuses = [node.process.poll() for node in nodes if not node.signalled]
    for node in nodes:
        node.kill()
        print(f"{node.log_file}:\n{node.log()}")  # pytest shows this after a failure
    assert not any(statuses)
    for key in (KEY, OTHER_KEY):
        assert not any(node.lines(encoded(key)[:8]) or node.lines(key[:6].hex()) for node in nodes)


@pytest.fixture
def node(start):
    """Starts a soak driver that has initialised the plugin."""
    return partial(start, driver="soak", HUSHRING_THREADS=1)


@pytest.fixture
def rank(node):
    """Starts a soak driver for the C API."""
    return partial(node, comm_id=None)


@pytest.fixture
def command(processes, tmp_path):
    """Starts `hushring` behind the words `under`, and waits for the text `awaited` in its `log_file`."""
    logs = []

    def call(*arguments, awaited, under=(), **variables):
        logs.append(log := tmp_path / f"command{len(logs)}.log")
        process = processes.start_logged([*under, HUSHRING, *arguments], environment(**variables), log)
        process.log_file = log
        wait_for(lambda: process.poll() is not None or awaited in log.read_text(errors="replace"))
        assert awaited in log.read_text(errors="replace")
        return process

    yield call
    for log in logs:
        print(log.read_text(errors="replace"))  # pytest shows this after a failure


@pytest.fixture
def aggregator(command):
    """Starts `hushring aggregate` with no key. It listens on its `port`, and `clients` has a client's variables."""

    def call(**options):
        address = f"127.0.0.1:{(port := free_port())}"
        server = command("aggregate", "--listen", address, awaited="aggregating on", HUSHRING_KEY=None, **options)
        server.port, server.clients = port, {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_AGGREGATOR": address}
        return server

    return call
