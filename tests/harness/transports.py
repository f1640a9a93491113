"""The variables that put a node on each transport. All stay on loopback."""

import itertools
import os

import pytest

from harness.paths import BUILD, TEST_LIB

WIRETAP = TEST_LIB / "libwiretap.so"
UCX_LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}
# TEST_UCX_LIBRARY names another libucp.so.0 than the loader's.
UCX = ":".join(filter(None, ["ucx", os.environ.get("TEST_UCX_LIBRARY")]))
MOCK_VERBS = TEST_LIB / "libmock-verbs.so"
# In tests/rdma's virtual machine, TEST_RDMA_DEVICES lists real devices, which then take the place of the mock.
RDMA_DEVICES = os.environ.get("TEST_RDMA_DEVICES", "").split()
NEXT_DEVICE = itertools.cycle(RDMA_DEVICES)


def strict_plugin(version=12):
    return TEST_LIB / f"libnccl-net-strict{version}.so"


def built_with_ucx():
    return "ucx/absent.cc" not in (BUILD / "build.ninja").read_text()


def require(transport):
    if transport == "ucx" and not built_with_ucx():
        pytest.skip("the build found no headers of UCX")
    if transport == "verbs" and "verbs/absent.cc" in (BUILD / "build.ninja").read_text():
        pytest.skip("the build found no headers of libibverbs")


def verbs(tapped=False):
    """Real devices are given out in turn, so that what two nodes send crosses the cable."""
    require("verbs")
    if not RDMA_DEVICES:
        return {"HUSHRING_TRANSPORT": f"verbs:{MOCK_VERBS}"}
    choice = f"verbs:{TEST_LIB / 'libverbs-tap.so'}" if tapped else "verbs"
    return {"HUSHRING_TRANSPORT": choice, "NCCL_IB_HCA": f"={next(NEXT_DEVICE)}"}


def gpu_direct(ways=("dmabuf", "peermem")):
    """The ways in which both mock NICs register a GPU's memory, which must be softgpu's."""
    refusals = " ".join(f"no_{way}" for way in ("dmabuf", "peermem") if way not in ways)
    return {"ON_GPU": "softgpu", "STRICT_PLUGIN_GPU": " ".join(ways), "MOCK_VERBS": refusals}


def variables(transport, tapped=False):
    """With `tapped`, the variables of wiretap.c apply."""
    if transport == "verbs":
        return verbs(tapped)
    require(transport)
    choice = {"tcp": "tcp", "ucx": UCX, "plugin": f"plugin:{strict_plugin()}"}[transport]
    tap = {"LD_PRELOAD": WIRETAP} if tapped else {}
    api = {"HUSHRING_API_TRANSPORT": choice} if transport == "plugin" else {}
    return api | {"HUSHRING_TRANSPORT": choice, "STRICT_PLUGIN_RULES": "whole_pages"} | UCX_LOOPBACK | tap
