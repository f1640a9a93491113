"""DDP on CUDA tensors, on two nodes that are both this machine: `make test-torch`."""

import re
from pathlib import Path

from harness.nccl_job import RUN, run_commands
from harness.paths import ON_GPU, ROOT

DEPS = ROOT / ".deps"
GRADIENT_BYTES = 3 * 2 * 4096 * 4  # of all the steps of cuda_rank.py
TIME_LIMIT = 900  # seconds
SETTINGS = {
    "HUSHRING_KEY_FILE": "job.key",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_PROTO": "Simple",  # under LL, NCCL sends from host memory
    "LD_PRELOAD": str(DEPS / "nccl/lib/libnccl.so.2"),  # the release that the other tests cover
}


def run(script, last_words, *arguments, launcher=(), **variables):
    words = [DEPS / "torch-cuda/bin/python", Path(__file__).with_name(script), *arguments]
    command, variables = [*launcher, ON_GPU, "--", *words], SETTINGS | variables
    commands = {rank: (command, {"RANK": rank, "NCCL_HOSTID": f"node{rank}"} | variables) for rank in range(2)}
    ranks = run_commands(Path.cwd(), commands, TIME_LIMIT)
    assert all(rank.status == 0 and last_words in rank.log for rank in ranks)
    return ranks


def train(*arguments, **options):
    """Returns each rank's counters."""
    ranks = run("cuda_rank.py", "trained", *arguments, **options)
    through_nccl = "nccl" in arguments[0] or "subgroup" in arguments
    assert all(("Using network hushring" in rank.log) == through_nccl for rank in ranks)
    stats = [rank.stats() for rank in ranks]
    for counters in stats:
        moved = counters["sealed_bytes_device"] + counters["opened_bytes_device"] + counters["masked_bytes"]
        assert counters["helper_bytes"] < moved / 100
    return stats


def test_an_unmodified_script_is_sealed_on_the_device():
    for counters in train("nccl", launcher=RUN):
        assert counters["engine"] == "device" and counters["sealed_bytes_device"] >= GRADIENT_BYTES


def test_one_hardware_queue_keeps_the_kernels():
    for counters in train("nccl", launcher=RUN, CUDA_DEVICE_MAX_CONNECTIONS="1"):
        assert counters["engine"] == "device" and counters["escort_launches"] > 0


def test_an_unmodified_script_is_masked():
    for counters in train("nccl", launcher=RUN, HUSHRING_ALLREDUCE="hear"):
        assert counters["engine"] == "device" and counters["masked_bytes"] >= GRADIENT_BYTES
        assert counters["collnet_allreduces"] >= 3


def test_the_mixed_backend_needs_no_launcher():
    for counters in train("cpu:hushring,cuda:nccl", GLOO_SOCKET_IFNAME="absent"):
        assert counters["sealed_bytes_device"] >= GRADIENT_BYTES and counters["collectives"] > 0


def test_cuda_tensors_behave_as_under_nccl():
    def observe(backend, launcher=()):
        Path("store").unlink(missing_ok=True)
        ranks = run("like_nccl_rank.py", "checked", backend, launcher=launcher)
        assert all("Using network hushring" in rank.log and "Using network Socket" not in rank.log for rank in ranks)
        return [re.search(r"observed: [1-9].*", rank.log)[0] for rank in ranks]

    assert observe("cpu:hushring,cuda:nccl") == observe("nccl", RUN)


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
