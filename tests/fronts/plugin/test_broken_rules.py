"""The plugin against an independent peer that has the key, and breaks the rules of docs/reference/protocol.md."""

import os
from contextlib import suppress
from dataclasses import replace

import pytest

from harness.abi import INVALID_USAGE, REMOTE_ERROR
from harness.drivers.net import FILL
from harness.keys import KEY, OTHER_KEY
from harness.node import COMM_ID, payload
from harness.protocol import peer
from harness.protocol.connections import accepted_from_peer, connected_to_peer
from harness.protocol.peer import (
    ABORT,
    CLOSE,
    DATA,
    JOIN,
    KEEP_ALIVE,
    SEGMENT_BYTES,
    Handle,
    Hello,
    Initiator,
    Responder,
)

SHORT, LONG = payload(100), payload(17 * SEGMENT_BYTES)

# The arguments of send_record for each record, and how many bytes are delivered at most.
RECORDS = {
    "an unknown kind": ([(SHORT, 0, 1, {"kind": 7})], 0),
    "kind zero": ([(SHORT, 0, 1, {"kind": 0})], 0),
    "a second Join": ([(b"", 0, 0, {"kind": JOIN})], 0),
    "a Close on a data socket": ([(b"", 0, 0, {"kind": CLOSE})], 0),
    "an unknown flag": ([(SHORT, 0, 1, {"flags": 0x04})], 0),
    "17 segments": ([(LONG, 0, 17, {})], 0),
    "65535 segments": ([(LONG, 0, 0, {"segments": 65535})], 0),
    "more segments than the message has": ([(SHORT, 0, 2, {})], 0),
    "more segments than are left": ([(LONG, 0, 2, {}), (LONG, 2, 0, {"segments": 16})], 2 * SEGMENT_BYTES),
    "no segments": ([(SHORT, 0, 0, {})], 0),
    "a segment in an empty message": ([(b"", 0, 1, {})], 0),
    "a size that grows": ([(LONG[:-1], 0, 1, {}), (LONG, 1, 1, {})], SEGMENT_BYTES),
    "a size that shrinks": ([(LONG, 0, 1, {}), (LONG[: SEGMENT_BYTES + 1], 1, 1, {})], SEGMENT_BYTES),
    "a size of 2^64 - 1": ([(LONG, 0, 1, {"size": 2**64 - 1})], 0),
    "a tag that changes": ([(LONG, 0, 1, {}), (LONG, 1, 1, {"tag": 1})], SEGMENT_BYTES),
}


@pytest.mark.parametrize("fault", RECORDS)
def test_a_data_record_with(start, fault):
    node = start()
    comm, other = accepted_from_peer(node)
    buffer = node.blank(comm, len(LONG))
    received = node.begin("wait", node.irecv(comm, *buffer))
    records, valid = RECORDS[fault]
    with suppress(ConnectionError):
        for *record, fields in records:
            other.send_record(*record, **fields)
    farewell = other.read_farewell()
    assert farewell.kind == ABORT and farewell.text
    with node.fails(INVALID_USAGE if "2^64" in fault else REMOTE_ERROR, "the Python peer", farewell.text.decode()):
        received.result()
    assert node.read(buffer)[valid:] == FILL * (len(LONG) - valid)
    assert node.stats()["messages_received"] == 0


@pytest.mark.parametrize("meet", [connected_to_peer, accepted_from_peer])
@pytest.mark.parametrize("kind, flags", [(6, 0), (JOIN, 0), (DATA, 0), (KEEP_ALIVE, 0x80)])
def test_a_bad_control_record(start, meet, kind, flags):
    node = start()
    comm, other = meet(node)
    other.send_control(kind, flags=flags)
    farewell = other.read_farewell()
    assert farewell.kind == ABORT
    with node.fails(REMOTE_ERROR, "the Python peer", farewell.text.decode()):
        node.send_until_failure(comm) if meet is connected_to_peer else node.receive(comm, 1)


@pytest.mark.parametrize("clean", [True, False])
def test_half_a_message(start, clean):
    node = start()
    comm, other = accepted_from_peer(node)
    other.send_record(LONG, 0, 1)
    if clean:
        other.send_control(CLOSE)
    other.hang_up()
    with node.fails(REMOTE_ERROR, "the Python peer"):
        node.receive(comm, len(LONG))


BAD_HELLOS = {
    "0 sockets": (Hello(sockets=0), REMOTE_ERROR),
    "9 sockets": (Hello(sockets=9), REMOTE_ERROR),
    "99 ms": (Hello(timeout_ms=99), REMOTE_ERROR),
    "unknown cipher": (Hello(cipher=0), INVALID_USAGE),
}
BAD_ANSWERS = BAD_HELLOS | {"2 sockets": (Hello(sockets=2), REMOTE_ERROR)}


def talking(other, hello):
    """Makes a peer send a hello with values that its own code does not support."""
    other.write_hello = lambda: bytes(other.noise.write_message(bytes(hello)))
    return other


@pytest.mark.parametrize("fault", BAD_ANSWERS)
def test_a_bad_hello_from_the_responder(start, fault):
    node, (hello, result) = start(), BAD_ANSWERS[fault]
    other = talking(Responder(KEY, COMM_ID, Hello()), hello)
    connected = node.begin("connect", bytes(other.handle))
    other.hear_greeting()
    other.answer()
    with node.fails(result, fault):
        connected.result()


@pytest.mark.parametrize("fault", BAD_HELLOS)
def test_a_bad_hello_from_the_initiator(start, fault):
    node, (hello, result) = start(), BAD_HELLOS[fault]
    node.listen()  # keeps the port ours after the other listener has failed
    handle, listener = node.listen()
    accepted = node.begin("accept", listener)
    with suppress(EOFError, ConnectionError):
        talking(Initiator(KEY, Handle.parse(handle), COMM_ID, Hello()), hello).connect()
    with node.fails(result, fault):
        accepted.result()


def test_strangers_do_not_use_up_a_listener(start):
    node = start()
    handle, listener = node.listen()
    handle = Handle.parse(handle)
    for key, target, verdict in [
        (OTHER_KEY, handle, peer.NOT_AUTHENTIC),
        (KEY, replace(handle, listener=os.urandom(16)), peer.UNKNOWN_LISTENER),
    ]:
        assert node.while_accepting(listener, Initiator(key, target, COMM_ID, Hello()).greet) == verdict
    confused = Initiator(KEY, handle, COMM_ID, Hello())
    assert node.while_accepting(listener, confused.greet) == peer.ACCEPTED
    confused.join(1, kind=DATA)
    junk = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n" * 9,
        handle.preamble(0),
        handle.preamble(1) + bytes(64),
        handle.preamble(255),
    ]
    strangers = [handle.dial() for _ in junk]
    for stranger, data in zip(strangers, junk, strict=True):
        stranger.sendall(data)
    assert not any(node.try_accept(listener) for _ in range(50))

    genuine = Initiator(KEY, handle, COMM_ID, Hello())
    accepted = node.begin("accept", listener)
    genuine.connect()
    genuine.send(SHORT)
    assert node.receive(accepted.result(), len(SHORT)) == [SHORT]
