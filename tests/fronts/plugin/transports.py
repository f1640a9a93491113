"""The variables that put a node on each transport. All stay on loopback."""

import os
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build"))
WIRETAP = BUILD / "tests/lib/libwiretap.so"
# TEST_UCX_LIBRARY names another libucp.so.0 than the loader's.
UCX = ":".join(filter(None, ["ucx", os.environ.get("TEST_UCX_LIBRARY")]))


def strict_plugin(version=12):
    return BUILD / f"tests/lib/libnccl-net-strict{version}.so"


def variables(transport):
    if transport == "ucx" and "ucx/absent.cc" in (BUILD / "build.ninja").read_text():
        pytest.skip("the build found no headers of UCX")
    choice = {"tcp": "tcp", "ucx": UCX, "plugin": f"plugin:{strict_plugin()}"}[transport]
    return {
        "HUSHRING_TRANSPORT": choice,
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": "tcp",
        "STRICT_PLUGIN_RULES": "whole_pages",
    }
