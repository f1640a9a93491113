"""What every transport must do, through the plugin's table."""

import random
import signal
import time

import pytest

from harness import transports
from harness.abi import INVALID_USAGE, REMOTE_ERROR
from harness.node import connect
from harness.waiting import poll

MIB = 1 << 20
LONG = 48 * MIB  # more than any transport buffers
# Around the ends of a head, a segment and a record.
SIZES = [0, 1, 0, 4095, 4096, 4097, 32767, 32768, 32769, 524287, 524288, 524289, 3 * MIB + 5]


@pytest.fixture(params=["tcp", "verbs", "ucx", "plugin"])
def transport(request):
    return request.param


@pytest.fixture
def node(start, transport):
    defaults = {"HUSHRING_SOCKETS": None, "HUSHRING_POOL_BYTES": "32M"}
    return lambda tapped=False, **variables: start(
        driver="transport", **defaults | transports.variables(transport, tapped) | variables
    )


def stream(sender, sending, receiver, receiving, sizes):
    received = receiver.begin("stream", False, receiving, sizes)
    sender.stream(True, sending, sizes)
    received.result()


class Midway:
    """A long message of which the start has arrived, and not the end."""

    def __init__(self, sender, receiver):
        self.sending, self.receiving = connect(sender, receiver)
        self.source, self.send = sender.post_zeros(self.sending, True, LONG)
        self.target, self.receive = receiver.post_zeros(self.receiving, False, LONG)

        def advance():
            assert sender.test(self.send) is None and receiver.test(self.receive) is None
            return receiver.first_byte(self.target) == b"\0" or None

        poll(advance)


@pytest.mark.parametrize(
    "at_sender, at_receiver",
    [
        ({}, {}),
        ({"HUSHRING_SOCKETS": 3, "HUSHRING_THREADS": 2, "HUSHRING_REKEY_BYTES": "300K"}, {"HUSHRING_POOL_BYTES": "1M"}),
        ({"HUSHRING_SOCKETS": 1, "HUSHRING_POOL_BYTES": "1M"}, {"HUSHRING_THREADS": 2}),
    ],
    ids=["defaults", "small receiving pool", "small sending pool"],
)
def test_sizes_from_zero_up(node, transport, at_sender, at_receiver):
    sender, receiver = node(**at_sender), node(**at_receiver)
    sending, receiving = connect(sender, receiver)
    dice = random.Random(6)
    sizes = SIZES + [dice.randrange(1 << dice.randrange(20)) for _ in range(120)]
    stream(sender, [sending], receiver, [receiving], sizes)
    sent, received = sender.stats(), receiver.stats()
    assert sent["sealed_bytes_host"] == received["opened_bytes_host"] == sum(sizes)
    assert sent["wire_bytes_sent"] == received["wire_bytes_received"]
    assert sent["transport"] == received["transport"] == transport
    assert not sender.lines("WARN") and not receiver.lines("WARN")


def test_a_process_connects_to_itself(node):
    only = node()
    sending, receiving = only.connect_to_self()
    source, target = only.buffer(sending, b"x" * 100_000), only.blank(receiving, 100_000)
    only.wait(only.isend(sending, *source), only.irecv(receiving, *target))
    assert only.read(target) == b"x" * 100_000


@pytest.mark.parametrize("size", [4000, 300_000])
def test_a_late_receiver_pushes_back_and_never_times_out(node, size):
    sender, receiver = node(HUSHRING_TIMEOUT=2), node(HUSHRING_TIMEOUT=2)
    sending, receiving = connect(sender, receiver)
    done, request = sender.send_until_stuck(sending, size)
    assert done * size < LONG
    time.sleep(2 if size == 4000 else 0)
    finished = sender.begin("wait", request)
    assert set(receiver.receive(receiving, *[size] * (done + 1))) == {bytes(size)}
    assert finished.result() == [size]


def test_a_forked_child_leaves_the_connection_alone(node):
    sender, receiver = node(), node()
    sending, receiving = connect(sender, receiver)
    for each, comm in ((sender, sending), (receiver, receiving)):
        stream(sender, [sending], receiver, [receiving], [100_000, 1])
        assert each.in_forked_child([("isend", comm, None, 0, None)]) == [("failed", ("isend", INVALID_USAGE))]
    stream(sender, [sending], receiver, [receiving], [100_000, 1])


def test_256_connections(node):
    sender, receiver = node(HUSHRING_POOL_BYTES="40M"), node(HUSHRING_POOL_BYTES="40M")
    handles, listeners = zip(*receiver.listen_many(256), strict=True)
    accepted = receiver.begin("accept_many", listeners)
    sending, receiving = sender.connect_many(handles), accepted.result()
    stream(sender, sending, receiver, receiving, [100, 70_000, 0])
    assert sender.stats()["connections"] == receiver.stats()["connections"] == 256


