"""Every version of the net table keeps NCCL's contract."""

import ctypes
import json
from contextlib import suppress

import pytest

from harness import abi
from harness.abi import INVALID_USAGE, MAX_REQUESTS, REMOTE_ERROR
from harness.drivers.base import Failed
from harness.drivers.net import FILL, JUNK
from harness.keys import KEY
from harness.node import COMM_ID, connect, payload
from harness.protocol.connections import accepted_from_peer
from harness.protocol.peer import SEGMENT_BYTES, Handle, Hello, Initiator, Responder

each_version = pytest.mark.parametrize("version", abi.VERSIONS)
each_version_with_contexts = pytest.mark.parametrize("version", [11, 12])


@each_version
def test_table_and_properties(start, version):
    assert ctypes.sizeof(abi.table_type(version)) == abi.TABLE_BYTES[version]
    assert ctypes.sizeof(abi.properties_type(version)) == abi.PROPERTIES_BYTES[version]
    node = start(version=version, comm_id=None)
    assert node.name() == b"hushring"
    optional = {"regMrDmaBuf", "getDeviceMr", "irecvConsumed", "makeVDevice", "setNetAttr"}
    assert node.null_entries() <= optional
    node.init(COMM_ID)
    assert node.devices() == 1

    found = node.properties()
    assert b"lo" in found.pop("name") and 0 < found.pop("speed") <= 1_600_000 and 0 <= found.pop("latency") < 1000
    assert found.pop("guid").to_bytes(8, "little") != FILL * 8 and found.pop("port") >= 0
    if version >= 9:
        assert found.pop("devs")[0] == 0
        assert all(1 << 30 <= found.pop(name) <= 1 << 40 for name in ("maxP2pBytes", "maxCollBytes"))
    expected = {"pciPath": None, "ptrSupport": abi.HOST, "maxComms": 65536, "railId": -1, "planeId": -1}
    expected |= dict.fromkeys(["regIsGlobal", "forceFlush", "netDeviceType", "netDeviceVersion"], 0)
    expected |= dict.fromkeys(["maxRecvs", "ndevs", "maxMultiRequestSize"], 1)
    assert found == {name: expected[name] for name in found}


@each_version
def test_transfers_with_one_thread_at_both_ends(start, version):
    node = start(version=version, HUSHRING_SOCKETS=None)
    sending, receiving = node.connect_to_self()
    for number, size in enumerate([0, 1, 7, 128, 4097, SEGMENT_BYTES, SEGMENT_BYTES + 1, 0, 1_048_577]):
        message, spare = payload(size), number % 3 * 100
        source, target = node.buffer(sending, message, number), node.blank(receiving, size + spare, 3 * number)
        marker = abi.OPTIONAL_COMPLETION if number % 2 else JUNK
        receive = node.irecv(receiving, *target, number, initial=marker)
        assert node.test(receive) is None  # completing early, as NCCL offers here, would hide a forgery
        assert node.wait(node.isend(sending, *source, number), receive) == [size, size]
        assert node.iflush(receiving, *target) is None
        assert (node.read(source), node.read(target)) == (message, message + FILL * spare)
        node.call("deregMr", sending, source[2])
        node.call("deregMr", receiving, target[2])

    # NCCL may give no buffer for an empty message, and no place for the size.
    send, receive = node.isend(sending, None, 0, None), node.irecv(receiving, None, 0, None)
    node.wait(receive)
    assert node.test(send, with_size=False) is not None
    node.call("closeSend", sending)
    node.call("closeRecv", receiving)
    assert not node.lines("NCCL WARN")


@each_version
def test_32_requests_and_back_pressure(start, version):
    node = start(version=version, HUSHRING_POOL_BYTES="1M")
    sending, receiving = node.connect_to_self()
    messages = [payload(4000 * number) for number in range(MAX_REQUESTS + 1)]
    *sources, late_source = [node.buffer(sending, message) for message in messages]
    *targets, late_target = [node.blank(receiving, len(message)) for message in messages]
    sends = [node.isend(sending, *source) for source in sources]
    receives = [node.irecv(receiving, *target) for target in targets]
    assert all(sends + receives) and len(set(sends + receives)) == 2 * MAX_REQUESTS
    assert node.isend(sending, *late_source) is None
    assert node.irecv(receiving, *late_target, initial=abi.OPTIONAL_COMPLETION) is None

    node.wait(sends.pop(0), receives.pop(0))
    sends.append(node.isend(sending, *late_source))
    receives.append(node.irecv(receiving, *late_target))
    for send, receive, message in zip(sends, receives, messages[1:], strict=True):
        assert node.wait(send, receive) == [len(message)] * 2
    assert [node.read(target) for target in (*targets, late_target)] == messages


@each_version
def test_null_comms_and_contexts(start, version):
    node = start(version=version)
    for entry in ["closeSend", "closeRecv", "closeListen"] + ["finalize"] * (version >= 11):
        node.call(entry, None)
    assert all(node.connect_to_self()) and not node.lines("NCCL WARN")


