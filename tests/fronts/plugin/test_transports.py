"""Choosing a transport, and what is particular to each fabric."""

import signal
import socket
import time

import pytest

from harness import transports
from harness.abi import INVALID_USAGE, REMOTE_ERROR, SYSTEM_ERROR
from harness.keys import KEY
from harness.node import COMM_ID, connect
from harness.paths import PLUGIN
from harness.protocol.peer import ABORT, TCP, UCX, Handle, Hello, Initiator, Responder
from harness.protocol.peer import PLUGIN as INNER
from harness.transports import strict_plugin
from harness.waiting import poll


@pytest.fixture
def node(start):
    return lambda transport, **more: start(driver="transport", **transports.variables(transport) | more)


def exchange(sender, receiver):
    sending, receiving = connect(sender, receiver)
    received = receiver.begin("stream", False, [receiving], [0, 5, 600_000])
    sender.stream(True, [sending], [0, 5, 600_000])
    received.result()
    return sending, receiving


def test_ucx_leaves_the_process_alone(node):
    sender, receiver = node("ucx", comm_id=None), node("ucx")
    before = sender.footprint()
    assert not any("libuc" in name for name in sender.libraries())
    sender.init(COMM_ID)
    exchange(sender, receiver)
    assert any("libucp" in name for name in sender.libraries())
    assert sender.footprint() == before and sender.threads_that_take_signals() == 1
    assert sender.lines("transport ucx (lo; UCX 1.") and sender.properties()["name"] == b"hushring-lo"
    sender.exit()
    assert not sender.lines("UCX ", "WARN") and not sender.lines("UCX ", "ERROR")


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_an_exit_in_mid_message_leaves_ucx_nothing_to_serve(node, first):
    sender, receiver = node("ucx", UCX_LOG_LEVEL="debug"), node("ucx", UCX_LOG_LEVEL="debug")
    sending, receiving = exchange(sender, receiver)
    _, send = sender.post_zeros(sending, True, 4 << 20)
    _, receive = receiver.post_zeros(receiving, False, 4 << 20)
    assert sender.test(send) is None and receiver.test(receive) is None
    for each in (sender, receiver) if first == "sender" else (receiver, sender):
        each.exit()
        assert not each.lines("async handler table is not empty") and not each.lines("UCX  WARN")


def test_a_forked_child_is_refused_its_parents_ucx(node):
    parent, other = node("ucx"), node("ucx")
    exchange(parent, other)
    _, outcome = parent.in_forked_child([("init", COMM_ID + 1), ("connect_to_self",)])
    assert outcome[0] == "failed" and outcome[1][1] == INVALID_USAGE
    assert parent.lines("a forked process cannot use UCX")
    exchange(other, parent)


def test_auto_loads_no_fabric_without_rdma(node):
    only = node("tcp", HUSHRING_TRANSPORT="auto")
    assert only.lines("transport tcp") and not any("libuc" in name or "verbs" in name for name in only.libraries())


