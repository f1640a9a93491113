"""Real NCCL with default settings: CUDA calls, the size of workers, a site's profiler, and all work by the CPU."""

import json
import re
from collections import Counter

import pytest

from harness import hazard_job
from harness.nccl_job import BY_HAND, COLLECTIVES, RUN, run
from harness.paths import TEST_LIB

SOCKETS = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
COLL, P2P, PROXY_OP, PROXY_STEP, KERNEL_CHANNEL = 2, 4, 8, 16, 64


@pytest.fixture
def keyed(key):
    return {"HUSHRING_KEY_FILE": str(key), "HUSHRING_POOL_BYTES": "32M"}


def traced(variables):
    """Of each rank: the fewest calls from one of NCCL's launches to the next, and those of NCCL's progress thread."""
    outcome = hazard_job.run("back_to_back", {"ON_GPU": "softgpu", "NCCL_PROTO": "Simple"} | variables, ["--trace"])
    assert outcome.status == 0
    threads = re.findall(r":(\d+):(\d+) \[\d+\] NCCL INFO \[Proxy Progress\]", outcome.log)
    assert len(threads) == 2
    for process, progress in threads:
        calls = re.findall(rf"softgpu\[{process}\]: thread (\d+): (\w+)", outcome.log)
        between = " ".join(name for thread, name in calls if thread == process).split("cuLaunchKernelEx")[1:-1]
        assert len(between) > 8
        yield min(len(each.split()) for each in between), [name for thread, name in calls if thread == progress]


def test_a_collective_takes_four_cuda_calls_and_a_transfer_none():
    for (ours, on_our_proxy), (stock, on_stock_proxy) in zip(traced({}), traced(SOCKETS), strict=True):
        assert 0 < ours - stock <= 4
        assert on_our_proxy == on_stock_proxy


def test_workers_are_sized_by_the_launch_and_the_link(tmp_path, keyed):
    steps = ["create", "allreduce:64", "floats:200000", "sendrecv:40000", "allreduce:400000", "destroy"]
    nodes = []
    for rate in (50, 1.25):
        profile = tmp_path / f"{rate}.json"
        profile.write_text(json.dumps({"version": 1, "link": {"latency_us": 10, "gb_per_s": rate}}))
        nodes.append(keyed | hazard_job.NO_WORKER | {"WORKERS": "print", "HUSHRING_PROFILE": profile})
    sizes = [re.findall(r"a worker of (\d+) blocks", rank.log) for rank in run(tmp_path, nodes, steps)]
    assert sizes == [["1", "3", "1", "4"], ["1"] * 4]  # at most a quarter of 16 multiprocessors


@pytest.mark.parametrize("protocol", ["Simple", "LL", "LL128"])
def test_every_collective_is_exact_with_no_worker(tmp_path, keyed, protocol):
    node = keyed | hazard_job.NO_WORKER | {"NCCL_PROTO": protocol}
    # Without NCCL's marks, the plugin cannot tell which buffers are polled.
    nodes = [node, node | {"NCCL_NET_OPTIONAL_RECV_COMPLETION": "0"}]
    for rank in run(tmp_path, nodes, ["create", *(f"{name}:40004" for name in COLLECTIVES), "destroy"]):
        counters = rank.stats()
        assert counters["helper_bytes"] == counters["sealed_bytes_device"] + counters["opened_bytes_device"] > 0


def test_hear_is_exact_with_no_worker_beside_ranks_that_have_one(tmp_path, keyed):
    node = keyed | {"HUSHRING_ALLREDUCE": "hear"}
    steps = ["create", "floats:20004", "bfloats:20004", "register", "ints:20004", "destroy"]
    counters = run(tmp_path, [node | hazard_job.NO_WORKER, node, node], steps)[0].stats()
    assert counters["helper_bytes"] >= 2 * counters["masked_bytes"] >= 6 * 20_004


def profiled(folder, node, launcher):
    folder.mkdir()
    steps = ["create", "allreduce:4000", "sendrecv:1001", "allgather:4000", "destroy"]
    ranks = run(folder, [node | {"NCCL_PROTO": "Simple"}] * 2, steps, launcher=launcher)
    return ranks, [Counter(re.findall(r"site: (.*)", rank.log)) for rank in ranks]


# Inspector asks for collectives and their kernels' channels.
@pytest.mark.parametrize(
    "version, mask, launcher",
    [(6, 0x7FFF & ~0xA0, RUN), (5, COLL | KERNEL_CHANNEL, ()), (4, P2P | PROXY_STEP, RUN)],
    ids=["6", "5", "4"],
)
def test_a_sites_profiler_gets_the_events_that_it_gets_without_us(tmp_path, keyed, version, mask, launcher):
    site = {"NCCL_PROFILER_PLUGIN": TEST_LIB / f"libsite_profiler{version}.so", "SITE_MASK": mask}
    _, alone = profiled(tmp_path / "alone", site | SOCKETS, ())
    ranks, forwarded = profiled(tmp_path / "ours", keyed | site | ({} if launcher else BY_HAND), launcher)
    for rank, ours, theirs in zip(ranks, forwarded, alone, strict=True):
        assert rank.stats()["engine"] == "device" and rank.stats()["escort_launches"] == 3
        assert not rank.lines("NCCL WARN")
        assert set(ours) == set(theirs) and len(ours) > 6
        assert all(ours[event] == theirs[event] for event in ours if not event.startswith("state"))


def test_a_sites_profiler_may_change_its_mask(tmp_path, keyed):
    site = {"NCCL_PROFILER_PLUGIN": TEST_LIB / "libsite_profiler5.so", "SITE_MASK": COLL, "SITE_LATER_MASK": PROXY_STEP}
    steps = ["create", *["allreduce:64"] * 2, "mark:before", *["allreduce:64"] * 4, "destroy"]
    for rank in run(tmp_path, [keyed | site] * 2, steps):
        before, _, after = rank.log.partition("mark before")
        assert f"start {PROXY_OP} " not in before and f"start {PROXY_STEP} under {PROXY_OP}" in after
        assert rank.stats()["escort_launches"] == 6
