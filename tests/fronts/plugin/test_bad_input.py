"""Bad input gets an error that names its cause. It never comes from init, after which NCCL would send in clear."""

import random
import socket
from dataclasses import replace

import pytest

from harness import abi
from harness.abi import CUDA_ERROR, INVALID_USAGE, REMOTE_ERROR
from harness.drivers.base import Failed
from harness.drivers.net import FILL
from harness.keys import KEY, OTHER_KEY, encoded
from harness.node import COMM_ID, connect, payload
from harness.protocol.peer import Handle, Hello, Responder, fingerprint, server

GOOD = encoded(KEY)
BAD_KEYS = {
    "short": (encoded(KEY[:16]), "short"),
    "long": (encoded(KEY + KEY[:4]), "long"),
    "malformed": (GOOD[:20] + "*" + GOOD[21:], "base64"),
}
BAD_SETTINGS = {
    "HUSHRING_CIPHER": ("none", "aes128-gcm"),
    "HUSHRING_ENGINE": ("off", "host"),
    "HUSHRING_TRANSPORT": ("%s%n", "tcp"),
    "HUSHRING_PORTS": ("5-4", "range"),
    "HUSHRING_TIMEOUT": ("-1", "seconds"),
    "HUSHRING_REKEY_BYTES": ("65G", "64G"),
    "HUSHRING_SOCKETS": ("9", "8"),
}


def refuses_to_work(node, *words, result=INVALID_USAGE):
    assert node.devices() == 1 and node.properties()["name"]
    other = Responder(KEY, COMM_ID, Hello())
    handle, listener = node.listen()  # so that the peer hears of it
    assert handle.startswith(b"hushfail") and GOOD[:8].encode() not in handle
    with node.fails(result, *words):
        node.try_accept(listener)
    node.call("closeListen", listener)
    with node.fails(result, *words):
        node.try_connect(bytes(other.handle))
    with node.fails(INVALID_USAGE, "null"):
        node.try_accept(None)
    other.server.setblocking(False)
    with pytest.raises(BlockingIOError):
        other.server.accept()
    for entry in ("closeSend", "closeRecv", "closeListen"):
        node.call(entry, None)
    if node.context:
        node.call("finalize", node.context)


@pytest.mark.parametrize("version", abi.VERSIONS)
def test_no_key(start, version):
    refuses_to_work(start(version=version, HUSHRING_KEY=None), "no key", "HUSHRING_KEY_FILE")


def test_the_peer_of_a_rank_without_a_key_hears_why(start):
    node = start()
    with node.fails(REMOTE_ERROR, socket.gethostname()[:15], "no key: set HUSHRING_KEY_FILE"):
        node.try_connect(start(HUSHRING_KEY=None).listen()[0])
    with node.fails(REMOTE_ERROR, "cannot use Hushring", "%n"):
        node.try_connect(b"hushfail" + b"%n\x1b\n" * 14)
    assert "\x1b" not in node.log()


def test_an_empty_variable_is_no_key(start):
    refuses_to_work(start(HUSHRING_KEY=""), "HUSHRING_KEY")


@pytest.mark.parametrize("fault", BAD_KEYS)
def test_a_bad_key(start, fault):
    text, cause = BAD_KEYS[fault]
    refuses_to_work(start(HUSHRING_KEY=text), "HUSHRING_KEY", cause)


@pytest.mark.parametrize(
    "text, cause",
    [*BAD_KEYS.values(), ("\n", "empty"), (f"{GOOD}\n{encoded(OTHER_KEY)}\n", "line"), (None, "No such file")],
    ids=[*BAD_KEYS, "empty", "two lines", "absent"],
)
def test_a_bad_key_file(start, tmp_path, text, cause):
    path = tmp_path / "job.key"
    if text is not None:
        path.touch(0o600)
        path.write_text(text)
    refuses_to_work(start(HUSHRING_KEY=None, HUSHRING_KEY_FILE=path), "job.key", cause)


def test_a_key_in_place_of_its_path(start):
    refuses_to_work(start(HUSHRING_KEY=None, HUSHRING_KEY_FILE=GOOD), "looks like a key")


def test_a_key_and_a_key_file(start, tmp_path):
    (tmp_path / "job.key").touch(0o600)
    (tmp_path / "job.key").write_text(encoded(OTHER_KEY))
    refuses_to_work(start(HUSHRING_KEY_FILE=tmp_path / "job.key"), "HUSHRING_KEY_FILE", "both")


def test_the_device_engine_without_a_gpu(start):
    refuses_to_work(start(HUSHRING_ENGINE="device", CUDA_VISIBLE_DEVICES=""), "no usable GPU", result=CUDA_ERROR)


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_setting(start, name):
    value, accepted = BAD_SETTINGS[name]
    refuses_to_work(start(**{name: value}), name, value, accepted)