@pytest.mark.parametrize(
    "transport, variables, result, words",
    [
        ("verbs", {"HUSHRING_TRANSPORT": "verbs:/nowhere/lib.so"}, INVALID_USAGE, ["cannot be loaded", "/nowhere"]),
        ("verbs", {"HUSHRING_TRANSPORT": "verbs:libm.so.6"}, INVALID_USAGE, ["asks for verbs", "not libibverbs"]),
        ("verbs", {"MOCK_VERBS": "down"}, INVALID_USAGE, ["no RDMA port is active"]),
        ("ucx", {"HUSHRING_TRANSPORT": "ucx:/nowhere/libucp.so"}, INVALID_USAGE, ["cannot be loaded", "/nowhere"]),
        ("ucx", {"HUSHRING_TRANSPORT": "ucx:libm.so.6"}, INVALID_USAGE, ["asks for UCX", "not UCX 1.13"]),
        ("ucx", {"UCX_NET_DEVICES": "mlx5_77:1"}, INVALID_USAGE, ['UCX_NET_DEVICES="mlx5_77:1"']),
        ("plugin", {"HUSHRING_TRANSPORT": "plugin:absent"}, INVALID_USAGE, ["libnccl-net-absent.so"]),
        ("plugin", {"HUSHRING_TRANSPORT": "plugin:libm.so.6"}, INVALID_USAGE, ["no NCCL net table of ABI 8 to 12"]),
        ("plugin", {"HUSHRING_TRANSPORT": f"plugin:{PLUGIN}"}, INVALID_USAGE, ["Hushring's own"]),
        ("plugin", {"STRICT_PLUGIN_FAULT": "init"}, SYSTEM_ERROR, ["strict failed in init"]),
        ("plugin", {"STRICT_PLUGIN_FAULT": "no_devices"}, INVALID_USAGE, ["has no device"]),
        ("plugin", {"STRICT_PLUGIN_FAULT": "gpu_only"}, INVALID_USAGE, ["host memory"]),
    ],
)
def test_a_transport_that_cannot_be_had_is_an_error(node, transport, variables, result, words):
    broken = node(transport, **variables)
    assert broken.devices() == 1  # or NCCL would turn to a network that sends in clear
    _, listener = broken.listen()
    with broken.fails(result, "HUSHRING_TRANSPORT", *words):
        broken.accept(listener)
    assert bool(broken.lines("inner plugin: NET/strict: 0 of 2 NICs")) == ("init" in variables.values())
    assert broken.stats()["transport"] == "none"


@pytest.mark.parametrize("first, second", [("tcp", "ucx"), ("plugin", "tcp"), ("verbs", "tcp")])
def test_two_transports_are_both_named(node, first, second):
    sender, receiver = node(first), node(second)
    handle, listener = receiver.listen()
    with sender.fails(INVALID_USAGE, f"is {first} here and {second} on", "HUSHRING_TRANSPORT"):
        sender.connect(handle)
    with receiver.fails(INVALID_USAGE, f"is {second} here and {first} on"):
        receiver.accept(listener)


@pytest.mark.parametrize("versions", [(8, 9), (9, 10), (10, 11), (11, 12), (12, 8)])
def test_every_abi_of_an_inner_plugin(node, versions):
    folder = strict_plugin().parent
    common = {"LD_LIBRARY_PATH": folder, "STRICT_PLUGIN_RULES": "clean_closes whole_pages one_caller"}
    nodes = [node("plugin", HUSHRING_TRANSPORT=f"plugin:strict{each}", **common) for each in versions]
    ends = exchange(*nodes)
    for each, version, entry, comm in zip(nodes, versions, ("closeSend", "closeRecv"), ends, strict=True):
        assert each.lines(f"transport plugin (strict0 strict1; strict, ABI {version})")
        assert each.variable("NCCL_IB_DISABLE") == b"1"  # though the plugin, which obeys it, has started
        each.call(entry, comm)
        each.exit()


def test_nccl_sees_the_inner_plugins_devices(node):
    only = node("plugin")
    facts = [only.properties(index) for index in range(only.devices())]
    assert [(each["name"], each["guid"], each["port"], each["speed"]) for each in facts] == [
        (b"hushring-strict0", 0xC0FFEE00, 1, 25_000),
        (b"hushring-strict1", 0xC0FFEE01, 1, 25_000),
    ]
    assert [each["latency"] for each in facts] == [0, 35 + 25]  # only the second tells its own


@pytest.mark.parametrize("call", ["listen", "regMr"])
def test_an_inner_plugins_error_reaches_the_peer(node, call):
    sender, receiver = node("plugin"), node("plugin", STRICT_PLUGIN_FAULT=call)
    handle, listener = receiver.listen()
    accepted = receiver.begin("accept", listener)
    with sender.fails(REMOTE_ERROR, f"strict failed in {call}"):
        sender.send(sender.connect(handle), b"hello")
    with receiver.fails(REMOTE_ERROR, f"strict failed in {call}"):
        accepted.result()


