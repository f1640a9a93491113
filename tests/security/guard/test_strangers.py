"""Strangers never reach a covered listener, cost it nothing that lasts, and do not keep real callers out."""

import contextlib
import random
import resource
import socket

import pytest

from harness.environment import SOAK
from harness.guard import ask
from harness.keys import KEY
from harness.processes import MIB, descriptors, limit_descriptors, status
from harness.protocol.guard import BUSY, GREETING, Caller
from harness.waiting import wait_for

CROWD = 5000 if SOAK else 400


def openings(port, chance):
    recorded = Caller(KEY, port)
    recorded.greet()
    recorded.connection.close()
    return {
        "silent": lambda: b"",
        "junk": lambda: chance.randbytes(chance.randint(1, 3000)),
        "partial": lambda: recorded.sent[: chance.randrange(1, len(recorded.sent))],
        "keyless": lambda: GREETING + chance.randbytes(197),
        "versions": lambda: b"hushring" + chance.randbytes(3),
        "replayed": lambda: recorded.sent,
    }


@pytest.mark.parametrize("kind", ["silent", "junk", "partial", "keyless", "versions", "replayed"])
def test_a_crowd(start_echo, start_guarded, kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    echo = start_echo(HUSHRING_TIMEOUT=100_000)
    limit_descriptors(echo, 2048)
    before, threads, memory = descriptors(echo), status(echo, "Threads"), status(echo, "RssAnon")
    opening, crowd = openings(echo.port, random.Random(kind))[kind], []
    for _ in range(CROWD):
        crowd.append(stranger := socket.create_connection(("127.0.0.1", echo.port)))
        with contextlib.suppress(ConnectionError):
            stranger.sendall(opening())

    assert start_guarded(ask, echo.port).line() == "question"
    assert echo.line() == "accepted 8", "the program's first connection is the real one"
    assert descriptors(echo) <= before + 2048 // 8 + 4 and status(echo, "Threads") == threads
    assert status(echo, "RssAnon") < memory + 64 * MIB or "sanitize" in str(echo.args)
    for stranger in crowd:
        stranger.close()
    wait_for(lambda: descriptors(echo) == before)
    assert len(echo.log().splitlines()) <= 2


def test_a_silent_stranger_is_dropped_at_the_time_out(start_echo):
    assert Caller(KEY, start_echo(HUSHRING_TIMEOUT=0.3).port).read() == BUSY
