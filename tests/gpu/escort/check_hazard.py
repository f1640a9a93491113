"""check_hazard.py SCENARIO NODES RANKS_PER_NODE PROTOCOL: the scenario must pass with the device engine, and the
counters must show that its kernels did the work, in the way that the scenario is about."""

import os
import re
import sys

from harness import hazard_job

WATCHDOG = "hushring: error: the device engine has failed: stalled"
HELD_UP = "end signal holds up other streams"
SWEPT = {"send", "send_late_receiver", "broadcast", "broadcast_late_receiver"}
RESCUED = {"free_before_launch", "free_after_launch"}
GAP = "free_before_and_after_launch"
MAY_HIT_THE_GAP = {GAP, "thread_frees_many"}


def check_stall(outcome):
    [message] = [line for line in outcome.log.splitlines() if WATCHDOG in line]
    assert "keeps its worker from launching" in message
    assert "HUSHRING_ENGINE=host" in message
    print("ended in the known gap:", message)


def check_counters(outcome, scenario, nodes, ranks, protocol):
    assert [rank["engine"] for rank in outcome.ranks] == ["device"] * ranks
    assert outcome.total("stalls") == outcome.total("auth_failures") == 0
    if nodes == 1:
        assert outcome.total("escort_launches") == outcome.total("messages_sent") == 0
        return
    assert all(rank["escort_launches"] > 0 for rank in outcome.ranks if rank["messages_sent"] > 0)
    assert outcome.total("opened_bytes_device") > 0
    assert outcome.total("opened_bytes_host") == 0
    if protocol == "Simple":  # under LL, NCCL keeps send buffers in host memory
        assert outcome.total("sealed_bytes_device") > 0
        assert outcome.total("sealed_bytes_host") == 0
        assert scenario not in SWEPT or outcome.total("sweeper_launches") > 0
    if scenario == "overlapping_streams" and "held up 0 of" not in outcome.log:
        assert not outcome.on_softgpu
        print("ended in a known limit:", re.search("held up .*", outcome.log)[0])
    # A real driver may hold its lock for less than softgpu does.
    assert scenario not in RESCUED or not outcome.on_softgpu or outcome.total("rescues") > 0


def main(scenario, nodes, ranks_per_node, protocol):
    variables = {"HUSHRING_ENGINE": "device", "NCCL_PROTO": protocol}
    if scenario in MAY_HIT_THE_GAP:
        variables |= {"HUSHRING_TIMEOUT": "4", "NCCL_DEBUG": "VERSION"}  # the message must not need NCCL's log
    outcome = hazard_job.run(scenario, variables, ["--crowded", "--gpus", ranks_per_node], until=WATCHDOG)
    print(outcome.log.partition("\n")[0])
    if scenario.startswith("one_queue") and not outcome.on_softgpu and HELD_UP in outcome.log:
        outcome = hazard_job.run(scenario, variables | {"HUSHRING_ENGINE": "auto"})
        assert outcome.status == 0 and outcome.total("sealed_bytes_host") > 0, outcome.log
        print("passed on the host engine, since on this GPU the", HELD_UP)
        return
    try:
        assert f"NCCL version {os.environ.get('EXPECTED_NCCL', '')}" in outcome.log
        if scenario in MAY_HIT_THE_GAP and outcome.status is None:
            check_stall(outcome)
            return
        assert outcome.status == 0
        assert scenario != GAP or not outcome.on_softgpu, "the gap has closed: say so in docs/internals/escort.md"
        check_counters(outcome, scenario, int(nodes), int(nodes) * int(ranks_per_node), protocol)
    except AssertionError:
        print(outcome.log, *outcome.ranks, f"exit status {outcome.status}", sep="\n")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
