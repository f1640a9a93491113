"""Staging in GPU memory, on softgpu. Both mock NICs hide what they write there until they are made to flush."""

import json

import pytest

from harness import transports
from harness.abi import REMOTE_ERROR
from harness.node import connect

# Around the ends of a head, a segment and a record. The first three are too short to be staged there.
SIZES = [0, 1, 4096, 4097, 32769, 524288 + 5000]
LONG = sum(SIZES[3:])


@pytest.fixture
def node(start, tmp_path):
    def make(transport, engine="device", ways=("dmabuf", "peermem"), tapped=False, **variables):
        variables = transports.variables(transport, tapped) | transports.gpu_direct(ways) | variables
        stats = tmp_path / f"nic{len(list(tmp_path.iterdir()))}"
        made = start(driver="transport", engine=engine, MOCK_VERBS_STATS=stats, **variables)
        made.nic = lambda: json.loads(stats.read_text())
        return made

    return make


def carry(sender, receiver, sizes=SIZES):
    sending, receiving = connect(sender, receiver)
    received = receiver.begin("stream", False, [receiving], sizes)
    sender.stream(True, [sending], sizes)
    received.result()
    return [each.stats()["staged_bytes_device"] for each in (sender, receiver)]


def test_verbs_moves_only_headers_and_short_messages_through_host_memory(node):
    ends = node("verbs"), node("verbs", ways=["peermem"])
    assert carry(*ends) == [LONG, LONG]
    sending, receiving = (each.nic() for each in ends)
    assert [(each["dmabuf"], each["peermem"]) for each in (sending, receiving)] == [(1, 0), (0, 1)]
    trial = 2 * 8192
    assert all(each["device_bytes"] > LONG and each["host_bytes"] - trial < 6000 for each in (sending, receiving))
    assert sending["only_carried"] and receiving["only_carried"]
    assert sending["flushes"] == 0 and 1 <= receiving["flushes"] <= 4  # bodies that arrive together share one
    assert not any(each.lines("WARN") for each in ends)


def test_a_vendors_plugin_takes_it_by_either_way(node):
    ends = node("plugin", ways=["dmabuf"]), node("plugin", ways=["peermem"])
    assert carry(*ends) == [LONG, LONG]
    assert not any(each.lines("WARN") for each in ends)


@pytest.mark.parametrize("transport", ["verbs", "plugin"])
def test_each_end_decides_for_itself(node, transport):
    sizes = [70_000, 5]
    refused = node(transport, ways=["refused"])
    assert carry(refused, node(transport), sizes) == [0, 70_000]
    assert len(refused.lines("hushring: warning", "staging in host memory", "nvidia_peermem")) == 1
    assert carry(node(transport), node(transport, engine="host"), sizes) == [70_000, 0]


def test_it_can_be_off(node):
    sender = node("verbs", HUSHRING_STAGING="host")
    assert carry(sender, node("verbs", engine="host"), [70_000]) == [0, 0]
    assert not sender.lines("WARN") and sender.nic()["dmabuf"] == sender.nic()["peermem"] == 0


@pytest.mark.parametrize("transport", ["verbs", "plugin"])
def test_only_ciphertext_leaves_the_gpu_and_a_flipped_bit_is_caught(node, transport, tmp_path):
    wire, message = tmp_path / "wire", b"attack at dawn! " * 2000  # one segment, so one record
    sender, receiver = node(transport, tapped=True, WIRETAP_FILE=wire, WIRETAP_FLIP=20_000), node(transport)
    sending, receiving = connect(sender, receiver)
    target, receive = receiver.post_zeros(receiving, False, len(message))
    failed = receiver.begin("wait", receive)
    with sender.fails(REMOTE_ERROR, "the peer reports", "failed authentication"):
        sender.send(sending, message)
        sender.send_until_failure(sending)
    with receiver.fails(REMOTE_ERROR, "failed authentication"):
        failed.result()
    assert receiver.read(target)[: len(message)] == b"\xa5" * len(message)
    assert wire.stat().st_size > len(message) and message[:8] not in wire.read_bytes()
    assert sender.stats()["staged_bytes_device"] == len(message)
