"""A rank that is alive and late is no error: by several short time-outs, or by minutes with the default one."""

import time

from harness.environment import SOAK
from harness.job import HEAR, Job, Setup
from harness.processes import side_by_side
from harness.waiting import PATIENCE

TIMEOUT, DELAY = (None, 150) if SOAK else (2, 8)

# A setup, the late rank and where it is late.
QUICK = [
    (Setup("net", "ab"), 0, "creation"),
    (Setup("net", "ab"), 0, "handshake"),
    (Setup("net", "ab"), 1, "connect"),
    (Setup("collnet", "ab"), 1, "collective"),
    (Setup("api", "ab", HEAR, aggregated=True), 1, "collective"),
]
FURTHER = [
    *((Setup("net", "ab"), rank, phase) for rank, phase in ((0, "connect"), (0, "send"), (1, "receive"))),
    *(
        (Setup("net", "ab", transport=each), rank, "handshake")
        for each in ("verbs", "ucx", "plugin")
        for rank in (0, 1)
    ),
    (Setup("collnet", "abc"), 1, "creation"),
    *((Setup("api", "aab"), 1, phase) for phase in ("receive", "send", "collective")),
    (Setup("api", "aabb", HEAR), 3, "collective"),
    # The worker waits beside NCCL's kernel, and the watchdog does not take that for a stall.
    (Setup("nccl", "ab", engine="device"), 1, "collective"),
]


def test_it_is_waited_for(tmp_path):
    def outlast(case):
        setup, rank, phase = case
        with Job(tmp_path, setup, timeout=TIMEOUT) as job:
            start = time.monotonic()
            job.succeed(delays={rank: {phase: DELAY}}, seconds=DELAY + 4 * PATIENCE)
            assert time.monotonic() - start >= DELAY, "the rank never came to that phase"

    cases = QUICK + FURTHER * SOAK
    side_by_side(outlast, cases, len(cases))
    print(f"{len(cases)} jobs, each with a rank {DELAY} s late; time-out {TIMEOUT or 60} s")