@pytest.mark.parametrize(
    "variables, words, result",
    [
        ({"HUSHRING_KEY": encoded(OTHER_KEY)}, [fingerprint(KEY).hex(), fingerprint(OTHER_KEY).hex()], REMOTE_ERROR),
        ({"HUSHRING_CIPHER": "aes256-gcm"}, ["aes128-gcm", "aes256-gcm"], INVALID_USAGE),
    ],
    ids=["keys", "ciphers"],
)
def test_two_different(start, variables, words, result):
    sender, receiver = start(**variables), start(HUSHRING_TIMEOUT=0.5)
    handle, listener = receiver.listen()
    accepted = receiver.begin("accept", listener)
    with sender.fails(INVALID_USAGE, *words):
        sender.connect(handle)
    with receiver.fails(result, words[0]):
        accepted.result()


@pytest.mark.parametrize("version", [6, 10, 12])
def test_foreign_and_garbled_handles(start, version):
    node = start(version=version)
    good, _ = node.listen()

    def refused(handle, *words):
        with node.fails(INVALID_USAGE, "handle", *words):
            node.try_connect(handle)

    # The address always names a socket of this test, so that a plugin that missed the fault would reach no other.
    address = slice(10, 29)
    for foreign in (bytes(64), b"\xff" * 64, payload(64)):
        refused(foreign[: address.start] + good[address] + foreign[address.stop :], "NCCL_NET")
    with server() as elsewhere:
        moved = bytes(replace(Handle.parse(good), port=elsewhere.getsockname()[1]))
        refused(moved[:56] + good[56:], "garbled")
    refused(Handle.finish(good[:8] + b"\0\1" + good[10:56]), "version")
    refused(Handle.finish(good[:10] + b"\5" + good[11:56]))
    bits = random.Random(version)
    for offset in (*range(address.start), *range(address.stop, 64)):
        refused(good[:offset] + bytes([good[offset] ^ 1 << bits.randrange(8)]) + good[offset + 1 :])
    assert all(node.connect_to_self())


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_peer(start, listening):
    node = start(HUSHRING_TIMEOUT=0.3)
    with socket.socket() as held, socket.socket() as filler:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        if listening:  # with a full queue, so that SYNs are lost: a port that accepts is taken for a frozen peer's
            held.listen(0)
            filler.connect(("127.0.0.1", port))
        with node.fails(REMOTE_ERROR, f"127.0.0.1:{port}", "HUSHRING_TIMEOUT" if listening else "refused"):
            node.connect(bytes(Handle("127.0.0.1", port, bytes(16), fingerprint(KEY))))


def test_a_port_that_speaks_another_protocol(start):
    node = start()
    with server() as web:
        handle = replace(Handle.parse(node.listen()[0]), port=web.getsockname()[1])
        connected = node.begin("connect", bytes(handle))
        with web.accept()[0] as connection, node.fails(REMOTE_ERROR, f"127.0.0.1:{handle.port}"):
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            connected.result()


def test_a_handle_serves_one_connection(start):
    sender, receiver = start(), start()
    receiver.listen()  # keeps the port open
    handle, listener = receiver.listen()
    accepted = receiver.begin("accept", listener)
    assert sender.connect(handle) and accepted.result()
    with sender.fails(REMOTE_ERROR, "has been used"):
        sender.connect(handle)


@pytest.mark.parametrize(
    "size, capacity, tag, words",
    [
        (101, 100, 0, ["101", "100"]),
        (1, 0, 0, ["bytes"]),
        (70_000, 69_999, 0, ["70000", "69999"]),
        (9, 9, 4321, ["tag", "4321"]),
    ],
)
def test_a_message_that_does_not_match_its_receive(start, size, capacity, tag, words):
    sender, receiver = start(), start()
    sending, receiving = connect(sender, receiver)
    target = receiver.blank(receiving, capacity)
    request = receiver.irecv(receiving, *target)
    sent = sender.begin("send", sending, payload(size), tag=tag)
    with receiver.fails(INVALID_USAGE if tag == 0 else REMOTE_ERROR, *words):
        receiver.wait(request)
    assert receiver.read(target) == FILL * capacity
    with sender.fails(REMOTE_ERROR, *words):
        sent.result()
        sender.send_until_failure(sending)
    for again in (lambda: receiver.test(request), lambda: receiver.receive(receiving, size, tag=tag)):
        with pytest.raises(Failed):  # some releases of NCCL carry on calling
            again()


def test_bad_arguments(start):
    node = start(version=8)
    sending, receiving = node.connect_to_self()
    address, size, region = node.blank(receiving, 8)
    other = Responder(KEY, 0, Hello())
    for device in (-1, 1):
        for call in (node.properties, node.listen, lambda number: node.try_connect(bytes(other.handle), number)):
            with node.fails(INVALID_USAGE, "device", str(device)):
                call(device)
    with node.fails(INVALID_USAGE, "2 buffers"):
        node.irecv(receiving, address, size, region, count=2)
    with node.fails(INVALID_USAGE, "-1 bytes"):
        node.irecv(receiving, address, -1, region)
    with node.fails(INVALID_USAGE, "-1 bytes"):
        node.isend(sending, address, -1, node.register(sending, address, size, abi.HOST))
