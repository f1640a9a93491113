"""`hushring doctor`, alone, and with a peer on loopback or in a namespace."""

import json
import os
import re
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import transports
from harness.environment import scrubbed
from harness.namespaces import Cluster, require_namespaces
from harness.paths import BUILD, HUSHRING, ON_GPU, TEST_LIB
from harness.processes import free_address, side_by_side

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "HUSHRING_POOL_BYTES": "16M"} | transports.UCX_LOOPBACK
# These spare most tests UCX's start, and make them alike on machines with a GPU.
PLAIN = {"HUSHRING_TRANSPORT": "tcp", "CUDA_VISIBLE_DEVICES": "-1", "NCCL_CONF_FILE": "nccl.conf"}


class Report:
    def __init__(self, result):
        print(result.stdout, result.stderr)
        report = json.loads(result.stdout)
        self.findings, self.ok = report["findings"], report["ok"]
        assert report["version"] == 1
        assert result.returncode == (0 if self.ok else 1)
        assert self.ok == all(each["status"] != "failure" for each in self.findings)
        assert all(each["fix"] for each in self.findings if each["status"] in ("warning", "failure"))

    def says(self, check, status, text):
        return any(
            (each["check"], each["status"]) == (check, status) and text in each["detail"] for each in self.findings
        )


@pytest.fixture
def doctor(hushring, key):
    def call(*arguments, nccl=TEST_LIB / "libversioned_nccl.so", softgpu=None, **keywords):
        words = ["doctor", "--json", *(["--nccl", nccl] if nccl else []), *arguments]
        keywords = LOOPBACK | PLAIN | {"HUSHRING_KEY_FILE": key} | keywords
        if softgpu is not None:
            words = [*softgpu, "--", HUSHRING, *words]
            keywords |= {"program": ON_GPU, "ON_GPU": "softgpu", "CUDA_VISIBLE_DEVICES": "0,1"}
        return Report(hushring(*words, **keywords))

    return call


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def pair(doctor, address):
    """Two doctors, the second with the keywords."""

    def call(both=None, **keywords):
        with ThreadPoolExecutor() as pool:
            listener = pool.submit(doctor, "--listen", address, **(both or {}))
            connector = doctor("--connect", address, **(both or {}) | keywords)
            return listener.result(), connector

    return call


def test_a_node_with_no_gpu_is_healthy(doctor, hushring):
    fingerprint = hushring("keygen", 'other "key"').stderr.split()[-1]
    report = doctor(HUSHRING_KEY_FILE='other "key"', HUSHRING_TRANSPORT="auto")
    assert report.ok
    assert report.says("key", "ok", f'fingerprint {fingerprint}, from other "key"')
    assert report.says("plugin", "ok", str(BUILD / "lib/libnccl-net-hushring.so"))
    assert report.says("network", "ok", "transport tcp (lo=127.0.0.1")
    assert report.says("network", "warning", "reaches no other machine")
    assert report.says("engine", "note", "no usable GPU")
    assert report.says("ucx", "ok", "UCX 1.") == transports.built_with_ucx()


def test_the_text_gives_each_fix_and_a_verdict(hushring):
    missing = hushring("doctor", **LOOPBACK, **PLAIN)
    assert missing.returncode == 1
    assert re.search(r"^failure +key +no key.*\n +fix: set HUSHRING_KEY_FILE", missing.stdout, re.M)
    assert "would fail or send in clear" in missing.stdout


def test_the_guard_and_what_it_leaves_out(doctor):
    assert [each["status"] for each in doctor().findings if each["check"] in ("guard", "nvlink")] == ["ok", "ok"]
    assert doctor(HUSHRING_GUARD="off").says("guard", "warning", "stay in clear")
    rack = {"LD_LIBRARY_PATH": TEST_LIB / "rack", "TEST_NVLINK_CLUSTER": 1}
    report = doctor(TEST_NCCL_VERSION=22803, NCCL_ENV_PLUGIN="site", HUSHRING_NO_SEAL="zmq", **rack)
    assert report.ok and report.says("guard", "warning", "leaves zmq in clear")
    assert report.says("guard", "note", "NCCL 2.28.3 does not load libnccl-env.so")
    assert report.says("guard", "note", "NCCL_ENV_PLUGIN=site")
    assert report.says("nvlink", "note", "HUSHRING_NVLINK=trusted")


