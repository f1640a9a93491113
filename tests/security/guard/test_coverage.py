"""Which sockets the guard seals, which it leaves, and what it says of the latter."""

import ctypes
import errno
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from harness.evidence import report, summaries
from harness.guard import (
    EVERYTHING,
    GUARD,
    NCCL_ONLY,
    Library,
    command_for,
    failing,
    guarded,
    is_sealed,
    load_guard,
    port_of,
    run,
)
from harness.paths import TEST_LIB
from harness.processes import free_port

NCCL, TORCH, ZMQ = "libnccl.so.2", "libtorch_cpu.so", "libzmq-a430b4ce.so.5.2.5"
needs_own_network = pytest.mark.skipif("OWN_NETWORK" not in os.environ, reason="no network namespace can be made here")


def talk(library, host="127.0.0.1", listen_on=None, port=0):
    """Whether a connection between two sockets of the library is sealed."""
    with library.listen(listen_on or host, port) as listener:
        client, accepted = library.connect(port_of(listener), host), listener.accept()[0]
    client.sendall(b"x")
    assert accepted.recv(1) == b"x" and is_sealed(client) == is_sealed(accepted)
    return is_sealed(client)


def expect(name, options, sealed):
    assert talk(Library(name, **options)) == sealed
    assert not is_sealed(socket.create_server(("127.0.0.1", 0)))
    if not sealed:
        assert "guard-core" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("name", "options", "variables", "sealed"),
    [
        (NCCL, {}, {}, True),
        (TORCH, {}, {}, True),
        ("libgloo.so", {}, {}, True),
        ("libtrainer.so", {"with_nccl": True, "jumps": False}, {}, True),
        ("libcurl.so.4", {}, {}, False),
        ("libtorchvision.so", {}, {}, False),
        ("libnccl-net-hushring.so", {"with_nccl": True, "jumps": False}, {}, False),
        (NCCL, {}, {"HUSHRING_GUARD": " OFF "}, False),
        ("libcurl.so.4", {}, {"HUSHRING_SEAL": "curl"}, True),
        ("libcurl.so.4", {}, {"HUSHRING_SEAL": "other, /usr/lib/libcurl.so ,"}, True),
        ("libcurl.so.4", {}, {"HUSHRING_SEAL": "libcur"}, False),
        (TORCH, {}, {"HUSHRING_NO_SEAL": "Torch"}, False),
        (TORCH, {}, {"HUSHRING_NO_SEAL": "nccl"}, True),
        ("libtrainer.so", {"with_nccl": True, "jumps": False}, {"HUSHRING_NO_SEAL": "libtrainer"}, False),
    ],
)
def test_a_socket_is_covered_by_the_library_that_calls(name, options, variables, sealed):
    assert run(expect, name, options, sealed, **variables) == ""


def test_a_library_that_binds_deeply_is_covered_too():
    if "sanitize" in os.environ.get("PYTEST_PLUGINS", ""):
        pytest.skip("the sanitizers refuse RTLD_DEEPBIND")
    run(expect, NCCL, {"mode": os.RTLD_DEEPBIND}, True)
    run(expect, "libtrainer.so", {"mode": os.RTLD_DEEPBIND, "with_nccl": True, "jumps": False}, True)


def widen_scope():
    def covers(library):
        return guard.hushring_guard_covers(library.handle.call_listen)

    early = Library(NCCL), Library("libprogram.so", with_nccl=True, jumps=False), Library(TORCH)
    guard = load_guard(0)
    assert not any(talk(each) or covers(each) for each in early)
    guard.hushring_guard_start(NCCL_ONLY)
    assert [talk(each) for each in early] == [covers(each) for each in early] == [True, True, False]
    guard.hushring_guard_start(EVERYTHING)
    guard.hushring_guard_start(NCCL_ONLY)
    assert all(talk(each) and covers(each) for each in (*early, Library("libtorch_python.so"), Library("libgloo.so")))


def test_loaded_late_it_covers_its_scope_in_objects_from_before_and_after():
    assert run(widen_scope, LD_PRELOAD=None) == ""


