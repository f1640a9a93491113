"""A process is lost after each step of connecting, sending and a collective: on the plugin's tables and the C API."""

import random

import pytest
from faults import FAULTS, inject_faults, possible, report

from harness.environment import SOAK
from harness.job import AGGREGATOR, HEAR, Setup
from harness.processes import side_by_side

# A setup, its victim, and the long form's stride through the steps. With 3, each step still gets one of the faults.
ON_THE_HOST = [
    (Setup("api", "aabc"), 1, 3),
    (Setup("collnet", "abcd"), 1, 12),
    (Setup("api", "aaa"), 2, 3),
    (Setup("api", "abc", HEAR, aggregated=True), AGGREGATOR, 12),
    (Setup("api", "abc", HEAR, aggregated=True), 2, 18),
    (Setup("api", "aabc"), 0, 9),
    (Setup("api", "abcd", stored=True), 1, 6),
    (Setup("api", "aabb", HEAR), 3, 18),
    (Setup("collnet", "abc", HEAR), 0, 27),
    *((Setup("net", "ab"), victim, stride) for victim, stride in ((0, 3), (1, 1))),
    *((Setup("net", "ab", transport=each), victim, 3) for each in ("verbs", "ucx", "plugin") for victim in (0, 1)),
]
ON_THE_GPU = [
    (Setup("net", "ab", engine="device"), 0, 9),
    (Setup("collnet", "ab", engine="device"), 1, 30),
    (Setup("api", "aab", engine="device"), 1, 45),
]


def sweep(folder, rows, faults, at_once, sample):
    """The long form has a job for each row and fault. The quick form has one fault at one step for some rows."""
    cases = [(*row, fault) for row in rows for fault in faults]
    # The strict plugin and the mock of libibverbs do not use the link that a partition cuts.
    cases = [case for case in cases if case[0].transport not in ("plugin", "verbs") or case[3] != "partition"]
    if not SOAK:
        cases = random.Random(1).sample([case for case in cases if case[0].transport == "tcp"], sample)

    def run(case):
        setup, victim, stride, fault = case

        def choose(steps):
            return (
                steps[FAULTS.index(fault) * stride // 3 :: stride] if SOAK else [random.Random(str(case)).choice(steps)]
            )

        return inject_faults(folder, setup, victim, fault, choose)

    report(rows[0][0].engine, [finding for findings in side_by_side(run, cases, at_once) for finding in findings])


@pytest.mark.parametrize("faults", [FAULTS[:2], FAULTS[2:]], ids="-".join)
def test_on_the_host(tmp_path, faults):
    sweep(tmp_path, ON_THE_HOST, possible(faults), at_once=10, sample=3 * len(faults))


@pytest.mark.parametrize("fault", FAULTS if SOAK else FAULTS[:1])
def test_on_the_gpu(tmp_path, fault):
    sweep(tmp_path, ON_THE_GPU, possible([fault]), at_once=3, sample=1)