def test_connect_waits_for_the_inner_plugin_and_for_a_frozen_peer(node):
    sender, receiver = node("plugin", HUSHRING_TIMEOUT=2), node("plugin", HUSHRING_TIMEOUT=2)
    handle, _ = receiver.listen()
    for _ in range(50):
        assert sender.try_connect(handle) is None  # the plugin waits for an accept
        time.sleep(0.01)
    receiver.kill_or_stop(signal.SIGSTOP)
    poll(lambda: sender.try_connect(handle) or sender.lines("still waiting", "frozen") or None)
    assert sender.try_connect(handle) is None
    receiver.kill_or_stop(signal.SIGKILL)
    with sender.fails(REMOTE_ERROR):
        sender.connect(handle)


def test_other_handshakes_go_on_while_the_inner_plugin_holds_one_up(node):
    sender = node("plugin", HUSHRING_TIMEOUT=2, STRICT_PLUGIN_FAULT="held_up")
    receivers = _, second = [node("plugin", HUSHRING_TIMEOUT=2) for _ in range(2)]
    handles, listeners = zip(*(receiver.listen() for receiver in receivers), strict=True)
    accepted = [receiver.begin("accept", listener) for receiver, listener in zip(receivers, listeners, strict=True)]
    second.kill_or_stop(signal.SIGSTOP)  # so that it answers only once the sender is held up
    assert sender.try_connect(handles[1]) is None
    connected = sender.begin("connect", handles[0])
    poll(lambda: sender.lines("held up") or None)
    second.process.send_signal(signal.SIGCONT)
    for receiver, sending, receiving in zip(
        receivers, [connected.result(), sender.connect(handles[1])], accepted, strict=True
    ):
        received = receiver.begin("receive", receiving.result(), 5)
        sender.send(sending, b"hello")
        assert received.result() == [b"hello"]


def test_the_independent_peer_gets_sealed_routes_and_tcp_if_that_is_all_it_has(node):
    inner = node("plugin")
    handle, listener = inner.listen()
    other = Initiator(KEY, Handle.parse(handle), COMM_ID, Hello(sockets=3, transports=INNER | TCP))
    other.greet()
    routes = other.read_routes()
    assert other.their_hello.transports == INNER and len(set(routes)) == 3 and {len(each) for each in routes} == {128}
    ports = [int.from_bytes(each[:2], "big") for each in routes]  # where the strict plugin listens
    links = [socket.create_connection(("127.0.0.1", port)) for port in ports]
    assert not any(inner.try_accept(listener) for _ in range(50))  # message 1 could be a replay
    other.send_routes([b""] * 3)
    assert inner.accept(listener)
    for link in links:
        link.close()

    plain = node("tcp")
    other = Responder(KEY, COMM_ID, Hello(transports=UCX | TCP, rails=4))
    connected = plain.begin("connect", bytes(other.handle))
    other.accept()
    plain.send(connected.result(), b"hello")
    assert other.receive() == b"hello" and (other.their_hello.transports, other.their_hello.rails) == (TCP, 1)


@pytest.mark.parametrize(
    "routes, fields, words",
    [
        ([b"short"], {}, "bad handle"),
        ([b"no\x1broom"], {"kind": ABORT}, "reports: no"),
        ([b""], {"size": 993}, "route"),
    ],
)
def test_bad_routes(node, routes, fields, words):
    inner, other = node("plugin"), Responder(KEY, COMM_ID, Hello(transports=INNER))
    connected = inner.begin("connect", bytes(other.handle))
    other.hear_greeting()
    other.answer()
    other.send_routes(routes, **fields)
    with inner.fails(REMOTE_ERROR, words):
        connected.result()
