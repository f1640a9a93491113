"""The plugin against the independent peer, which keeps to docs/reference/protocol.md."""

import random

import pytest

from harness.abi import INVALID_USAGE, REMOTE_ERROR
from harness.keys import KEY
from harness.node import COMM_ID, payload
from harness.protocol import peer
from harness.protocol.connections import accepted_from_peer, connected_to_peer
from harness.protocol.peer import (
    ABORT,
    CIPHERS,
    CLOSE,
    KEEP_ALIVE,
    LAST_OF_EPOCH,
    SEGMENT_BYTES,
    Handle,
    Hello,
    Initiator,
)
from harness.waiting import poll

SIZES = [0, 1, 15, 16, 17, 0, 32767, 32768, 32769, 16 * SEGMENT_BYTES, 16 * SEGMENT_BYTES + 1, 1_500_003, 0, 100]
MESSAGES = [payload(size) for size in SIZES]
TAG = -7

each_cipher = pytest.mark.parametrize("cipher", CIPHERS)
each_width = pytest.mark.parametrize("sockets", [1, 3])
each_role = pytest.mark.parametrize("meet", [connected_to_peer, accepted_from_peer])


def use(node, comm, meet):
    """Transfers until the connection fails."""
    return node.send_until_failure(comm) if meet is connected_to_peer else node.receive(comm, 100)


@each_cipher
@each_width
@pytest.mark.parametrize("rekey_bytes", [32768, 100_000, 1 << 36])
def test_the_plugin_sends(start, cipher, sockets, rekey_bytes):
    node = start(HUSHRING_CIPHER=cipher, HUSHRING_SOCKETS=sockets, HUSHRING_REKEY_BYTES=rekey_bytes)
    comm, other = connected_to_peer(node, Hello(CIPHERS[cipher], sockets))
    assert other.their_hello.timeout_ms == 60_000
    sent = node.begin("send", comm, *MESSAGES, tag=TAG)
    for message in MESSAGES:
        assert other.receive(TAG) == message
    sent.result()
    node.call("closeSend", comm)
    farewell = other.read_farewell()
    assert (farewell.kind, farewell.size) == (CLOSE, other.data_bytes)
    assert other.longest_epoch <= rekey_bytes
    assert bool(other.rekeys_in_mid_message) == (rekey_bytes < max(SIZES))
    stats = node.stats()
    assert stats["sealed_bytes_host"] == sum(SIZES)
    assert stats["rekeys"] == other.payload.epoch


@each_cipher
@each_width
def test_the_plugin_receives(start, cipher, sockets):
    node = start(HUSHRING_CIPHER=cipher)
    comm, other = accepted_from_peer(node, Hello(CIPHERS[cipher], sockets))
    assert (other.their_hello.cipher, other.their_hello.sockets) == (CIPHERS[cipher], sockets)
    assert other.handle.fingerprint == peer.fingerprint(KEY)
    for choices in (None, random.Random(cipher + str(sockets))):
        received = node.begin("receive", comm, *[size + 5 for size in SIZES], tag=TAG)
        for message in MESSAGES:
            other.send(message, TAG, choices)
        assert received.result() == MESSAGES
    assert all(stream.epoch for stream in (other.payload, *other.headers))
    node.call("closeRecv", comm)
    assert other.read_farewell().kind == CLOSE
    stats = node.stats()
    assert (stats["opened_bytes_host"], stats["rekeys"]) == (2 * sum(SIZES), other.payload.epoch)


@each_cipher
def test_the_kernels_agree_with_the_independent_peer(start, cipher):
    node = start(engine="device", HUSHRING_CIPHER=cipher, HUSHRING_REKEY_BYTES="32K")
    hello, messages = Hello(CIPHERS[cipher]), [payload(size) for size in (17, 0, 2 * SEGMENT_BYTES + 1001)]
    (sending, responder), (receiving, initiator) = connected_to_peer(node, hello), accepted_from_peer(node, hello)
    choices = random.Random(1)
    for message in messages:
        sent = node.begin("send", sending, message)
        assert responder.receive() == message
        sent.result()
        initiator.send(message, random=choices)
        assert node.receive(receiving, len(message)) == [message]
    assert responder.rekeys_in_mid_message and initiator.payload.epoch
    stats = node.stats()
    assert stats["sealed_bytes_device"] == stats["opened_bytes_device"] == sum(map(len, messages))