def talk_in_constructor():
    os.environ["GUARD_TEST_CONSTRUCTOR"] = "1"
    assert ctypes.c_int.in_dll(Library(NCCL).handle, "talkedInConstructor").value == 1
    assert "guard-core" in Path("/proc/self/maps").read_text()


def test_a_library_may_use_sockets_while_the_loader_holds_its_lock():
    run(talk_in_constructor)


def through_libuv():
    libuv, torch, other = Library("libuv.so.1", jumps=False), Library(TORCH), Library("libnode.so")
    for library in (torch, other):
        listener = socket.socket()
        assert library.handle.call_through(libuv.handle.check_listen, listener.fileno(), 1) == 0
        assert is_sealed(listener) == (library is torch)


def test_a_shared_libuv_is_covered_only_for_pytorch():
    run(through_libuv)


def exemptions(store, ras):
    nccl, torch = Library(NCCL), Library(TORCH)
    assert not talk(torch, listen_on="0.0.0.0", port=store)
    assert talk(torch, "127.0.0.2", port=store) and talk(torch) and talk(nccl, port=store)
    with nccl.listen(port=ras) as listener:
        assert not is_sealed(listener)
    with torch.listen("0.0.0.0", ras) as listener:
        assert is_sealed(listener)


def test_open_stores_and_the_port_of_ncclras_stay_in_clear():
    store, ras = free_port(), free_port()
    stores = f"[fd00::1]:1, 203.0.113.1:{ras}, 127.0.0.1:{store}"
    assert run(exemptions, store, ras, HUSHRING_OPEN_STORES=stores, NCCL_RAS_ADDR=f"localhost:{ras}") == ""


def add_addresses():
    """Gives loopback a network whose first address is the source, so that the others look like other nodes."""
    for words in (
        "address replace 198.51.100.1/32 dev lo",
        "route replace local 198.51.100.0/24 dev lo src 198.51.100.1",
    ):
        subprocess.run(["ip", *words.split()], check=True)


def zeromq():
    library = Library(ZMQ)
    assert not talk(library) and not talk(library, listen_on="0.0.0.0")
    assert talk(library, "198.51.100.1") and talk(library, "198.51.100.1", listen_on="0.0.0.0")


@needs_own_network
def test_zeromq_is_sealed_except_on_loopback():
    add_addresses()
    assert run(zeromq) == ""


def reach_nodes():
    before, after, elsewhere = (
        Library("libbefore.so", jumps=False),
        Library("libafter\x1b.so", jumps=False),
        Library("libweb.so", jumps=False),
    )
    for library, host in ((before, "198.51.100.2"), (elsewhere, "198.51.100.3"), (elsewhere, "198.51.100.1")):
        talk(library, host)
    print("now the job", flush=True)
    talk(Library(NCCL), "198.51.100.2")
    for library in (before, after, after):
        talk(library, "198.51.100.2")
    talk(Library("libmaster.so", jumps=False), "198.51.100.4")


@needs_own_network
def test_a_library_that_reaches_another_node_in_clear_is_named_once():
    add_addresses()
    first, *lines = run(reach_nodes, MASTER_ADDR="198.51.100.4").splitlines()
    assert first == "now the job"
    named = [
        re.match(r"hushring: warning: (\S+) has connected to (\S+), another node", line).groups() for line in lines
    ]
    assert named == [
        ("libbefore.so", "198.51.100.2"),
        ("libafter?.so", "198.51.100.2"),
        ("libmaster.so", "198.51.100.4"),
    ]


def reach_master_by_ucx(beside_mpi):
    if beside_mpi:
        ctypes.CDLL(TEST_LIB / "libother_mpi.so")
    talk(Library("libucs.so.0", jumps=False), "198.51.100.4")


@needs_own_network
def test_ucx_is_named_unless_only_hushring_can_be_using_it():
    add_addresses()
    for setting, beside_mpi, named in [
        ({}, False, True),
        ({"HUSHRING_TRANSPORT": "ucx"}, False, False),
        ({"HUSHRING_API_TRANSPORT": "ucx"}, False, False),
        ({"HUSHRING_TRANSPORT": "ucx"}, True, True),
    ]:
        output = run(reach_master_by_ucx, beside_mpi, MASTER_ADDR="198.51.100.4", **setting)
        assert ("libucs.so.0 has connected" in output) == named, (setting, beside_mpi)


