"""check_collnet.py SCENARIO NODES RANKS_PER_NODE: as check_hazard.py, with the allreduces through CollNet."""

import sys

import check_hazard

from harness import hazard_job


def check_counters(outcome, scenario):
    assert {rank["engine"] for rank in outcome.ranks} == {"device"}
    assert not any(map(outcome.total, ["stalls", "auth_failures", "sealed_bytes_host", "opened_bytes_host"]))
    working = [rank for rank in outcome.ranks if rank["sealed_bytes_device"] > 0]
    assert len(working) >= 2 and all(rank["collnet_allreduces"] > 0 < rank["escort_launches"] for rank in working)
    assert scenario != "overlapping_streams" or not outcome.on_softgpu or "held up 0 of" in outcome.log
    assert scenario not in check_hazard.RESCUED or not outcome.on_softgpu or outcome.total("rescues") > 0


def main(scenario, _nodes, ranks_per_node):
    several = int(ranks_per_node) > 1
    variables = {
        "HUSHRING_ENGINE": "device",
        "NCCL_PROTO": "Simple",
        "NCCL_COLLNET_ENABLE": "1",
        # Left to itself NCCL prefers CollNet to the tree, which is for the splits that get no CollNet.
        "NCCL_TUNER_PLUGIN": "none",
        "NCCL_ALGO": "allreduce:collnetdirect" if several else "allreduce:collnetchain,tree",
    }
    may_stall = scenario in check_hazard.MAY_HIT_THE_GAP
    if may_stall:
        variables["HUSHRING_TIMEOUT"] = "4"
    switches = ["--gpus", ranks_per_node, *["--nvlink"] * several]
    outcome = hazard_job.run(scenario, variables, switches, until=check_hazard.WATCHDOG)
    try:
        if may_stall and outcome.status is None:
            check_hazard.check_stall(outcome)
            return
        assert outcome.status == 0
        check_counters(outcome, scenario)
    except AssertionError:
        print(outcome.log, *outcome.ranks, f"exit status {outcome.status}", sep="\n")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