def test_the_comm_id_is_zero_before_abi_11(start):
    node = start(version=10)
    comm, other = accepted_from_peer(node, comm_id=0)
    other.send(b"hello")
    assert node.receive(comm, 5) == [b"hello"]


@each_width
def test_the_plugin_rekeys_its_headers(start, sockets):
    node = start(HUSHRING_SOCKETS=sockets, HUSHRING_REKEY_BYTES="32K")
    comm, other = connected_to_peer(node, Hello(sockets=sockets))
    messages = [b""] * (32768 // 16 * sockets) + [b"after"] * sockets
    sent = node.begin("send", comm, *messages)
    assert [other.receive() for _ in messages] == messages
    sent.result()
    assert all(stream.epoch for stream in other.headers)


def test_keep_alives_flow_and_rekey_both_ways(start):
    node = start(HUSHRING_REKEY_BYTES="32K")
    hasty = Hello(timeout_ms=100)
    (sending, responder), (receiving, initiator) = connected_to_peer(node, hasty), accepted_from_peer(node, hasty)
    for turn in range(32768 // 240 + 2):  # with no call into the plugin, as when NCCL's proxy sleeps
        for other in (responder, initiator):
            assert other.read_control().kind == KEEP_ALIVE
            other.send_control(KEEP_ALIVE, flags=LAST_OF_EPOCH * (turn % 3 == 0))
    assert responder.control_in.epoch and initiator.control_in.epoch
    node.send(sending, b"out")
    initiator.send(b"in")
    assert responder.receive() == b"out" and node.receive(receiving, 2) == [b"in"]
    initiator.send_control(ABORT, text=b"under a late key")
    with node.fails(REMOTE_ERROR, "under a late key"):
        node.receive(receiving, 2)


@each_role
def test_an_abort_gives_its_reason(start, meet):
    node = start()
    comm, other = meet(node)
    other.send_control(ABORT, text=b"out of %s and %n\n\x1b[2J")
    with node.fails(REMOTE_ERROR, "the Python peer", "out of %s and %n"):
        use(node, comm, meet)
    assert "\x1b" not in node.log()


@each_role
def test_a_silent_peer_is_waited_for_unless_it_stops_within_a_record(start, meet):
    node = start(HUSHRING_TIMEOUT=2)
    comm, other = meet(node)
    assert other.their_hello.timeout_ms == 2000
    used = node.begin("send_until_failure", comm) if meet is connected_to_peer else node.begin("receive", comm, 100)
    poll(lambda: node.lines("the Python peer", "HUSHRING_TIMEOUT", "still waiting") or None)
    assert not used.done()
    other.control.sendall(b"x")
    with node.fails(REMOTE_ERROR, "the Python peer", "HUSHRING_TIMEOUT", "frozen or cut off"):
        used.result()
    assert other.read_farewell().kind == ABORT


def test_data_that_was_written_and_never_comes_times_out(start):
    node = start(HUSHRING_TIMEOUT=2)
    comm, other = accepted_from_peer(node, Hello(timeout_ms=400))
    received = node.begin("receive", comm, 100)
    for _ in range(50):  # 2.5 s of idleness, which is no error
        assert other.read_control().kind == KEEP_ALIVE
        other.send_control(KEEP_ALIVE)
    for _ in range(400):
        if other.read_control().kind == ABORT:
            break
        other.send_control(KEEP_ALIVE, size=32)
    with node.fails(REMOTE_ERROR, "the Python peer", "did not arrive"):
        received.result(timeout=10)


@pytest.mark.parametrize("clean", [True, False])
def test_whole_messages_outlive_their_sender(start, clean):
    node = start()
    comm, other = accepted_from_peer(node, Hello(sockets=3))
    messages = [payload(40_000), b"", b"last"]
    for message in messages:
        other.send(message)
    if clean:
        other.send_control(CLOSE)
    other.hang_up()
    assert node.receive(comm, *map(len, messages)) == messages
    with node.fails(REMOTE_ERROR, "the Python peer", "closed the connection" if clean else "without a clean close"):
        node.receive(comm, 1)


def test_a_close_from_the_receiver_fails_later_sends(start):
    node = start()
    comm, other = connected_to_peer(node)
    other.send_control(CLOSE)
    with node.fails(REMOTE_ERROR, "the Python peer", "closed"):
        node.send_until_failure(comm)


def test_a_replayed_handshake_is_not_accepted(start):
    node = start()
    handle, listener = node.listen()
    handle = Handle.parse(handle)
    recorded, genuine = (Initiator(KEY, handle, COMM_ID, Hello(sockets=2)) for _ in range(2))
    assert node.while_accepting(listener, recorded.greet) == peer.ACCEPTED
    recorded.join(1)
    recorded.hang_up()

    with handle.dial() as control, handle.dial() as data:
        control.sendall(recorded.greeting)
        assert node.while_accepting(listener, lambda: peer.read(control, 1 + peer.NOISE_BYTES))[:1] == peer.ACCEPTED
        data.sendall(recorded.joining)
        assert node.while_accepting(listener, genuine.greet) == peer.ACCEPTED
        genuine.join(1)
        assert not any(node.try_accept(listener) for _ in range(50))
        genuine.join(2)
        comm = node.accept(listener)
    genuine.send(b"genuine")
    assert node.receive(comm, 7) == [b"genuine"]


@each_role
@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({}, b""),
        ({"SLURM_JOB_ID": 7}, b""),
        ({"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}, b"7"),
        ({"SLURM_JOB_ID": 7, "SLURM_HET_JOB_ID": 6, "SLURM_STEP_ID": 0}, b"6"),
        ({"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "HUSHRING_JOB": "é" * 64}, "é".encode() * 64),
    ],
)
def test_the_hello_names_the_job(start, meet, variables, job):
    _, other = meet(start(**variables), Hello(job=job))
    assert other.their_hello.job.rstrip(b"\0") == job


def test_another_jobs_name_stays_text(start):
    node = start(HUSHRING_JOB="ours")
    other = peer.Responder(KEY, COMM_ID, Hello(job=b"%n\x1b[2J"))
    connected = node.begin("connect", bytes(other.handle))
    other.hear_greeting()
    other.answer()
    with node.fails(INVALID_USAGE, '"ours" here', "%n", "HUSHRING_JOB"):
        connected.result()
    assert "\x1b" not in node.log()


@pytest.mark.parametrize("rest", [0, 17, 129])
def test_a_listener_answers_another_version_with_its_own(start, rest):
    node = start()
    handle, listener = node.listen()
    for _ in range(2):
        with Handle.parse(handle).dial() as control:
            control.sendall(b"hushring\0\1" + bytes(rest))
            assert peer.read(control, 3) == peer.OTHER_VERSION + peer.MAGIC[-2:]
    assert len(node.lines("NCCL WARN", "protocol version 1 and this release speaks 2")) == 1
    Initiator(KEY, Handle.parse(handle), COMM_ID, Hello()).connect()
    assert node.accept(listener)


@pytest.mark.parametrize(
    ("answer", "attempts", "result", "words"),
    [
        (peer.OTHER_VERSION + b"\0\3", 1, INVALID_USAGE, "protocol version 3 and this release speaks 2"),
        (b"", 5, REMOTE_ERROR, "protocol version 1 where this release speaks 2"),
    ],
)
def test_a_connector_names_both_versions(start, answer, attempts, result, words):
    node, other = start(), peer.Responder(KEY, COMM_ID, Hello())
    connected = node.begin("connect", bytes(other.handle))
    for _ in range(attempts):
        with other.take_socket()[0] as control:
            peer.read(control, peer.NOISE_BYTES)
            control.sendall(answer)
    with node.fails(result, words):
        connected.result()
