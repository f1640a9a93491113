"""The plugin chooses the interfaces and addresses that real NCCL chooses for its own sockets."""

import random
import re
import subprocess
import sys

from harness.environment import FULL, REAL_NCCL, environment
from harness.namespaces import Cluster
from harness.node import COMM_ID
from harness.paths import ON_GPU
from harness.processes import side_by_side

HOST = (
    "usb0 169.254.3.1/24",
    "docker0 172.17.0.1/16",
    "eth6 fd06::1/64",
    "eth0 10.0.0.1/24,10.0.7.1/24,fd00::1/64,fe80::1/64",
    "eth01 10.0.1.1/24",
    "veth0 fe80::2/64",
    "virbr0 192.168.122.1/24",
)
# NCCL logs its choice while it makes a communicator, before it looks for the other rank.
PROGRAM = """
import ctypes, os
class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)
nccl = ctypes.CDLL(os.environ["LIBNCCL"])
if nccl.ncclGetUniqueId(ctypes.byref(unique := Id())) == 0:
    nccl.ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), 2, unique, 1)
"""
CASES = [
    {},
    {"NCCL_SOCKET_IFNAME": "e", "NCCL_SOCKET_FAMILY": "IPv6", "NCCL_COMM_ID": "10.0.7.9:29400"},
    {"NCCL_SOCKET_IFNAME": "eth6,,:1,lo:5, usb", "NCCL_SOCKET_FAMILY": "af_inet"},
    {"NCCL_SOCKET_IFNAME": "^=eth0,veth", "NCCL_SOCKET_FAMILY": "AF_INET6"},
    {"NCCL_SOCKET_FAMILY": "AF_INET", "NCCL_COMM_ID": "[fd06::9]:29400"},
    {"NCCL_SOCKET_IFNAME": "", "file": "NCCL_SOCKET_IFNAME=usb0\nNCCL_COMM_ID=head:29400\r\nNCCL_COMM_ID=10.0.0.9:1\n"},
]


def random_case(seed):
    dice = random.Random(seed)
    items = dice.choices(["eth", "eth0", "eth0:1", "lo", "docker", "v", "", " eth6", "usb0 ", "^eth", ":"], k=3)
    case = {
        "NCCL_SOCKET_IFNAME": dice.choice(["", "", "^", "=", "^=", "=^"]) + ",".join(items[: dice.randint(0, 3)]),
        "NCCL_SOCKET_FAMILY": dice.choice(["AF_INET", "AF_INET6", "AF_INET6 ", "ipv4"]),
        "NCCL_COMM_ID": dice.choice(["172.17.9.9:1", "head:1", "[fd00::9]:1", "[fe80::9%veth0]:1", "127.0.0.1:1"]),
    }
    return {name: value for name, value in case.items() if dice.random() < 0.6}


def nccls_choice(cluster, variables):
    own = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"} | REAL_NCCL
    variables = environment(**{"NCCL_SOCKET_IFNAME": None, "NCCL_DEBUG": "INFO"} | own | variables)
    command = [*cluster.within(0), ON_GPU, "--", "timeout", "200", sys.executable, "-uc", PROGRAM]
    log = ""
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            log += line
            if "NET/Socket : Using" in line:
                process.terminate()
                return re.findall(r"\](\S+?):([^<%\s]+)", line.partition("Using")[2])
    assert re.search("no (socket )?interface found", log), log
    return []


def test_it_is_nccls(tmp_path):
    def compare(case):
        cluster, number, variables = case
        if "file" in variables:
            variables["NCCL_CONF_FILE"] = cluster.folder / f"nccl{number}.conf"
            variables["NCCL_CONF_FILE"].write_text(variables.pop("file"))
        node = cluster.start(0, COMM_ID, **variables)
        ours = re.findall(r"(\w+)=([\w.:]+)", "".join(re.findall(r"transport tcp \((.*?)\)", node.log())))
        expected = nccls_choice(cluster, variables)
        assert ours == expected or (ours, expected) == ([("lo", "::1")], []), variables
        node.kill()

    with Cluster(tmp_path, 1, *HOST) as plain, Cluster(tmp_path, 1, *HOST, "ib0 10.9.0.1/24") as infiniband:
        plain.name(0, "10.0.1.9 head")
        cases = [(plain, each) for each in CASES + [random_case(seed) for seed in range(60 * FULL)]]
        cases.append((infiniband, {"NCCL_COMM_ID": "10.0.0.9:29400"}))
        side_by_side(compare, [(cluster, number, each) for number, (cluster, each) in enumerate(cases)], 2)
