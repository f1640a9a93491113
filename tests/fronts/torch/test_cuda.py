"""DDP on CUDA tensors, on two nodes that are both this machine: `make test-torch`."""

import json
import os
import subprocess
from pathlib import Path

BUILD, DEPS = Path(os.environ["BUILD_DIR"]), Path(__file__).parents[2] / ".deps"
RUN = [BUILD / "bin/hushring", "run", "--"]
GRADIENT_BYTES = 3 * 2 * 4096 * 4  # of all the steps of cuda_rank.py
TIME_LIMIT = 900  # seconds
SETTINGS = {
    "HUSHRING_ENGINE": "device",
    "NCCL_DEBUG": "INFO",
    "NCCL_PROTO": "Simple",  # under LL, NCCL sends from host memory
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "LD_PRELOAD": str(DEPS / "nccl/lib/libnccl.so.2"),  # the release that the other tests cover
}


def train(*arguments, launcher=(), **variables):
    """Returns each rank's counters."""
    script = [DEPS / "torch-cuda/bin/python", Path(__file__).with_name("cuda_rank.py"), *arguments]
    processes = []
    for rank in range(2):
        own = {"RANK": str(rank), "NCCL_HOSTID": f"node{rank}", "HUSHRING_STATS_FILE": f"stats{rank}"}
        with open(f"log{rank}", "wb") as log:
            command = [*launcher, BUILD / "tests/bin/on-gpu", "--", *script]
            processes.append(
                subprocess.Popen(command, env=os.environ | SETTINGS | own | variables, stdout=log, stderr=log)
            )
    try:
        statuses = [process.wait(TIME_LIMIT) for process in processes]
    finally:
        for process in processes:
            process.kill()
        logs = [Path(f"log{rank}").read_text(errors="replace") for rank in range(2)]
        print(*(line for log in logs for line in log.splitlines() if "NCCL INFO" not in line), sep="\n")
    assert statuses == [0, 0] and all("trained" in log for log in logs)
    assert all(("Using network hushring" in log) == ("nccl" in arguments[0] or "subgroup" in arguments) for log in logs)
    return [json.loads(Path(f"stats{rank}").read_text()) for rank in range(2)]


def test_an_unmodified_script_is_sealed_on_the_device():
    for counters in train("nccl", launcher=RUN):
        assert counters["engine"] == "device" and counters["sealed_bytes_device"] >= GRADIENT_BYTES


def test_an_unmodified_script_is_masked():
    for counters in train("nccl", launcher=RUN, HUSHRING_ALLREDUCE="hear"):
        assert counters["engine"] == "device" and counters["masked_bytes"] >= GRADIENT_BYTES
        assert counters["collnet_allreduces"] >= 3


def test_the_mixed_backend_needs_no_launcher():
    for counters in train("cpu:hushring,cuda:nccl", GLOO_SOCKET_IFNAME="absent"):
        assert counters["sealed_bytes_device"] >= GRADIENT_BYTES and counters["collectives"] > 0


def test_an_nccl_group_beside_the_backend_is_sealed():
    for counters in train("hushring", "subgroup"):
        assert counters["sealed_bytes_device"] >= GRADIENT_BYTES and counters["escort_launches"] > 0


def test_training_on_another_stream_waits_for_a_callbacks_kernels():
    for counters in train("hushring", "callback"):
        assert counters["sealed_bytes_device"] >= GRADIENT_BYTES


def test_the_backend_takes_cuda_tensors():
    for counters in train("hushring"):
        assert counters["sealed_bytes_device"] >= GRADIENT_BYTES


def test_the_hook_masks_cuda_gradients():
    for counters in train("hushring", "hook", HUSHRING_ALLREDUCE="hear"):
        assert counters["masked_bytes"] >= GRADIENT_BYTES
