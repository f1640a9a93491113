"""A process that has loaded the plugin. Settings are read once a process, so each configuration needs its own."""

import base64
import json
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from driver import PATIENCE, Failed, poll
from peer import Handle, Hello, Initiator, Responder

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build"))
PLUGIN = BUILD / "lib/libnccl-net-hushring.so"
LOGGER = BUILD / "tests/lib/libplugin_logger.so"
COMM_ID = 0x0123456789ABCDEF
KEY = random.Random("key").randbytes(32)
OTHER_KEY = random.Random("other key").randbytes(32)


def encoded(key):
    return base64.b64encode(key).decode()


def payload(size):
    return random.Random(size).randbytes(size)


def environment(**variables):
    """The variables of a process that uses the host engine on loopback. None unsets one."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "HUSHRING_"))}
    defaults = {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_CONF_FILE": os.devnull,
        "NCCL_NET": "hushring",
        "NCCL_NET_PLUGIN": PLUGIN,
        "HUSHRING_KEY": encoded(KEY),
        "HUSHRING_ENGINE": "host",
        "HUSHRING_POOL_BYTES": "8M",
        "HUSHRING_SOCKETS": "1",
    }
    return {name: str(value) for name, value in (inherited | defaults | variables).items() if value is not None}


class Node:
    """Has the methods of driver.Driver, which run in the other process."""

    def __init__(
        self, folder, *, version=12, comm_id=COMM_ID, engine="host", driver="driver.py", within=(), **variables
    ):
        folder.mkdir()
        self.log_file, self.stats_file = folder / "log", folder / "stats.json"
        command = [sys.executable, "-BS", Path(__file__).parent / driver, PLUGIN, LOGGER, str(version)]
        if engine == "device":
            command = [BUILD / "tests/bin/on-gpu", "--", *command, os.environ["CUDART"]]
        variables = environment(**{"HUSHRING_ENGINE": engine, "HUSHRING_STATS_FILE": self.stats_file} | variables)
        with open(self.log_file, "wb") as log:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen([*within, *command], env=variables, stdin=pipe, stdout=pipe, stderr=log)
        self.doomed = False
        self.background = ThreadPoolExecutor(1)
        self.context = None if comm_id is None else self.init(comm_id)

    def __getattr__(self, method):
        return partial(self.ask, method)

    def ask(self, method, *arguments, **options):
        pickle.dump((method, arguments, options), self.process.stdin)
        self.process.stdin.flush()
        assert self.process.stdout.peek(), f"the process ended in {method}:\n{self.log()}"
        outcome, value = pickle.load(self.process.stdout)
        if outcome == "failed":
            raise Failed(*value)
        return value

    def begin(self, method, *arguments, **options):
        """Starts a call and gives its future."""
        return self.background.submit(self.ask, method, *arguments, **options)

    def while_accepting(self, listener, action):
        """Gives the result of an action, during which the listener is polled and must accept nothing."""
        future = self.background.submit(action)
        while not wait([future], 0.001).done:
            assert self.try_accept(listener) is None
        return future.result()

    def exit(self):
        """Lets the process end normally, with whatever it has open."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, self.log()

    def doom(self, signal):
        """Kills or stops the process on purpose."""
        self.doomed = True
        self.process.send_signal(signal)
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.background.shutdown()
        self.process.stdout.close()
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def stats(self):
        """Ends the process and gives its counters."""
        self.exit()
        return json.loads(self.stats_file.read_text())

    def log(self):
        return self.log_file.read_text(errors="replace")

    def lines(self, *words):
        return [line for line in self.log().splitlines() if all(word in line for word in words)]

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def settles_at(self, descriptors):
        return poll(lambda: self.descriptors() <= descriptors or None)

    @contextmanager
    def fails(self, result, *words):
        """Requires a call to fail with that result, and the last warning through NCCL's logger to have the words."""
        with pytest.raises(Failed) as failure:
            yield
        warning = self.lines("NCCL WARN")[-1]
        assert [word for word in words if word not in warning] == []
        assert failure.value.args[1] == result


def connect(sender, receiver, reroute=lambda handle: handle):
    """Gives the two ends of a new connection."""
    handle, listener = receiver.listen()
    accepted = receiver.begin("accept", listener)
    return sender.connect(reroute(handle)), accepted.result()


def connected_to_peer(node, hello=None):
    """Gives the node's end of a new connection and the independent peer, which receives."""
    other = Responder(KEY, COMM_ID, hello or Hello())
    connected = node.begin("connect", bytes(other.handle))
    other.accept()
    return connected.result(), other


def accepted_from_peer(node, hello=None, comm_id=COMM_ID):
    """Gives the node's end of a new connection and the independent peer, which sends."""
    handle, listener = node.listen()
    other = Initiator(KEY, Handle.parse(handle), comm_id, hello or Hello())
    accepted = node.begin("accept", listener)
    other.connect()
    return accepted.result(), other
