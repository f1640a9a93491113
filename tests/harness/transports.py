"""The variables that put a node on each transport. All stay on loopback."""

import os

import pytest

from harness.paths import BUILD, TEST_LIB

WIRETAP = TEST_LIB / "libwiretap.so"
UCX_LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}
# TEST_UCX_LIBRARY names another libucp.so.0 than the loader's.
UCX = ":".join(filter(None, ["ucx", os.environ.get("TEST_UCX_LIBRARY")]))


def strict_plugin(version=12):
    return TEST_LIB / f"libnccl-net-strict{version}.so"


def built_with_ucx():
    return "ucx/absent.cc" not in (BUILD / "build.ninja").read_text()


def require(transport):
    if transport == "ucx" and not built_with_ucx():
        pytest.skip("the build found no headers of UCX")


def variables(transport):
    require(transport)
    choice = {"tcp": "tcp", "ucx": UCX, "plugin": f"plugin:{strict_plugin()}"}[transport]
    return {"HUSHRING_TRANSPORT": choice, "STRICT_PLUGIN_RULES": "whole_pages"} | UCX_LOOPBACK
