"""A kernel meets a buffer that has been freed. That is the end of the process's GPU, but not of its peer."""

import pytest

from harness.environment import SOAK
from harness.job import MARGIN, Setup
from harness.waiting import wait_for


@pytest.mark.parametrize("workload", ["collnet"] + ["net", "api", "nccl"] * SOAK)
def test_both_ranks_fail_and_let_go(new_job, workload):
    with new_job(Setup(workload, "ab", engine="device"), timeout=3) as job:
        job.prepare()
        job.complete(1)
        job.nodes[0].free_buffers(workload == "api")
        job.carry_on([0])
        assert workload != "api" or wait_for(lambda: job.nodes[0].lines("freed"))
        job.carry_on([1])
        assert job.outcome(0, job.timeout + 2 * MARGIN).error
        assert workload == "nccl" or "the device engine has failed" in job.report(0)
        seconds, status = job.nodes[0].release()
        assert seconds < MARGIN and status != 0
        job.nodes[0].exit()

        assert job.outcome(1, job.timeout + MARGIN).error
        assert job.names(1, 0) or "the device engine has failed" in job.report(1)
        job.release([1])
        job.start(0)
        job.succeed(1)
