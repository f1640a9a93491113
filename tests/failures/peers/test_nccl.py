"""Real NCCL with the device engine, and a rank that is lost. NCCL's kernel and our worker spin until the abort."""

import pytest
from blows import BLOWS, campaign, possible
from harness.environment import SOAK
from harness.job import Setup

BLOCKING, NON_BLOCKING = (Setup(front, "ab", engine="device") for front in ("nccl", "non-blocking nccl"))
CONNECTING_STEPS = 9  # the call, and then two sockets to open and two to accept, each with its first write

# The last steps are those of the second allreduce. While it connects NCCL also waits in its own bootstrap, where we
# cannot end the wait. Even then an abort must end it all.
CASES = {f"{blow} in a collective": (BLOCKING, blow, slice(-2 if SOAK else -1, None)) for blow in BLOWS}
CASES |= {f"{blow} in connecting": (NON_BLOCKING, blow, slice(n, CONNECTING_STEPS, 3)) for n, blow in enumerate(BLOWS)}


@pytest.mark.parametrize("case", CASES if SOAK else ["freeze in a collective"])
def test_a_loss(tmp_path, case):
    setup, blow, chosen = CASES[case]
    campaign(tmp_path, setup, 1, *possible([blow]), lambda steps: steps[chosen])
