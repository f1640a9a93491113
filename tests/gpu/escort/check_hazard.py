"""check_hazard.py SCENARIO NODES RANKS_PER_NODE PROTOCOL MODE [VARIABLE=VALUE...]: the scenario must pass with default
settings, and the counters must show that the device engine did the work, in the way that the scenario is about.

PROTOCOL is Simple, LL or CollNet. MODE is default, no_worker, no_hook, or gpu_staging, which has no worker either."""

import os
import re
import sys

from harness import hazard_job, transports

MODES = {"default": {}, "no_worker": hazard_job.NO_WORKER, "no_hook": {"NCCL_PROFILER_PLUGIN": "none"}}
MODES["gpu_staging"] = (
    MODES["no_worker"] | transports.gpu_direct() | {"HUSHRING_TRANSPORT": f"verbs:{transports.MOCK_VERBS}"}
)
SOCKETS = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none", "NCCL_PROTO": "Simple"}
# In these the driver's lock is held while NCCL's kernel waits and its worker has left, so only the helper can end them.
HELPED = {"free_before_and_after_launch", "very_late_peer"}


def collnet_variables(several):
    return {
        "NCCL_PROTO": "Simple",
        "NCCL_COLLNET_ENABLE": "1",
        # Left to itself NCCL prefers CollNet to the tree, which is for the splits that get no CollNet.
        "NCCL_TUNER_PLUGIN": "none",
        "NCCL_ALGO": "allreduce:collnetdirect" if several else "allreduce:collnetchain,tree",
    }


def held_up(outcome):
    return int(re.search(r"held up (\d+) of", outcome.log)[1])


def check_work(outcome, scenario, protocol):
    assert outcome.total("opened_bytes_device") > 0 == outcome.total("opened_bytes_host")
    if protocol != "LL":  # under LL, NCCL keeps send buffers in host memory
        assert outcome.total("sealed_bytes_device") > 0 == outcome.total("sealed_bytes_host")
    assert protocol != "CollNet" or sum(rank["collnet_allreduces"] > 0 for rank in outcome.ranks) >= 2
    assert (outcome.total("auth_failures") > 0) == (scenario == "flipped_bit")
    assert ("cannot map" in outcome.log) == (scenario.startswith("unshareable") and protocol != "LL")


def check_workers(outcome, scenario, mode):
    helped, moved = outcome.total("helper_bytes"), outcome.total("sealed_bytes_device")
    moved += outcome.total("opened_bytes_device")
    print(f"the helper moved {helped} bytes, of {moved} that were sealed or opened")
    working = [rank for rank in outcome.ranks if rank["sealed_bytes_device"] + rank["opened_bytes_device"] > 0]
    assert all((rank["escort_launches"] > 0) == (mode != "no_hook") for rank in working)
    has_long_messages = scenario != "one_queue_large_group"  # those of up to 4 KiB are never staged on the GPU
    assert (outcome.total("staged_bytes_device") > 0) == (mode == "gpu_staging" and has_long_messages)
    if mode in ("no_worker", "gpu_staging"):
        assert helped >= moved
    elif mode == "default" and scenario.endswith("undisturbed"):
        assert helped < moved / 100
    elif scenario in HELPED and outcome.on_softgpu:  # a real driver may hold its lock for less
        assert helped > 0


def main(scenario, nodes, ranks_per_node, protocol, mode, *assignments):
    several, collnet = int(ranks_per_node) > 1, protocol == "CollNet"
    variables = collnet_variables(several) if collnet else {"NCCL_PROTO": protocol}
    variables |= MODES[mode] | dict(each.split("=", 1) for each in assignments)
    switches = ["--crowded", "--gpus", ranks_per_node, *["--nvlink"] * (collnet and several)]
    outcome = hazard_job.run(scenario, variables, switches)
    print(outcome.log.partition("\n")[0])
    try:
        assert f"NCCL version {os.environ.get('EXPECTED_NCCL', '')}" in outcome.log
        assert outcome.status == 0
        assert {rank["engine"] for rank in outcome.ranks} == {"device"}
        assert outcome.total("stalls") == 0
        if nodes == "1":
            assert outcome.total("escort_launches") == outcome.total("messages_sent") == 0
            return
        check_work(outcome, scenario, protocol)
        check_workers(outcome, scenario, mode)
        if scenario.startswith("overlapping_streams"):
            ours, sockets = held_up(outcome), held_up(hazard_job.run(scenario, SOCKETS, switches))
            print(f"held up {ours} streams, and NCCL's sockets {sockets}")
            assert ours <= sockets
    except AssertionError:
        print(outcome.log, *outcome.ranks, f"exit status {outcome.status}", sep="\n")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
