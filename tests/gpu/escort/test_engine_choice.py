"""Which engine a real NCCL job gets, and what the log says of why."""

import shutil

import pytest

from harness import hazard_job
from harness.paths import PLUGIN, TEST_LIB

SOFTGPU = {"ON_GPU": "softgpu"}  # only it can pretend to be another GPU
SITE = {"HUSHRING_ENV_PLUGIN": TEST_LIB / "libnccl-env-site2.so"}

# Variables, softgpu's switches, and the reason.
UNMET = {
    "launch_blocking": ({"CUDA_LAUNCH_BLOCKING": "1"}, [], "CUDA_LAUNCH_BLOCKING"),
    "no_gdr_read": ({"NCCL_NET_GDR_READ": "0"}, [], "NCCL_NET_GDR_READ=0"),
    "gdr_level_off": ({"NCCL_NET_GDR_LEVEL": "LOC"}, [], "NCCL_NET_GDR_LEVEL=LOC"),
    "environment_plugin": (SITE | {"SITE_NCCL_NET_GDR_READ": "0"}, [], "NCCL_NET_GDR_READ=0"),
    "no_gdr": (SOFTGPU, ["--no-gdr"], "lacks GPUDirect RDMA"),
    "little_shared_memory": (SOFTGPU, ["--shared-kib", "98"], "98 KiB of shared memory"),
}


def run(variables, switches=()):
    outcome = hazard_job.run("pageable_copy", {"NCCL_PROTO": "Simple"} | variables, switches)
    print(outcome.log)
    return outcome


def assert_sealed_by(engine, outcome):
    other = {"device": "host", "host": "device"}[engine]
    assert outcome.status == 0
    assert [rank["engine"] for rank in outcome.ranks] == [engine] * 2
    assert outcome.total(f"sealed_bytes_{engine}") > 0
    assert outcome.total(f"sealed_bytes_{other}") == 0
    assert (outcome.total("escort_launches") > 0) == (engine == "device")


def test_two_variables_and_a_key_get_the_device_engine():
    outcome = run({})
    assert_sealed_by("device", outcome)
    assert "the self-test and the copy helper's proof passed, on NCCL 2." in outcome.log
    assert "overriding" not in outcome.log and "falling back" not in outcome.log


def test_overrides_are_logged():
    outcome = run({"NCCL_NET_GDR_LEVEL": "PIX", "NCCL_PXN_DISABLE": "0", "NCCL_PROFILER_PLUGIN": "absent"})
    assert_sealed_by("device", outcome)
    assert "overriding NCCL_NET_GDR_LEVEL=PIX with SYS" in outcome.log
    assert "overriding NCCL_PXN_DISABLE=0 with 1" in outcome.log


def test_our_own_library_may_be_named_as_the_profiler():
    assert_sealed_by("device", run({"NCCL_PROFILER_PLUGIN": "libnccl-net-hushring.so"}))


def test_a_profiler_that_cannot_be_forwarded_to_keeps_its_place_and_the_job_its_engine():
    outcome = run({"NCCL_PROFILER_PLUGIN": f"{TEST_LIB}/libfake_nccl_hidden.so"})
    assert outcome.status == 0 and outcome.total("sealed_bytes_device") > 0 == outcome.total("escort_launches")
    assert "keeps the place of the plugin's hook" in outcome.log


def test_a_gpu_that_nccl_can_fill_gets_the_device_engine():
    assert_sealed_by("device", run(SOFTGPU | {"NCCL_MIN_NCHANNELS": "2"}, ["--sms", "2", "--crowded"]))


def test_without_a_helper_auto_takes_the_host_engine_and_device_warns(tmp_path):
    for library in PLUGIN.parent.glob("lib*.so"):
        shutil.copy(library, tmp_path)
    moved = {"LD_LIBRARY_PATH": tmp_path}
    outcome = run(moved)
    assert_sealed_by("host", outcome)
    assert "hushring: warning: falling back" in outcome.log and "cannot run the copy helper" in outcome.log

    (tmp_path / "hushring-copy-helper").symlink_to(shutil.which("true"))
    outcome = run(moved | {"HUSHRING_ENGINE": "device"})
    assert_sealed_by("device", outcome)
    assert "the copy helper has ended. HUSHRING_ENGINE=device goes on without it" in outcome.log


@pytest.mark.parametrize("condition", UNMET)
def test_auto_takes_the_host_engine_and_says_why(condition):
    variables, switches, reason = UNMET[condition]
    outcome = run(variables, switches)
    assert_sealed_by("host", outcome)
    assert any("NCCL WARN" in line and "falling back" in line and reason in line for line in outcome.log.splitlines())


@pytest.mark.parametrize("condition", ["no_gdr_read", "no_gdr"])
def test_device_makes_it_an_error(condition):
    variables, switches, reason = UNMET[condition]
    outcome = run(variables | {"HUSHRING_ENGINE": "device"}, switches)
    assert outcome.status == 1
    assert any("HUSHRING_ENGINE=device cannot be met" in line and reason in line for line in outcome.log.splitlines())
    assert outcome.total("messages_sent") == 0


def test_host_leaves_the_hook_off_and_the_gdr_level_alone_and_warns_of_nothing():
    outcome = run({"HUSHRING_ENGINE": "host", "NCCL_NET_GDR_LEVEL": "PIX"})
    assert_sealed_by("host", outcome)
    assert "Profiler event mask" not in outcome.log
    assert "NCCL WARN" not in outcome.log


def test_the_hook_is_harmless_beside_another_network():
    outcome = run({"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none", "NCCL_PROFILER_PLUGIN": "libnccl-net-hushring.so"})
    assert outcome.status == 0
    assert "Loaded hushring (v" in outcome.log
    assert "Profiler event mask" not in outcome.log
