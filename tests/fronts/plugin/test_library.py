"""The shared library as the loader and a profiler see it."""

import re
import shutil
import subprocess

import pytest

from harness import abi
from harness.environment import environment
from harness.node import payload
from harness.paths import PLUGIN, TEST_BIN, TEST_LIB


def output(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=60, **options).stdout


def test_only_nccls_tables_are_exported():
    symbols = [line.split() for line in output("nm", "-DP", "--defined-only", PLUGIN).splitlines()]
    tables = {"Net": abi.TABLE_BYTES, "CollNet": abi.COLLNET_TABLE_BYTES, "Tuner": abi.TUNER_TABLE_BYTES}
    expected = {f"nccl{kind}Plugin_v{version}": size for kind in tables for version, size in tables[kind].items()}
    sizes = {name: int(size, 16) for name, _, _, size in symbols}
    assert sizes.pop("hushring_private_stats")  # through which it shares a stats file with libhushring
    assert sizes == expected | {"ncclProfiler_v5": 48}


def test_it_needs_no_cuda_library_and_is_never_unmapped():
    dynamic = output("readelf", "-d", PLUGIN)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert needed and not [name for name in needed if re.match("lib(cu|nv|nccl|uc[mpst])", name)]
    assert "NODELETE" in dynamic


def test_a_c_program_loads_it_without_a_gpu():
    variables = environment(HUSHRING_ENGINE=None, CUDA_VISIBLE_DEVICES="")
    log = output(TEST_BIN / "plugin_load", PLUGIN, env=variables, stderr=subprocess.STDOUT)
    assert log.count("hushring has 1 device") == 2 and "engine host" in log and "WARN" not in log


@pytest.mark.parametrize(
    "release, references, alone, found",
    [
        (22809, None, False, True),
        (22907, 0, False, True),
        (22809, None, True, False),
        (22809, 1, False, False),
        (23007, None, False, False),
    ],
)
def test_it_answers_to_the_name_that_nccl_falls_back_on(tmp_path, release, references, alone, found):
    plugin = shutil.copy(PLUGIN, tmp_path) if alone else PLUGIN
    variables = environment(NCCL_NET_PLUGIN_REF_COUNT=references)
    log = output(TEST_BIN / "plugin_forgetful", plugin, str(release), env=variables, stderr=subprocess.STDOUT)
    assert ("found it again" in log) == found
    assert ("NCCL_NET_PLUGIN_REF_COUNT=1" in log) == ("NCCL WARN" in log) == alone


def test_nvtx_ranges(start):
    node = start(NVTX_INJECTION64_PATH=TEST_LIB / "libplugin_nvtx_recorder.so")
    sending, receiving = node.connect_to_self()
    source, target = node.buffer(sending, payload(1 << 20)), node.blank(receiving, 1 << 20)
    node.wait(node.isend(sending, *source), node.irecv(receiving, *target))
    starts, ends = ([line.split()[2:] for line in node.lines(f"NVTX {event}")] for event in ("start", "end"))
    assert {name for _, _, name in starts} == {"handshake", "seal", "send", "receive", "open"}
    assert sorted(ends) == sorted([number, "hushring"] for number, _, _ in starts)
