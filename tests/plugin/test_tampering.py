"""A flipped bit on the wire fails the request at both ends, and no unverified byte reaches the receive buffer."""

import random

import pytest
from abi import REMOTE_ERROR
from driver import FILL
from node import accepted_from_peer, connect, connected_to_peer, payload
from peer import (
    CIPHERS,
    CONTROL_BYTES,
    HASH_BYTES,
    HEADER_BYTES,
    MAX_SEGMENTS,
    NOISE_BYTES,
    SEGMENT_BYTES,
    TAG_BYTES,
    Hello,
)
from relay import Relay

# The bit is in the second message. Only a message of one segment has a layout that the sender cannot choose.
FIRST = payload(1000)
RECORD = HASH_BYTES + HEADER_BYTES + (HEADER_BYTES + TAG_BYTES + len(FIRST))
TAG = RECORD + HEADER_BYTES
TEXT = TAG + TAG_BYTES
LONG = 2 * SEGMENT_BYTES + 1001
# Where on the data socket, the size of the message, and the segments that must stay out of the buffer.
PLACES = {
    "header fields": (RECORD + 15, LONG, {0, 1, 2}),
    "header tag": (TAG - 1, LONG, {0, 1, 2}),
    "header of an empty message": (RECORD, 0, set()),
    "segment tag": (TAG, 5003, {0}),
    "first byte": (TEXT, 5003, {0}),
    "last byte": (TEXT + 5002, 5003, {0}),
    "middle segment": (TEXT + SEGMENT_BYTES * 3 // 2, LONG, {1}),
    "last segment": (TEXT + LONG - 1, LONG, {2}),
}


@pytest.fixture(params=["host", "device"])
def engine(request):
    return request.param


def withheld(sender, sending, receiver, receiving, message, misalignment):
    """Sends a message that must fail. Gives the segments that left the buffer untouched; the rest must be right."""
    target = receiver.blank(receiving, len(message) + 100, misalignment)
    sent = sender.begin("send", sending, message)
    with receiver.fails(REMOTE_ERROR, "connection from", "failed authentication"):
        receiver.wait(receiver.irecv(receiving, *target))
    with sender.fails(REMOTE_ERROR, "connection to", "failed authentication"):
        sent.result()
        sender.send_until_failure(sending)
    receiver.call("deregMr", receiving, target[2])
    sender.call("closeSend", sending)
    receiver.call("closeRecv", receiving)

    content, untouched = receiver.read(target), set()
    assert content[len(message) :] == FILL * 100
    for first in range(0, len(message), SEGMENT_BYTES):
        segment = message[first : first + SEGMENT_BYTES]
        if not content.startswith(segment, first):
            assert content.startswith(FILL * len(segment), first), "unverified bytes reached the buffer"
            untouched.add(first // SEGMENT_BYTES)
    return untouched


@pytest.mark.parametrize("cipher", CIPHERS)
def test_a_flipped_bit_in_a_data_record(start, engine, cipher):
    sender, receiver = (start(engine=engine, HUSHRING_CIPHER=cipher) for _ in range(2))
    bits = random.Random(engine + cipher)
    for place, (offset, size, spoiled) in PLACES.items():
        print(place)
        with Relay(1, offset, bits.randrange(8)) as relay:
            sending, receiving = connect(sender, receiver, relay.reroute)
            sender.send(sending, FIRST)
            assert receiver.receive(receiving, len(FIRST)) == [FIRST]
            assert withheld(sender, sending, receiver, receiving, payload(size), bits.randrange(16)) >= spoiled

    sealed, opened = sender.stats(), receiver.stats()
    assert (sealed["auth_failures"], opened["auth_failures"]) == (0, len(PLACES))
    assert opened["messages_received"] == len(PLACES)
    idle = "host" if engine == "device" else "device"
    assert min(sealed[f"sealed_bytes_{engine}"], opened[f"opened_bytes_{engine}"]) >= len(PLACES) * len(FIRST)
    assert sealed[f"sealed_bytes_{idle}"] == opened[f"opened_bytes_{idle}"] == 0


def test_a_flipped_bit_among_several_sockets_and_threads(start, engine):
    sender, receiver = start(HUSHRING_SOCKETS=3), start(engine=engine, HUSHRING_THREADS=3)
    choices, rounds = random.Random(2), 16 if engine == "host" else 3
    message = payload(3 * MAX_SEGMENTS * SEGMENT_BYTES + 5)  # so that each socket carries a segment at least
    for _ in range(rounds):
        offset = HASH_BYTES + HEADER_BYTES + choices.randrange(SEGMENT_BYTES)
        with Relay(choices.randint(1, 3), offset, choices.randrange(8)) as relay:
            sending, receiving = connect(sender, receiver, relay.reroute)
            assert withheld(sender, sending, receiver, receiving, message, choices.randrange(128))
    assert receiver.stats()["auth_failures"] == rounds


@pytest.mark.parametrize("in_replies", [False, True])
def test_a_flipped_bit_in_a_control_record(start, in_replies):
    sender, receiver = start(HUSHRING_TIMEOUT=2), start(HUSHRING_TIMEOUT=2)  # for frequent keep-alives
    with Relay(0, in_replies + NOISE_BYTES + CONTROL_BYTES + 100, 3, in_replies=in_replies) as relay:
        sending, receiving = connect(sender, receiver, relay.reroute)
        with receiver.fails(REMOTE_ERROR, "authentication"):
            receiver.receive(receiving, 1)
        with sender.fails(REMOTE_ERROR, "authentication"):
            sender.send_until_failure(sending)
    assert (sender.stats()["auth_failures"], receiver.stats()["auth_failures"]) == (in_replies, not in_replies)


@pytest.mark.parametrize("number, in_replies", [(0, False), (0, True), (1, False)], ids=["hello", "reply", "join"])
def test_a_flipped_bit_in_the_handshake(start, number, in_replies):
    sender, receiver = start(), start(HUSHRING_TIMEOUT=0.5)
    handle, listener = receiver.listen()
    with Relay(number, 40, 0, in_replies=in_replies) as relay:
        accepted = receiver.begin("accept", listener)
        with sender.fails(REMOTE_ERROR, "handshake" if number == 0 else "connection to"):
            sender.send_until_failure(sender.connect(relay.reroute(handle)))
        with receiver.fails(REMOTE_ERROR, "did not finish" if in_replies else "failed authentication"):
            accepted.result()
    assert (sender.stats()["auth_failures"], receiver.stats()["auth_failures"]) == (in_replies, not in_replies)


@pytest.mark.parametrize("cipher", CIPHERS)
def test_the_kernels_agree_with_the_independent_peer(start, cipher):
    node = start(engine="device", HUSHRING_CIPHER=cipher, HUSHRING_REKEY_BYTES="32K")
    hello, messages = Hello(CIPHERS[cipher]), [payload(size) for size in (17, 0, LONG)]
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
