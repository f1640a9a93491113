"""The shared library as the loader and a profiler see it."""

import re
import subprocess

import pytest

from harness import abi
from harness.environment import environment
from harness.node import payload
from harness.paths import GUARD, PLUGIN, TEST_BIN, TEST_LIB
from harness.processes import lines_with


def output(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=60, **options).stdout


def test_only_nccls_tables_are_exported():
    symbols = [line.split() for line in output("nm", "-DP", "--defined-only", PLUGIN).splitlines()]
    tables = {"Net": abi.TABLE_BYTES, "CollNet": abi.COLLNET_TABLE_BYTES, "Tuner": abi.TUNER_TABLE_BYTES}
    expected = {f"nccl{kind}Plugin_v{version}": size for kind in tables for version, size in tables[kind].items()}
    sizes = {name: int(size, 16) for name, _, _, size in symbols}
    # The libraries share a stats file through this, which only a unique symbol allows.
    assert sizes.pop("hushring_private_stats2") and ["hushring_private_stats2", "u"] in [each[:2] for each in symbols]
    assert sizes == expected | {"ncclProfiler_v5": 48, "ncclProfiler_v6": 48}


def test_it_needs_no_cuda_library_and_is_never_unmapped():
    dynamic = output("readelf", "-d", PLUGIN)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert needed and not [name for name in needed if re.match("lib(cu|nv|nccl|uc[mpst])", name)]
    assert "NODELETE" in dynamic


def test_a_c_program_loads_it_without_a_gpu():
    variables = environment(HUSHRING_ENGINE=None, CUDA_VISIBLE_DEVICES="")
    log = output(TEST_BIN / "plugin_load", PLUGIN, env=variables, stderr=subprocess.STDOUT)
    assert log.count("hushring has 1 device") == 2 and "engine host" in log and "WARN" not in log


def as_nccl(release, **variables):
    command = TEST_BIN / "plugin_as_nccl", PLUGIN, str(release)
    log = output(*command, env=environment(**{"NCCL_ENV_PLUGIN": None} | variables), stderr=subprocess.STDOUT)
    return lines_with(log, "NCCL WARN")


@pytest.mark.parametrize(
    ("release", "variables", "cause"),
    [
        (22707, {}, "NCCL 2.27.7 is older than 2.28.7"),
        (22803, {}, "NCCL 2.28.3 is older than 2.28.7"),
        (23007, {}, "whose folder must lead LD_LIBRARY_PATH"),
        (23007, {"NCCL_ENV_PLUGIN": "none"}, "with NCCL_ENV_PLUGIN=none"),
        (23007, {"LD_PRELOAD": GUARD, "HUSHRING_NO_SEAL": "program"}, "HUSHRING_NO_SEAL leaves out"),
    ],
)
def test_an_unguarded_nccl_is_given_the_line_to_add(release, variables, cause):
    (warning,) = as_nccl(release, **variables)
    assert cause in warning and f"`export LD_PRELOAD={GUARD}`" in warning and "Nothing will be sent" in warning


@pytest.mark.parametrize("way", [{"LD_PRELOAD": GUARD}, {"HUSHRING_GUARD": "off"}, {"HUSHRING_NO_SEAL": "nccl"}])
def test_an_old_nccl_runs_with_that_line_or_by_choice(way):
    assert not as_nccl(22707, **way)


@pytest.mark.parametrize(
    ("release", "references", "warns"), [(22803, None, True), (22907, 0, True), (22803, 1, False), (23007, None, False)]
)
def test_a_release_that_would_forget_the_plugin_is_pointed_out(release, references, warns):
    warnings = as_nccl(release, LD_PRELOAD=GUARD, NCCL_NET_PLUGIN_REF_COUNT=references)
    assert ["NCCL_NET_PLUGIN_REF_COUNT=1" in each for each in warnings] == [True] * warns


@pytest.mark.parametrize(
    ("cluster", "choice", "warns"), [(1, None, True), (0, None, False), (1, "off", False), (1, "trusted", False)]
)
def test_nvlink_between_nodes_is_not_switched_off_silently(cluster, choice, warns):
    machine = {"LD_LIBRARY_PATH": TEST_LIB / "rack", "TEST_NVLINK_CLUSTER": cluster}
    warnings = as_nccl(23007, LD_PRELOAD=GUARD, HUSHRING_NVLINK=choice, **machine)
    assert ["switched off" in each and "HUSHRING_NVLINK=trusted" in each for each in warnings] == [True] * warns


def test_nvtx_ranges(start):
    node = start(NVTX_INJECTION64_PATH=TEST_LIB / "libplugin_nvtx_recorder.so")
    sending, receiving = node.connect_to_self()
    source, target = node.buffer(sending, payload(1 << 20)), node.blank(receiving, 1 << 20)
    node.wait(node.isend(sending, *source), node.irecv(receiving, *target))
    starts, ends = ([line.split()[2:] for line in node.lines(f"NVTX {event}")] for event in ("start", "end"))
    assert {name for _, _, name in starts} == {"handshake", "seal", "send", "receive", "open"}
    assert sorted(ends) == sorted([number, "hushring"] for number, _, _ in starts)
