"""A process that has loaded the plugin. Settings are read once a process, so each configuration needs its own."""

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

from harness.drivers.base import Failed
from harness.environment import environment
from harness.paths import LOGGER, ON_GPU, PLUGIN
from harness.processes import descriptors, free_address, lines_with
from harness.waiting import PATIENCE, poll

COMM_ID = 0x0123456789ABCDEF


def payload(size):
    return random.Random(size).randbytes(size)


def driver_command(driver):
    """A driver is a module of harness.drivers by its name, or a test folder's own script by its path."""
    script = driver if isinstance(driver, Path) else Path(__file__).parent / f"drivers/{driver}.py"
    return [sys.executable, "-S", script]


class Node:
    """Has the methods of its driver, which run in the other process. `within` goes in front of the command."""

    def __init__(self, folder, *, version=12, comm_id=COMM_ID, engine="host", driver="net", within=(), **variables):
        folder.mkdir()
        self.log_file, self.stats_file = folder / "log", folder / "stats.json"
        command = [*driver_command(driver), PLUGIN, LOGGER, str(version)]
        if engine == "device":
            command = [ON_GPU, "--", *command, os.environ["CUDART"]]
        variables = environment(**{"HUSHRING_ENGINE": engine, "HUSHRING_STATS_FILE": self.stats_file} | variables)
        with open(self.log_file, "wb") as log:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen([*within, *command], env=variables, stdin=pipe, stdout=pipe, stderr=log)
        self.signalled = False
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

    def kill_or_stop(self, signal):
        """Sends SIGKILL or SIGSTOP, and waits until it has taken effect."""
        self.signalled = True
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
        return lines_with(self.log(), *words)

    def descriptors(self):
        return descriptors(self.process)

    def settles_at(self, most):
        """Waits until the process has no more than so many descriptors."""
        return poll(lambda: self.descriptors() <= most or None)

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


def together(nodes, method, arguments=lambda number: ()):
    """Calls a method on all nodes at once. `arguments` has a tuple for each node, or makes one from its number."""
    each = map(arguments, range(len(nodes))) if callable(arguments) else arguments
    calls = [node.begin(method, *own) for node, own in zip(nodes, each, strict=True)]
    return [call.result() for call in calls]


def join_all(nodes, hosts=None):
    """Makes a communicator of the C API from soak drivers. Each is on a host of its own, unless `hosts` is given."""
    address, hosts = free_address(), hosts or [str(rank) for rank in range(len(nodes))]
    return together(nodes, "join", lambda rank: (address, rank, hosts))
