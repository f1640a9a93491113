"""ZeroMQ, an NCCL that is linked statically, and what --seal and --no-seal change."""

import sys

import pytest

from harness.nccl_job import RUN
from harness.paths import BUILD, HUSHRING, TEST_BIN

# A request and its reply, and then a subscription, as vLLM uses them.
ZEROMQ = """
import sys, zmq
context = zmq.Context()
if sys.argv[1] == "0":
    server, publisher = context.socket(zmq.REP), context.socket(zmq.XPUB)
    server.bind("tcp://*:29400"), publisher.bind("tcp://10.0.0.1:29401")
    server.send(server.recv().upper())
    publisher.recv()
    publisher.send_pyobj("a published prompt" * 10_000)
    server.recv()
else:
    client, subscriber = context.socket(zmq.REQ), context.socket(zmq.SUB)
    client.connect("tcp://node0:29400"), subscriber.connect("tcp://10.0.0.1:29401")
    subscriber.subscribe("")
    client.send(b"a private request")
    assert client.recv() == b"A PRIVATE REQUEST" and subscriber.recv_pyobj() == "a published prompt" * 10_000
    subscriber.close(linger=0)  # it would wait to subscribe again once the publisher has gone
    client.send(b"")
context.destroy(linger=60_000)
"""
ZEROMQ_MARKERS = {"request": b"a private request", "reply": b"A PRIVATE REQUEST", "pickle": b"a published prompt"}
MARKER = {"marker": b"the program's marker"}


def run_with(*options):
    return [HUSHRING, "run", *options, "--"]


@pytest.mark.parametrize(
    ("launcher", "first", "sealed"),
    [
        ([], "", False),
        (RUN, "", True),
        (run_with("--no-seal", "zmq"), "", False),
        ([], "import zmq, hushring; hushring.enable()", True),
        ([], "import hushring; hushring.enable(no_seal='zmq')", False),
    ],
    ids=["control", "command", "left out", "enable", "left out by enable"],
)
def test_zeromq(job, launcher, first, sealed):
    outcome = job(lambda node: [*launcher, sys.executable, "-c", first + ZEROMQ, node], PYTHONPATH=BUILD / "python")
    assert outcome.statuses == [0, 0]
    assert outcome.shows(ZEROMQ_MARKERS) == (set() if sealed else ZEROMQ_MARKERS.keys())
    assert outcome.open_ports() == (set() if sealed else {29400, 29401})


@pytest.mark.parametrize(
    ("program", "launcher", "sealed"),
    [
        ("static_nccl", [], False),
        ("static_nccl", RUN, True),
        ("plain_program", RUN, False),
        ("plain_program", run_with("--seal", "program"), True),
        ("plain_program", run_with("--seal", TEST_BIN / "plain_program"), True),
    ],
    ids=["control", "NCCL inside", "another program", "sealed as the program", "sealed by its path"],
)
def test_a_programs_own_sockets(job, program, launcher, sealed):
    outcome = job(lambda node: [*launcher, TEST_BIN / program, node])
    assert outcome.statuses == [0, 0]
    assert bool(outcome.shows(MARKER)) == bool(outcome.open_ports()) != sealed
