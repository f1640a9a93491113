"""Real NCCL with the device engine, and a rank that is lost. NCCL's kernel spins until the abort."""

import pytest
from faults import FAULTS, inject_faults, possible

from harness.environment import SOAK
from harness.job import Setup

BLOCKING, NON_BLOCKING = (Setup(workload, "ab", engine="device") for workload in ("nccl", "non-blocking nccl"))
CONNECTING_STEPS = 9  # the call, and then two sockets to open and two to accept, each with its first write

# The last steps are those of the second allreduce. While it connects NCCL also waits in its own bootstrap, where we
# cannot end the wait. Even then an abort must end it all.
CASES = {f"{fault} in a collective": (BLOCKING, fault, slice(-2 if SOAK else -1, None)) for fault in FAULTS}
CASES |= {
    f"{fault} in connecting": (NON_BLOCKING, fault, slice(n, CONNECTING_STEPS, 3)) for n, fault in enumerate(FAULTS)
}


@pytest.mark.parametrize("case", CASES if SOAK else ["freeze in a collective"])
def test_a_loss(tmp_path, case):
    setup, fault, chosen = CASES[case]
    inject_faults(tmp_path, setup, 1, *possible([fault]), lambda steps: steps[chosen])