def test_bypasses_are_open_only_outside_hushring_run(doctor, job_environment, key):
    report = doctor(NCCL_NET="Socket", NCCL_NET_PLUGIN="ofi", HUSHRING_TRANSPORT="auto")
    assert report.ok
    assert report.says("bypasses", "note", "overriding NCCL_NET=Socket")
    assert report.says("bypasses", "note", " NCCL_MNNVL_ENABLE")
    assert report.says("plugin", "warning", "HUSHRING_TRANSPORT=plugin:ofi")
    variables = {name: value for name, value in job_environment(HUSHRING_KEY_FILE=key)[0].items() if "NCCL_" in name}
    assert [each["status"] for each in doctor(**variables).findings if each["check"] == "bypasses"] == ["ok"]


@pytest.mark.parametrize(
    ("variables", "check", "status", "text"),
    [
        ({"HUSHRING_KEY_FILE": "absent"}, "key", "failure", "cannot open the key file absent"),
        ({"HUSHRING_CIPHER": "none"}, "settings", "failure", "HUSHRING_CIPHER"),
        ({"HUSHRING_PROFILE": "absent"}, "settings", "failure", "absent"),
        ({"HUSHRING_ENGIN": "host"}, "settings", "warning", "HUSHRING_ENGIN"),
        ({"HUSHRING_ENGINE": "device"}, "engine", "failure", "no usable GPU"),
        ({"HUSHRING_ENGINE": "host"}, "engine", "ok", "HUSHRING_ENGINE=host"),
        ({"NCCL_SOCKET_IFNAME": "=absent0"}, "network", "failure", "absent0"),
        ({"HUSHRING_TRANSPORT": "plugin:./absent.so"}, "settings", "failure", "absent.so"),
        ({"HUSHRING_TRANSPORT": "ucx:libm.so.6"}, "network", "failure", "UCX"),
        ({"HUSHRING_STATS_FILE": "absent/stats.json"}, "settings", "failure", "HUSHRING_STATS_FILE"),
        ({"LIBGCRYPT_FORCE_FIPS_MODE": 1}, "network", "failure", "FIPS mode"),
        ({"NCCL_PROTO": "LL128"}, "bypasses", "warning", "LL128"),
        ({"HUSHRING_ALLREDUCE": "hear", "HUSHRING_VERIFY": "off"}, "hear", "warning", "unnoticed"),
        ({"HUSHRING_ALLREDUCE": "hear", "HUSHRING_INNER_COLLNET": "./absent.so"}, "settings", "failure", "absent.so"),
        ({"TEST_NCCL_VERSION": 2708}, "nccl", "failure", "NCCL 2.7.8 "),
        ({"TEST_NCCL_VERSION": 21701}, "nccl", "failure", "too old"),
        ({"TEST_NCCL_VERSION": 21805}, "nccl", "ok", "ABI v6"),
        ({"TEST_NCCL_VERSION": 22304}, "nccl", "ok", "ABI v8"),
        ({"TEST_NCCL_VERSION": 22707}, "nccl", "ok", "ABI v10"),
        ({"TEST_NCCL_VERSION": 22907}, "nccl", "ok", "ABI v11"),
        ({"TEST_NCCL_VERSION": 29900}, "nccl", "warning", "newer than any"),
        ({"nccl": "absent.so"}, "nccl", "failure", "cannot load NCCL"),
        ({"nccl": "libm.so.6"}, "nccl", "failure", "is not NCCL"),
    ],
)
def test_only_what_stops_a_job_is_a_failure(doctor, variables, check, status, text):
    report = doctor(**variables)
    assert report.says(check, status, text)
    assert report.ok == (status != "failure")