def reach_master_and_vanish():
    talk(Library("libside.so", jumps=False), "198.51.100.4")
    os._exit(0)


@needs_own_network
def test_a_process_with_only_a_connection_in_clear_leaves_a_stats_file(tmp_path):
    add_addresses()
    run(reach_master_and_vanish, MASTER_ADDR="198.51.100.4", HUSHRING_STATS_FILE=tmp_path / "%p.json")
    assert [entry["what"] for entry in report(tmp_path)["in_clear"]] == ["libside.so"]


def be_a_rank(child):
    talk(Library(TORCH))
    if child:
        subprocess.run(child, check=True)


def test_a_ranks_child_is_no_rank_and_prints_no_summary(tmp_path):
    variables = {"RANK": 0, "WORLD_SIZE": 1, "HUSHRING_STATS_FILE": tmp_path / "%p.json", "HUSHRING_SUMMARY": None}
    output = run(be_a_rank, command_for(be_a_rank, None), **variables)
    [group] = report(tmp_path)["groups"]
    assert (group["engine"], group["ranks"], group["other_processes"]) == ("guard", [0], 1)
    assert len(summaries(output)) == 1


def load_and_serve(*names):
    for name in names:
        library = Library(name, jumps=False)
    talk(library)


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (
            ("libnvshmem_host.so.3", "nvshmem_transport_ibrc.so.3", "libnixl.so", "libnixl_build.so"),
            ["NVSHMEM", "NIXL"],
        ),
        (("libtorch_nvshmem.so", "libnvshmem_host.so.3"), []),
        (("libtorch_nvshmem.so", "libnvshmem_host.so.3", "nvshmem_bootstrap_uid.so.3"), ["NVSHMEM"]),
        (("engine.so", "other/store.so"), []),
        (("mooncake/engine.so", "libtransfer_engine.so"), ["Mooncake"]),
    ],
)
def test_libraries_with_their_own_networks_are_named_once_and_fail_the_report(tmp_path, names, said):
    output = run(load_and_serve, *names, HUSHRING_STATS_FILE=tmp_path / "%p.json")
    assert re.findall(r"warning: (\w+) is loaded", output) == said
    assert bool(said) == any(tmp_path.glob("*.json"))
    if said:
        assert sorted(entry["what"] for entry in report(tmp_path)["in_clear"]) == sorted(said)


def change_network():
    library = Library(NCCL)
    os.environ["NCCL_NET"] = "Socket"
    with failing(errno.EACCES):
        library.listen()
    with failing(errno.EACCES):
        library.connect(1)
    ctypes.CDLL(None).hushring_guard_variables_answered()
    assert talk(library)


def test_nccl_is_stopped_if_it_would_see_another_network():
    assert run(change_network).count('would send in clear with NCCL_NET="Socket"') == 1


def without_core():
    with failing(errno.EACCES):
        Library(TORCH).listen()


def test_without_its_core_the_guard_refuses(tmp_path):
    assert "cannot load its core" in run(without_core, LD_PRELOAD=shutil.copy(GUARD, tmp_path))
    (link := tmp_path / "link.so").symlink_to(GUARD)
    run(expect, TORCH, {}, True, LD_PRELOAD=link)


def test_the_preloaded_library_needs_only_libc_and_is_silent_in_a_shell():
    needed = re.findall(r"NEEDED.*\[(.*)]", subprocess.check_output(["readelf", "-d", GUARD], text=True))
    assert needed and all(re.match(r"(libc|libdl|libpthread)\.so|ld-linux", name) for name in needed)
    shell = subprocess.run(["sh", "-c", "echo a | cat; exit 3"], env=guarded(HUSHRING_KEY=None), capture_output=True)
    assert (shell.returncode, shell.stdout, shell.stderr) == (3, b"a\n", b"")