@pytest.mark.parametrize("version", range(6, 11))
def test_init_may_recur(start, version):
    node = start(version=version)
    sending, receiving = node.connect_to_self()
    node.init(COMM_ID)
    node.send(sending, b"still here")
    assert node.receive(receiving, 10) == [b"still here"] and node.devices() == 1


def test_the_oldest_and_newest_versions_differ_only_in_the_comm_id(start):
    sender, receiver = start(version=6), start(version=12, comm_id=0)
    sending, receiving = connect(sender, receiver)
    sender.send(sending, b"hello")
    assert receiver.receive(receiving, 5) == [b"hello"]


@each_version_with_contexts
def test_different_comm_ids_do_not_connect(start, version):
    sender, receiver = start(version=version), start(version=version, comm_id=COMM_ID ^ 1 << 63, HUSHRING_TIMEOUT=0.5)
    handle, listener = receiver.listen()
    accepted = receiver.begin("accept", listener)
    with sender.fails(REMOTE_ERROR, "communicator"):
        sender.connect(handle)
    with receiver.fails(REMOTE_ERROR, "communicator"):
        accepted.result()


@each_version_with_contexts
def test_finalize_reclaims_what_an_abort_abandoned(start, version):
    node = start(version=version)
    idle, still_open = node.descriptors(), []

    def abandon(context):
        for _ in range(4):
            silent = Responder(KEY, COMM_ID, Hello())
            assert node.try_connect(bytes(silent.handle)) is None
            handle, listener = node.listen()
            half_joined = Initiator(KEY, Handle.parse(handle), COMM_ID, Hello(sockets=2))
            node.while_accepting(listener, half_joined.greet)
            half_joined.join(1)
            still_open.append((silent, half_joined))
        assert node.descriptors() >= idle + 8
        node.call("finalize", context)

    abandon(node.context)
    assert node.settles_at(idle)
    abandon(node.init(COMM_ID))
    assert node.settles_at(idle)


def test_finalize_leaves_other_communicators_alone(start):
    node = start()
    second = node.init(COMM_ID)  # as for two ranks in a process
    handle, listener = node.listen()
    assert second != node.context
    node.call("finalize", node.context)
    sender = start()
    accepted = node.begin("accept", listener)
    sender.send(sender.connect(handle), b"hello")
    assert node.receive(accepted.result(), 5) == [b"hello"]


@each_version
def test_dereg_stops_a_receive_in_flight(start, version):
    node = start(version=version, HUSHRING_THREADS=2)
    comm, other = accepted_from_peer(node, comm_id=COMM_ID * (version >= 11))
    message = payload(4 * SEGMENT_BYTES)
    target = node.blank(comm, len(message))
    request = node.irecv(comm, *target)
    other.send_record(message, 0, 2)
    assert node.test(request) is None
    node.call("deregMr", comm, target[2])
    node.overwrite(target, bytes(len(message)))  # NCCL frees it, and another takes the memory
    with suppress(ConnectionError):
        other.send_record(message, 2, 2)
    with pytest.raises(Failed):
        node.wait(request)
    node.call("closeRecv", comm)
    assert node.read(target) == bytes(len(message))


@each_version
def test_dereg_stops_sends_in_flight(start, version):
    sender, receiver = start(version=version, HUSHRING_THREADS=2), start(version=version)
    sending, receiving = connect(sender, receiver)
    message = payload(1 << 21)
    source = sender.buffer(sending, message)
    requests = [sender.isend(sending, *source) for _ in range(MAX_REQUESTS)]  # more than pool and sockets hold
    assert sender.test(requests[-1]) is None
    sender.call("deregMr", sending, source[2])
    sender.overwrite(source, bytes(len(message)))
    sender.call("closeSend", sending)
    with receiver.fails(REMOTE_ERROR, "connection from"):
        for _ in requests:
            assert receiver.receive(receiving, len(message)) == [message]


@each_version
def test_a_forked_child_is_refused_and_the_parent_carries_on(start, version):
    node = start(version=version)
    sending, receiving = node.connect_to_self()
    source, target = node.buffer(sending, b"once"), node.blank(receiving, 4)
    receive = node.irecv(receiving, *target)
    handle, listener = node.listen()
    refused = [
        ("isend", sending, *source),  # would use a nonce twice
        ("irecv", receiving, *target),
        ("test", receive),
        ("listen",),
        ("try_connect", handle),
        ("try_accept", listener),
    ]
    closes = [("call", "closeSend", sending), ("call", "closeRecv", receiving), ("call", "closeListen", listener)]
    outcomes = node.in_forked_child(refused + closes + [("call", "finalize", node.context)] * (version >= 11))
    assert [(outcome, value[1]) for outcome, value in outcomes[: len(refused)]] == [("failed", INVALID_USAGE)] * 6
    assert node.lines("NCCL WARN", "fork") and json.loads(node.stats_file.read_text())["pid"] == node.process.pid

    assert node.wait(node.isend(sending, *source), receive) == [4, 4] and node.read(target) == b"once"
    assert all(node.connect_to_self())
