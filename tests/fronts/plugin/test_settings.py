"""What the variables do, and what the plugin reports."""

import json
import socket

import pytest

from harness.abi import CUDA, HOST, INVALID_USAGE, SYSTEM_ERROR
from harness.keys import KEY, encoded
from harness.node import COMM_ID, connect
from harness.processes import has_ipv6_loopback
from harness.protocol.peer import Handle, fingerprint, server


def exchange(node):
    sending, receiving = node.connect_to_self()
    node.send(sending, b"hello")
    assert node.receive(receiving, 9) == [b"hello"]
    return sending, receiving


def test_one_info_line(start):
    node = start(HUSHRING_CIPHER=" AES256-GCM ")
    node.init(COMM_ID + 1)
    exchange(node)
    (line,) = node.lines("NCCL INFO")
    assert all(word in line for word in ("aes256-gcm", "engine host", "transport tcp", fingerprint(KEY).hex()))
    assert node.lines() == node.lines("NCCL ") and not node.lines("NCCL WARN")


def test_auto_without_a_gpu_is_the_host_engine(start):
    node = start(HUSHRING_ENGINE=None, CUDA_VISIBLE_DEVICES="")
    exchange(node)
    assert node.lines("NCCL INFO", "engine host", "no usable GPU") and node.properties()["ptrSupport"] == HOST


def test_an_unknown_variable_is_a_warning(start):
    node = start(HUSHRING_KEYS=encoded(KEY))
    exchange(node)
    assert len(node.lines("NCCL WARN")) == len(node.lines("NCCL WARN", "HUSHRING_KEYS")) == 1


def test_warnings_and_refusals_reach_standard_error_besides_nccls_log(start):
    node = start(HUSHRING_KEYS="x")
    with node.fails(INVALID_USAGE, "no network device 7"):
        node.properties(7)
    for line in ("hushring: warning: HUSHRING_KEYS is not a setting", "hushring: error: there is no network device 7"):
        assert len([each for each in node.lines() if each.startswith(line)]) == 1
        assert len(node.lines("NCCL WARN", line.split(": ")[2])) == 1


def test_a_warning_when_nccl_net_is_unset(start):
    assert start(NCCL_NET=None).lines("NCCL WARN", "NCCL_NET")


@pytest.mark.parametrize("mode", [0o600, 0o644], ids=oct)
def test_an_untidy_key_file_behind_a_link(start, tmp_path, mode):
    (tmp_path / "key").write_bytes(f"\ufeff\r\n{encoded(KEY)}\r\n\r\n".encode())
    (tmp_path / "key").chmod(mode)
    (tmp_path / "link").symlink_to("key")
    node = start(HUSHRING_KEY=None, HUSHRING_KEY_FILE=tmp_path / "link")
    assert all(connect(node, start()))
    assert len(node.lines("NCCL WARN")) == len(node.lines("NCCL WARN", "link")) == (mode != 0o600)


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no IPv6 loopback")
def test_ipv6(start):
    node = start(NCCL_SOCKET_FAMILY="AF_INET6")
    assert Handle.parse(node.listen()[0]).address == "::1"
    exchange(node)


OTHERS = [name for _, name in socket.if_nameindex() if name != "lo"]


@pytest.mark.parametrize(
    "choice", ["lo", "l,", "=lo", "=absent,lo", "^" + ",".join([*OTHERS, "x"]), "^=" + ",".join([*OTHERS, "l"])]
)
def test_interface_choices_that_leave_loopback(start, choice):
    node = start(NCCL_SOCKET_IFNAME=choice)
    assert node.devices() == 1 and node.lines("NCCL INFO", "(lo=127.0.0.1)")  # before anything listens
    handle = Handle.parse(node.listen()[0])
    assert handle.address == "127.0.0.1"
    socket.create_server(("127.0.0.2", handle.port)).close()  # which a listener on every address would prevent
    exchange(node)


@pytest.mark.parametrize("choice", ["=l", "absent", "^" + ",".join([*OTHERS, "l"]), "^=" + ",".join([*OTHERS, "lo"])])
def test_interface_choices_that_leave_nothing(start, choice):
    node = start(NCCL_SOCKET_IFNAME=choice)
    assert node.devices() == 1 and node.lines("NCCL WARN", "NCCL_SOCKET_IFNAME")  # before anything listens
    with node.fails(INVALID_USAGE, "NCCL_SOCKET_IFNAME"):
        node.try_accept(node.listen()[1])


def test_ports(start):
    with server() as taken:
        port = taken.getsockname()[1]
        node = start(HUSHRING_PORTS=f"{port - 20}-{port}")
        assert all(port - 20 <= Handle.parse(node.listen()[0]).port < port for _ in range(50))
        exchange(node)

        crowded = start(HUSHRING_PORTS=port)
        with crowded.fails(SYSTEM_ERROR, "HUSHRING_PORTS", str(port)):
            crowded.try_accept(crowded.listen()[1])


@pytest.mark.parametrize("version", [6, 10, 12])
def test_stats_are_written_at_close_and_at_exit(start, tmp_path, version):
    node = start(version=version, HUSHRING_STATS_FILE=tmp_path / "%h-%p.json")
    path = tmp_path / f"{socket.gethostname()}-{node.process.pid}.json"
    sending, receiving = exchange(node)
    node.call("closeSend", sending)
    node.call("closeRecv", receiving)
    if version >= 11:
        node.call("finalize", node.context)
    expected = {"engine": "host", "transport": "tcp", "sealed_bytes_host": 5, "opened_bytes_host": 5}
    expected |= dict.fromkeys(["sealed_bytes_device", "opened_bytes_device", "rekeys", "auth_failures"], 0)
    assert json.loads(path.read_text()).items() >= expected.items()

    node.init(COMM_ID)
    exchange(node)
    node.exit()
    expected |= {"sealed_bytes_host": 10, "opened_bytes_host": 10}
    assert json.loads(path.read_text()).items() >= expected.items()
    assert [entry for entry in tmp_path.iterdir() if entry.is_file()] == [path]


def test_an_unwritable_stats_file_is_a_warning(start, tmp_path):
    node = start(HUSHRING_STATS_FILE=tmp_path / "absent/stats.json")
    exchange(node)
    node.call("finalize", node.context)
    assert node.lines("NCCL WARN", "HUSHRING_STATS_FILE", "absent/stats.json")
    node.exit()


def test_the_host_engine_refuses_device_memory(start):
    node = start()
    sending, _ = node.connect_to_self()
    with node.fails(INVALID_USAGE, "memory of type 2"):
        node.register(sending, 0x1000, 16, CUDA)
