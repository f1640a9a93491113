"""Forks, and an exit with communicators open."""

import json
import os
import signal
from itertools import chain

from harness.environment import SOAK
from harness.job import HEAR, MARGIN, Setup
from harness.processes import side_by_side
from harness.waiting import wait_for

SETUPS = [Setup("net", "ab"), Setup("api", "aab")]
SETUPS += [Setup("collnet", "ab"), Setup("api", "ab", HEAR, aggregated=True)] * SOAK


def test_children_that_are_forked_in_mid_transfer_do_no_harm_and_hold_nothing(new_job):
    def check(setup):
        with new_job(setup, timeout=None) as job:
            job.prepare()
            job.everywhere("after_a_round", lambda _: ["fork_many"])
            job.complete(40 if SOAK else 10)
            for fate, status, held in chain(*job.everywhere("reap")):
                assert status == (0 if fate == "exit" else -signal.SIGTERM)
                assert [each for each in held if "socket:" in each or "memfd:" in each] == [], (str(setup), fate)
            job.release()
            job.succeed()

    side_by_side(check, SETUPS)


def test_a_child_that_outlives_its_parent_does_not_hide_the_death(new_job):
    """With the default time-out, so that no missing keep-alive can be what tells the others."""

    def check(setup):
        with new_job(setup, timeout=None) as job:
            job.prepare()
            job.complete(1)
            orphan = job.nodes[0].fork("linger")
            try:
                job.nodes[0].kill_or_stop(signal.SIGKILL)
                job.carry_on(job.ranks[1:])
                job.expect_failures(0, MARGIN)
                job.start(0)
                job.succeed()
            finally:
                os.kill(orphan, signal.SIGKILL)

    side_by_side(check, SETUPS)


def test_an_exit_in_mid_transfer(new_job):
    def check(setup):
        with new_job(setup, timeout=None) as job:
            job.prepare()
            job.nodes[1].after_a_round("exit_now")
            job.work()
            assert wait_for(lambda: job.process(1).poll() is not None) and job.process(1).returncode == 0, str(setup)
            job.expect_failures(1, MARGIN)
            assert json.loads(job.nodes[1].stats_file.read_text())["connections"] > 0

    further = [Setup("net", "ab", transport=each) for each in ("verbs", "ucx", "plugin")] + [
        Setup("nccl", "ab", engine="device")
    ]
    side_by_side(check, [*SETUPS, Setup("api", "ab", engine="device"), *further * SOAK])


def test_a_call_after_cuda_has_shut_down_does_not_take_device_memory_for_the_hosts(new_job):
    with new_job(Setup("api", "a", engine="device"), timeout=None, overrides={0: {"CALL_AT_EXIT": 1}}) as job:
        job.prepare()
        job.complete(1)
        job.nodes[0].begin("exit_now")
        assert job.process(0).wait(4 * MARGIN) == 0 and job.nodes[0].lines("at exit:", "CUDA has shut down")
