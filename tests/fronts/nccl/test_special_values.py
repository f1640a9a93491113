"""NaN, infinities, signed zeros and the ends of the range: CollNet must give what NCCL's own kernels give."""

import json
import subprocess
import sys
from pathlib import Path

from harness.nccl_job import run_commands
from harness.paths import HUSHRING, ON_GPU, TEST_BIN

CALLS = 4 * 5


def compare(folder, nodes):
    """With two ranks there is one order of operations, so all bits must agree but a NaN's. Gives their counters."""
    linked = subprocess.check_output(["ldd", TEST_BIN / "nccl_rank"], text=True).split()
    shared = {"NCCL_LIBRARY": next(word for word in linked if "/libnccl.so" in word), "NCCL_DEBUG": "WARN"}
    command = [HUSHRING, "run", "--collnet", "--", ON_GPU, "--", sys.executable, "-B"]
    command += [Path(__file__).with_name("special_values.py"), folder]
    commands = {n: ([*command, n, 2], shared | {"NCCL_HOSTID": f"node{n}"} | node) for n, node in enumerate(nodes)}
    ranks = run_commands(folder, commands)
    assert [rank.status for rank in ranks] == [0, 0]
    counters = [rank.stats() for rank in ranks]
    for rank, node in enumerate(nodes):
        results = json.loads((folder / f"results{rank}").read_text())
        assert len(results["ring"]) == counters[rank]["collnet_allreduces"] == CALLS
        assert counters[rank]["engine"] == node["HUSHRING_ENGINE"]
        for call, wanted in results["ring"].items():
            assert results["collnetchain"][call] == wanted, call
    return counters


def test_special_values_sealed(tmp_path, device, host):
    assert all(counters["masked_bytes"] == 0 for counters in compare(tmp_path, [device, host]))


def test_special_values_masked(tmp_path, device, host):
    nodes = [node | {"HUSHRING_ALLREDUCE": "hear"} for node in (device, host)]
    assert all(counters["mask_fallbacks"] == 4 * 3 for counters in compare(tmp_path, nodes))