def test_no_plaintext_reaches_the_wire(node, tmp_path):
    wire, marker = tmp_path / "wire", b"attack at dawn! "
    sender, receiver = node(tapped=True, WIRETAP_FILE=wire), node()
    sending, receiving = connect(sender, receiver)
    messages = [marker * count for count in (1, 200, 50_000)]
    received = receiver.begin("receive", receiving, *map(len, messages))
    sender.send(sending, *messages)
    assert received.result() == messages
    assert wire.stat().st_size > sum(map(len, messages)) and marker[:8] not in wire.read_bytes()


@pytest.mark.parametrize("size, offset", [(4096, 3000), (200_000, 20_000)])
def test_a_flipped_bit_fails_both_ends(node, size, offset):
    sender, receiver = node(tapped=True, WIRETAP_FLIP=offset, HUSHRING_SOCKETS=1), node()
    sending, receiving = connect(sender, receiver)
    target, receive = receiver.post_zeros(receiving, False, size)
    failed = receiver.begin("wait", receive)
    with sender.fails(REMOTE_ERROR, "the peer reports", "failed authentication"):
        sender.send(sending, bytes(size))
        sender.send_until_failure(sending)
    with receiver.fails(REMOTE_ERROR, "failed authentication"):
        failed.result()
    arrived = receiver.read(target)
    assert set(arrived) <= {0, 0xA5} and arrived.count(0xA5) >= min(size, 32768)
    assert receiver.stats()["auth_failures"] == 1


@pytest.mark.parametrize("victim", ["sender", "receiver"])
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_that_is_lost_in_mid_message(node, victim, blow):
    sender, receiver = node(HUSHRING_TIMEOUT=2), node(HUSHRING_TIMEOUT=2)
    midway = Midway(sender, receiver)
    lost, left, request = (sender, receiver, midway.receive) if victim == "sender" else (receiver, sender, midway.send)
    lost.kill_or_stop(blow)
    if blow == signal.SIGKILL:
        with left.fails(REMOTE_ERROR, "without a clean close"):
            left.wait(request)
    else:
        poll(lambda: left.test(request) or left.lines(f"pid {lost.process.pid} ", "still waiting", "frozen") or None)
        assert left.test(request) is None
        left.call(
            "deregMr",
            *((midway.receiving, midway.target[2]) if left is receiver else (midway.sending, midway.source[2])),
        )
    left.call(*(("closeRecv", midway.receiving) if left is receiver else ("closeSend", midway.sending)))

    other = node()
    sending, receiving = connect(other, left)
    lost.process.send_signal(signal.SIGCONT)  # what a thawed peer still sends must not land in another's staging
    stream(other, [sending], left, [receiving], [MIB, 1])
    left.exit()


@pytest.mark.parametrize("closer", ["sender", "receiver"])
def test_a_close_with_requests_in_flight(node, closer):
    sender, receiver = node(), node()
    spared = connect(sender, receiver)
    midway = Midway(sender, receiver)
    ends = [
        (sender, "closeSend", midway.sending, midway.source, midway.send),
        (receiver, "closeRecv", midway.receiving, midway.target, midway.receive),
    ]
    (first, close, comm, buffer, request), (second, other_close, other_comm, _, other_request) = (
        ends if closer == "sender" else reversed(ends)
    )
    first.call("deregMr", comm, buffer[2])  # as NCCL does in an abort
    with first.fails(INVALID_USAGE, "abandoned"):
        first.test(request)
    first.call(close, comm)
    with second.fails(REMOTE_ERROR, "abandoned"):
        second.wait(other_request)
    second.call(other_close, other_comm)
    stream(sender, spared[:1], receiver, spared[1:], [2 * MIB, 1])
    sender.exit()
    receiver.exit()


def test_what_was_sent_outlives_its_sender_and_nothing_more_comes(node):
    sender, receiver = node(), node()
    sending, receiving = connect(sender, receiver)
    received = receiver.begin("receive", receiving, 600_000, 5)
    sender.send(sending, bytes(600_000), b"hello")
    sender.call("closeSend", sending)
    sender.exit()
    assert received.result() == [bytes(600_000), b"hello"]
    with receiver.fails(REMOTE_ERROR, "the peer closed the connection"):
        receiver.receive(receiving, 1)


def test_a_receiver_may_leave_as_soon_as_it_has_everything(node):
    sender, receiver = node(), node()
    sending, receiving = connect(sender, receiver)
    _, send = sender.post_zeros(sending, True, 100_000)
    _, receive = receiver.post_zeros(receiving, False, 100_000)
    sent = None
    while receiver.test(receive) is None:
        sent = sent or sender.test(send)
    receiver.call("closeRecv", receiving)
    receiver.exit()
    assert sent or sender.wait(send) == [100_000]
