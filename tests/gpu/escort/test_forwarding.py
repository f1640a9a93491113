"""What a site's profiler gets when NCCL names a context that is not live in this process."""

import re
from pathlib import Path

import pytest

from harness.paths import TEST_LIB

PROXY_OP, PROXY_CONTROL = 8, 32


@pytest.fixture
def profiled(start):
    site = {"HUSHRING_PROFILER_PLUGIN": TEST_LIB / "libsite_profiler5.so"}
    return lambda engine, mask: start(
        driver=Path(__file__).with_name("profiler_driver.py"), engine=engine, SITE_MASK=mask, **site
    )


def started(node):
    return re.findall(r"site: start (.*)", node.log())


# A proxy that splits share goes on naming its first communicator.
def test_a_finalized_context_never_reaches_the_site(profiled):
    node = profiled("device", PROXY_CONTROL)
    parent = node.open_profiler()
    node.event(parent, PROXY_CONTROL)
    node.close_profiler(parent)
    node.event(parent, PROXY_CONTROL)
    later = node.open_profiler()
    node.event(parent, PROXY_CONTROL)
    node.close_profiler(parent)
    assert len(started(node)) == len(node.lines("site: finalize")) == 1
    node.event(later, PROXY_CONTROL)
    assert len(started(node)) == 2


def test_another_processs_operations_reach_a_site_that_asks_for_them(profiled):
    origin = profiled("device", PROXY_OP)
    context = [origin.open_profiler() for _ in range(3)][-1]
    for engine, mask in [("device", PROXY_OP), ("host", PROXY_OP), ("host", PROXY_CONTROL)]:
        node = profiled(engine, mask)
        node.open_profiler()
        node.event(context, PROXY_OP, origin.process.pid)
        assert started(node) == ["8 of another process"] * (mask == PROXY_OP)
        assert len(node.lines("site: stop 8")) == (mask == PROXY_OP)
