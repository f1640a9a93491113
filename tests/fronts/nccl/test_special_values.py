"""NaN, infinities, signed zeros and the ends of the range: CollNet must give what NCCL's own kernels give."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.nccl_job import BASE
from harness.paths import BUILD
from harness.paths import HUSHRING
from harness.nccl_job import TIME_LIMIT

CALLS = 4 * 5


def compare(folder, nodes):
    """With two ranks there is one order of operations, so all bits must agree but a NaN's. Gives their counters."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "HUSHRING_"))}
    linked = subprocess.check_output(["ldd", BUILD / "tests/bin/nccl_rank"], text=True).split()
    inherited["NCCL_LIBRARY"] = next(word for word in linked if "/libnccl.so" in word)
    command = [HUSHRING, "run", "--collnet", "--", BUILD / "tests/bin/on-gpu", "--", sys.executable, "-B"]
    command += [Path(__file__).with_name("special_values.py"), folder]
    processes = []
    try:
        for rank, node in enumerate(nodes):
            own = {"NCCL_HOSTID": f"node{rank}", "HUSHRING_STATS_FILE": str(folder / f"stats{rank}")}
            variables = inherited | BASE | {"NCCL_DEBUG": "WARN"} | own | node
            processes.append(subprocess.Popen([*command, str(rank), "2"], env=variables))
        assert [process.wait(TIME_LIMIT) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    counters = [json.loads((folder / f"stats{rank}").read_text()) for rank in range(2)]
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
