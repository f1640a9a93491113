"""The guard against an independent implementation of its protocol, and against peers that it must refuse."""

import errno
import random
import signal
import socket
import struct
import time

import pytest

from harness.guard import Library, ask, failing, port_of, receive_all
from harness.keys import KEY, OTHER_KEY, encoded
from harness.protocol.guard import (
    BAD_HANDSHAKE,
    BUSY,
    CLOSED,
    CONTINUE,
    GREETING,
    MAX_PAYLOAD,
    OTHER_VERSION,
    Caller,
    Hello,
    Listener,
)
from harness.protocol.peer import ABORT, CLOSE, DATA, JOIN, KEEP_ALIVE, LAST_OF_EPOCH, server
from harness.waiting import wait_for


@pytest.fixture
def asking(start_guarded):
    """Starts a guarded caller, and gives it with the plain listener that it calls."""

    def start(**variables):
        return start_guarded(ask, port_of(listening := server()), **variables), listening

    return start


def still_serves(echo):
    """Also shows that no refused caller was accepted before."""
    caller = Caller(KEY, echo.port).connect()
    caller.send(b"fine")
    caller.finish()
    assert caller.receive() == (b"fine", CLOSE) and echo.line() == "accepted 4"


def test_the_listener_speaks_the_protocol_and_both_ends_rekey(start_echo):
    echo, chance = start_echo(HUSHRING_REKEY_BYTES="128K", HUSHRING_JOB="a"), random.Random(1)
    caller = Caller(KEY, echo.port).connect()
    assert caller.their_hello == Hello("127.0.0.1", echo.port, False, b"a")
    payloads = [
        chance.randbytes(size) for size in (1, MAX_PAYLOAD, *(chance.randint(1, MAX_PAYLOAD) for _ in range(60)))
    ]
    for payload in payloads:
        caller.send(payload, [chance.choice((0, LAST_OF_EPOCH)) for _ in range(2)])
    caller.finish()
    assert caller.receive() == (b"".join(payloads), CLOSE)
    assert caller.incoming.epoch >= sum(map(len, payloads)) // (128 << 10)
    assert echo.log() == ""


def test_the_caller_speaks_the_protocol_and_dials_again_when_the_listener_is_busy(asking):
    caller, listening = asking(SLURM_JOB_ID=41, SLURM_STEP_ID=0)
    (first := Listener(KEY, listening)).write(BUSY)
    (second := Listener(KEY, listening).answer()).write(BUSY)
    listener = Listener(KEY, listening).answer().admit()
    assert listener.their_hello == Hello("127.0.0.1", port_of(listening), False, b"41")
    assert len({bytes(each.noise.get_handshake_hash()) for each in (second, listener)}) == 2 and first.sent == BUSY
    assert listener.receive() == (b"question", CLOSE)
    listener.send(b"answer")
    listener.finish()
    assert (caller.line(), caller.log()) == ("answer", "")


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        (b"", "EACCES", "it is not guarded, or has just ended. Start every process of the job with `hushring run`"),
        (b"\xff", "EACCES", "the peer is not guarded"),
        (b"hushring\0\7\4", "EACCES", "the peer has protocol version 7 and this release speaks 2"),
        (BAD_HANDSHAKE, "EACCES", "it has another key"),
        (CONTINUE + bytes(197), "EACCES", "the peer has another key"),
        (CONTINUE + bytes(100), "ECONNRESET", "ended during the handshake"),
        (CLOSED, "ECONNREFUSED", ""),
    ],
)
def test_the_caller_fails_at_once_and_names_the_cause(asking, reply, error, cause):
    caller, listening = asking(HUSHRING_TIMEOUT=100_000)
    listener = Listener(KEY, listening)
    listener.write(reply)
    if reply != b"\xff":
        listener.connection.close()
    assert caller.line() == error and cause in caller.log() and bool(cause) == bool(caller.log())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"port": 1}, "but reached 127.0.0.1:1"),
        ({"port": 1, "any_address": True}, "but reached 127.0.0.1:1"),
        ({"host": "127.0.0.2"}, "but reached 127.0.0.2:"),
        (
            {"job": b"b\x1b"},
            'job "a" and the listener to job "b?". If they are one job, give both the same HUSHRING_JOB',
        ),
    ],
)
def test_the_caller_refuses_another_listener_than_it_dialled(asking, fields, cause):
    caller, listening = asking(HUSHRING_JOB="a")
    listener = Listener(KEY, listening).answer(**fields)
    assert caller.line() == "EACCES" and cause in caller.log()
    with failing(errno.ECONNRESET):
        listener.read(1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"port": 1}, "dialled 127.0.0.1:1 but"),
        ({"host": "::1"}, "dialled [::1]:"),
        ({"job": b"b"}, 'to job "b" and the listener to job "a"'),
    ],
)
def test_the_listener_refuses_a_caller_that_meant_another(start_echo, fields, cause):
    echo = start_echo(HUSHRING_JOB="a")
    caller = Caller(KEY, echo.port)
    assert caller.greet(any_address=True, **fields) == CONTINUE
    assert caller.connection.recv(1) == b"" and cause in echo.log()
    still_serves(echo)


