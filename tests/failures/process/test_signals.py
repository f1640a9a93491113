"""Signals that interrupt system calls, and those that a write to the stats file could bring on."""

import json
import os
import signal
import time

import pytest

from harness.environment import SOAK
from harness.job import HEAR, MARGIN, Setup
from harness.keys import KEY, encoded
from harness.processes import side_by_side
from harness.waiting import wait_for

PERIOD = 0.0005


def test_a_storm_without_sa_restart(new_job, tmp_path):
    """While a key trickles through a pipe, while ranks join, transfer and wait, and while one is found to be frozen."""

    def check(numbered):
        number, setup = numbered
        os.mkfifo(pipe := tmp_path / f"key{number}")
        overrides = {0: {"HUSHRING_KEY": None, "HUSHRING_KEY_FILE": pipe}}
        with new_job(setup, timeout=3, overrides=overrides) as job:
            job.everywhere("storm", lambda _: [PERIOD])

            def trickle():
                time.sleep(0.1)
                with open(pipe, "w", buffering=1) as key:
                    time.sleep(0.1)
                    print(encoded(KEY), file=key)

            delays = {1: dict.fromkeys(["receive", "collective"], 0.2)}
            side_by_side(lambda each: each(), [trickle, lambda: job.succeed(200 if SOAK else 3, delays)])
            job.prepare()
            job.complete(1)
            job.nodes[1].kill_or_stop(signal.SIGSTOP)
            job.carry_on(rank for rank in job.ranks if rank != 1)
            if setup.under_nccl():
                assert wait_for(lambda: job.waits_for_frozen(0, 1), job.timeout + MARGIN), str(setup)
                job.process(1).kill()
            job.expect_failures(1, job.timeout + MARGIN)
            return job.nodes[0].storm(0)

    setups = [Setup("net", "ab"), Setup("api", "aab", HEAR, aggregated=True)]
    setups += [Setup("net", "ab", transport="ucx"), Setup("collnet", "ab")] * SOAK
    handled = side_by_side(check, enumerate(setups))
    print(f"signals handled: {handled}")
    assert min(handled) > 10


@pytest.mark.parametrize("setup", [Setup("api", "a")] + [Setup("net", "ab")] * SOAK, ids=str)
def test_an_unwritable_stats_file_is_only_a_warning(new_job, tmp_path, setup):
    """At a close and at the exit. The last two would end the process with SIGPIPE and SIGXFSZ."""
    os.mkfifo(tmp_path / "unread")
    cases = {
        "No such file": (tmp_path / "absent/stats.json", None),
        "Is a directory": (tmp_path, None),
        "No space left": ("/dev/full", None),
        "No such device": (tmp_path / "unread", None),
        "Broken pipe": ("/proc/self/fd/99", ("break_pipe_at", 99)),
        "File too large": (tmp_path / "stats.json", ("limit_files", 100)),
    }

    def check(cause):
        path, disturbance = cases[cause]
        with new_job(setup, timeout=None, overrides={0: {"HUSHRING_STATS_FILE": path}}) as job:
            job.prepare()
            job.complete(1)
            if disturbance:
                job.nodes[0].ask(*disturbance)
            job.release()
            job.nodes[0].exit()
            assert wait_for(lambda: job.nodes[0].lines("HUSHRING_STATS_FILE", cause))

    side_by_side(check, cases)
    # A write that fails leaves the earlier file whole, and no draft.
    assert [json.loads(path.read_text())["exited"] for path in tmp_path.glob("stats.json*")] == [False]