def test_files_and_ports_of_this_node(doctor, key, tmp_path):
    key.chmod(0o644)
    Path("nccl.conf").write_text("# NCCL_PROTO=LL\nNCCL_PROTO=LL128\nNCCL_SOCKET_IFNAME==absent0\n")
    report = doctor()
    assert report.ok
    assert report.says("key", "warning", "chmod 600")
    assert report.says("bypasses", "warning", "LL128")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert doctor(HUSHRING_PORTS=taken.getsockname()[1]).says("network", "failure", "HUSHRING_PORTS")
    alone = shutil.copy(HUSHRING, tmp_path)
    assert doctor(program=alone).says("plugin", "failure", "cannot find the plugin")


def test_it_finds_the_real_nccl_that_python_would_load(doctor, tmp_path):
    real = Path(re.search(r"^NCCL_LIBRARY:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)[1])
    header = (real.parents[1] / "include/nccl.h").read_text()
    release = ".".join(re.search(rf"define NCCL_{part} (\d+)", header)[1] for part in ("MAJOR", "MINOR", "PATCH"))
    (tmp_path / "nvidia/nccl").mkdir(parents=True)
    (tmp_path / "nvidia/nccl/lib").symlink_to(real.parent)
    report = doctor(nccl=None, PYTHONPATH=tmp_path, PATH=Path(sys.base_prefix, "bin"))
    assert report.says("nccl", "ok", f"NCCL {release} in {tmp_path}/nvidia/nccl/lib/libnccl.so.2, net ABI v")


def test_the_aggregator_must_accept_a_handshake_with_a_key_of_its_own(doctor, hushring, key, address, processes):
    hear = {"HUSHRING_ALLREDUCE": "hear", "HUSHRING_AGGREGATOR": address}
    brief = hear | {"HUSHRING_TIMEOUT": 1}
    assert doctor(**brief).says("hear", "failure", f"cannot reach {address}")
    assert doctor(**hear, HUSHRING_AGGREGATOR_KEY_FILE=key).says("hear", "failure", "the job's key")
    with socket.create_server(("127.0.0.1", int(address.split(":")[1]))):
        assert doctor(**brief).says("hear", "failure", "no answer")
    hushring("keygen", "aggregator.key")
    keyed = {"HUSHRING_AGGREGATOR_KEY_FILE": "aggregator.key"}
    processes.start([HUSHRING, "aggregate", "--listen", address], scrubbed(keyed))
    assert doctor(**hear, **keyed).says("hear", "ok", "accepts the handshake")
    assert doctor(**hear).says("hear", "failure", "its key is not that of HUSHRING_AGGREGATOR_KEY_FILE")


def test_another_release_of_ipsec_mb_gives_way_to_libgcrypt(doctor):
    if "HUSHRING_HAVE_IPSEC_MB" not in (BUILD / "build.ninja").read_text():
        pytest.skip("the build found no ipsec-mb")
    report = doctor(LD_PRELOAD=TEST_LIB / "liblater_ipsec_mb.so", HUSHRING_ENGINE="host")
    assert report.says("network", "ok", "a handshake with itself passes")
    assert report.says("engine", "ok", "host, with libgcrypt")
    assert any("ipsec-mb 1.99.0 is loaded" in each["detail"] for each in report.findings)


def test_each_gpu_gets_the_plugins_decision_and_the_self_test(doctor):
    report = doctor(softgpu=["--gpus", "2"])
    for gpu in range(2):
        assert report.says("engine", "ok", f"GPU {gpu}: device: the self-test and the copy helper's proof passed")
        assert report.says("kernels", "ok", f"GPU {gpu} ")
    assert report.says("plugin", "ok", "lib/hushring-copy-helper")
    old = doctor(softgpu=[], TEST_NCCL_VERSION=22707)
    assert old.ok
    assert old.says("engine", "note", "needs NCCL 2.28")
    assert old.says("kernels", "ok", "passes the self-test")
    small = doctor(softgpu=["--shared-kib", "48"], HUSHRING_ENGINE="device")
    assert small.says("engine", "failure", "48 KiB of shared memory")


@pytest.mark.parametrize("transport, ways", [("verbs", ["dmabuf"]), ("verbs", ["refused"]), ("plugin", ["refused"])])
def test_the_nics_try_a_gpus_memory(doctor, transport, ways):
    variables = transports.variables(transport) | transports.gpu_direct(ways) | {"HUSHRING_POOL_BYTES": "32M"}
    report = doctor(softgpu=[], **variables)
    assert report.ok and report.says("staging", "ok", "GPU 0 offers 16 MiB of its memory to ")
    assert report.says("staging", "warning", "staging in host memory") == (ways == ["refused"])


@pytest.mark.parametrize("transport", ["tcp", "ucx"])
def test_peers_with_one_key_pass_sealed_messages(pair, transport):
    transports.require(transport)
    for report in pair(
        {"HUSHRING_TRANSPORT": transport, "HUSHRING_JOB": "a"}, TEST_NCCL_VERSION=22907, HUSHRING_JOB="b"
    ):
        assert report.ok
        assert report.says("peer", "ok", "sealed messages pass both ways")
        assert report.says("peer", "warning", "NCCL's release is")


# Two nodes share eth0, and each has this second interface.
SECOND_NICS = {
    "linked": ("eth1 10.1.0.{n}/24 second", None),
    "bridge": ("eth1 10.244.{n}.1/24", "eth1 at 10.244."),
    "same address": ("eth1 172.17.0.1/16", "eth1 at 172.17.0.1"),
}


@pytest.mark.parametrize(("second", "unreachable"), SECOND_NICS.values(), ids=SECOND_NICS)
def test_peers_try_every_interface(hushring, key, tmp_path, second, unreachable):
    require_namespaces()
    variables = PLAIN | {"HUSHRING_KEY_FILE": key, "HUSHRING_TIMEOUT": 3, "NCCL_SOCKET_IFNAME": "eth"}
    variables["NCCL_CONF_FILE"] = os.devnull  # a command in a namespace starts in the root folder
    command = [HUSHRING, "doctor", "--json", "--nccl", TEST_LIB / "libversioned_nccl.so"]

    def run(node):
        program, *words = cluster.within(node)
        return hushring(
            *words, *command, ("--listen", "--connect")[node], "10.0.0.1:29500", program=program, **variables
        )

    with Cluster(tmp_path, 2, "eth0 10.0.0.{n}/24 lan", second) as cluster:
        results = side_by_side(run, range(2))
    for report in map(Report, results):
        failures = [each["detail"] for each in report.findings if each["status"] == "failure"]
        assert len(failures) == (2 if unreachable else 0) and all(unreachable in each for each in failures)
        assert report.says("peer", "ok", "on every NIC") == (not unreachable)


def test_both_peers_name_what_differs(pair, hushring, key):
    fingerprint = hushring("keygen", "other.key").stderr.split()[-1]
    first, second = pair(HUSHRING_KEY_FILE="other.key", HUSHRING_CIPHER="aes256-gcm")
    assert first.says("peer", "failure", f"here and {fingerprint} at the peer")
    assert second.says("peer", "failure", f"fingerprint is {fingerprint} here")
    assert first.says("peer", "failure", "HUSHRING_CIPHER is aes128-gcm here and aes256-gcm at the peer")
    assert key.read_text().strip() not in json.dumps(first.findings + second.findings)


@pytest.mark.parametrize("fault", [{"HUSHRING_KEY_FILE": "absent"}, {"HUSHRING_CIPHER": "none"}])
def test_a_sick_peer_still_comes_to_say_so(pair, fault):
    first, second = pair(**fault)
    assert first.says("peer", "failure", "the peer's own checks fail")
    assert not second.ok


def test_an_absent_peer_is_a_failure(doctor, hushring, address):
    assert doctor("--connect", address, HUSHRING_TIMEOUT=0.2).says("peer", "failure", f"cannot reach {address}")
    assert doctor("--listen", address, HUSHRING_TIMEOUT=0.2).says("peer", "failure", "only 1 of 2")
    assert doctor("--connect", "nonsense").says("peer", "failure", "is not HOST:PORT")
    assert hushring("doctor", "--connect", "").returncode == 2