def test_the_store_may_sit_behind_another_address_but_takes_no_other_library_there_and_no_other_job(start_echo):
    echo = start_echo("libtorch_cpu.so", HUSHRING_JOB="a")
    assert Caller(KEY, echo.port).connect(host="192.0.2.1", port=1, any_address=True).their_hello.any_address
    meant_for_nccl = Caller(KEY, echo.port)
    assert meant_for_nccl.greet(port=1) == CONTINUE and meant_for_nccl.connection.recv(1) == b""
    other = Caller(KEY, echo.port)
    assert other.greet(job=b"b") == CONTINUE and other.connection.recv(1) == b""


def test_the_listener_refuses_another_key_another_version_a_replay_and_a_caller_in_clear(start_echo):
    echo = start_echo()
    assert Caller(OTHER_KEY, echo.port).greet() == BAD_HANDSHAKE

    newer = Caller(KEY, echo.port)
    newer.write(b"hushring\0\3" + GREETING[-1:])
    assert newer.read() == OTHER_VERSION

    original, replay = Caller(KEY, echo.port).connect(), Caller(KEY, echo.port)
    original.send(b"once")
    original.finish()
    assert echo.line() == "accepted 4"
    replay.write(original.sent)
    assert replay.read() == CONTINUE and replay.read(197) and replay.read() == BAD_HANDSHAKE

    clear = Caller(KEY, echo.port)
    clear.write(b"G")
    with failing(errno.ECONNRESET):
        clear.connection.recv(1)

    still_serves(echo)
    for cause in ("has another key", "version 3 and this release speaks 2", "it is a replay", "`hushring run`"):
        assert echo.log().count(cause) == 1


@pytest.mark.parametrize(
    ("kind", "size", "cause"),
    [
        (DATA, 0, "announces 0 bytes"),
        (DATA, MAX_PAYLOAD + 1, "announces 32753 bytes"),
        (DATA, 2**64 - 1, "announces 18446744073709551615 bytes"),
        (JOIN, 0, "of kind 1"),
        (KEEP_ALIVE, 5, "of kind 3"),
        (ABORT, 0, None),
    ],
)
def test_a_record_that_breaks_the_rules_resets_the_connection(start_echo, kind, size, cause):
    echo = start_echo("libgloo.so")
    caller = Caller(KEY, echo.port).connect()
    caller.write(caller.bare(kind, size=size))
    assert echo.line() == f"accepted, then errno {errno.ECONNRESET}"
    wait_for(lambda: cause in echo.log() if cause else not echo.log())


def close_while_connecting(port):
    connection = socket.socket()
    connection.setblocking(False)
    address = struct.pack("=H", socket.AF_INET) + struct.pack(">H4s8x", int(port), socket.inet_aton("127.0.0.1"))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    with failing(errno.EINPROGRESS):
        Library("libnccl.so.2").call("connect", connection.fileno(), address, len(address))
    signal.sigwait([signal.SIGUSR1])
    connection.close()
    time.sleep(0.2)  # for the guard's thread to see that first
    print("closed", flush=True)
    signal.pause()


def test_a_caller_that_closes_once_it_may_be_queued_closes_authentically(start_guarded):
    """Open MPI does so when two ranks dial each other at once."""
    caller = start_guarded(close_while_connecting, port_of(listening := server()))
    listener = Listener(KEY, listening).answer()
    assert listener.read_header().kind == JOIN
    caller.send_signal(signal.SIGUSR1)
    assert caller.line() == "closed"
    listener.write(CONTINUE + listener.bare(JOIN))
    assert listener.receive() == (b"", CLOSE)


def accept_twice(library):
    listener = Library(library).listen()
    print(port_of(listener), flush=True)
    with failing(errno.ECONNRESET):
        receive_all(listener.accept()[0])
    print("reset", flush=True)
    try:
        print("next", receive_all(listener.accept()[0]).decode())
    except OSError as error:
        print(errno.errorcode[error.errno])


@pytest.mark.parametrize(
    ("library", "first", "outcome"),
    [("libnccl.so.2", b"", "ECONNRESET"), ("libnccl.so.2", b"magic", "next one"), ("libgloo.so", b"", "next one")],
)
def test_nccl_learns_from_accept_that_a_callers_first_bytes_were_lost(start_guarded, library, first, outcome):
    program = start_guarded(accept_twice, library)
    caller = Caller(KEY, port := int(program.line())).connect()
    if first:
        caller.send(first)
    caller.write(bytes(32))
    assert program.line() == "reset"
    if outcome != "ECONNRESET":
        (later := Caller(KEY, port).connect()).send(b"one")
        later.finish()
    assert program.line() == outcome


def test_two_guards_with_different_keys_both_say_so(start_echo, start_guarded):
    echo = start_echo(HUSHRING_KEY=encoded(OTHER_KEY))
    caller = start_guarded(ask, echo.port)
    assert caller.line() == "EACCES" and "another key" in caller.log() and "another key" in echo.log()
