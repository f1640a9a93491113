"""gpu-check's own logic and the bundle. `make gpu-check ARGS=--dry-run` runs every step."""

import json
import os
import struct
import sys
import tarfile

from bundle import FATBIN_HEADER, FATBIN_MAGIC, prune_section
from programs import run

from harness.paths import BUILD, ROOT

CHECK = ROOT / "perf/gpu/gpu-check.sh"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_gpu_check_refuses_without_a_gpu(tmp_path):
    script(tmp_path / "nvidia-smi", "exit 9")
    result = run(CHECK, "--build", BUILD, "--output", tmp_path / "out", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert result.returncode == 2 and "no GPU" in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_report_names_the_card_and_counts_every_outcome(tmp_path):
    script(tmp_path / "nvidia-smi", "echo 'Mock Card, 9.0, 580.1, 81559 MiB'")
    script(tmp_path / "bin/hushring", "echo mock")
    script(tmp_path / "perf/kernel-bench", """echo '{ "blocks": [ { "blocks": 1, "seal_gb_s": 1.23456 } ] }'""")
    script(tmp_path / "tests/bin/helper_test", "echo the cause; exit 1")
    script(tmp_path / "tests/bin/hazards", "[ $1 != --list ] || printf 'wide 1 2\\nidle 2 1\\n'")
    script(tmp_path / "libnccl.so.2", "")
    options = ["--build", tmp_path, "--nccl", tmp_path, "--output", tmp_path, "--only", "kernel-speed|helper$|escort"]
    result = run(CHECK, *options, PATH=f"{tmp_path}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="0")
    assert result.returncode == 1
    report = (tmp_path / "report.md").read_text()
    for text in (
        "1 passed, 2 failed, 1 skipped",
        "GPU: Mock Card",
        "blocks: 1, seal_gb_s: 1.23\n",
        "the cause",
        "needs 2 GPUs",
        "the device engine opened nothing",
    ):
        assert text in report


def test_the_targets_are_ratios_to_the_run_in_clear_and_the_helper_must_stay_idle(tmp_path):
    script(tmp_path / "nvidia-smi", "echo 'Mock Card, 9.0, 580.1, 81559 MiB'")
    script(tmp_path / "bin/hushring", '[ "$1" = run ] || exit 0; shift 2; exec "$@"')
    counters = '{"sealed_bytes_device": 600, "opened_bytes_device": 400, "helper_bytes": 10}'
    pair = f"""[ "$NCCL_NET" != Socket ] || exec echo '   64 29.1 0.00 10.0 99'
        echo '{counters}' >"$HUSHRING_STATS_FILE"; echo '   64 58.3 0.00 25.0 99'"""
    script(tmp_path / "perf/nccl-pair", pair)
    script(tmp_path / "libnccl.so.2", "")
    options = ["--build", tmp_path, "--nccl", tmp_path, "--output", tmp_path, "--only", "clear|pair-device|target"]
    output = run(CHECK, *options, PATH=f"{tmp_path}:{os.environ['PATH']}").stdout
    assert "pair-device-engine: FAILED (the helper moved 10 of 1000 bytes)" in output
    assert "target-launch: passed (25.0 us against 10.0 us is 2.50x" in output
    assert "target-64-bytes: FAILED (58.3 us against 29.1 us is 2.00x; the target is 1.5x)" in output


def test_the_rates_of_the_kernel_and_the_host_engine_are_targets(tmp_path):
    script(tmp_path / "nvidia-smi", "echo 'Mock Card, 9.0, 580.1, 81559 MiB'")
    script(tmp_path / "bin/hushring", '[ "$1" = run ] || exit 0; shift 2; exec "$@"')
    verdicts = [
        {"what": "sealing and opening at once, each way", "gb_s": 51.27, "at_least": 50.0, "verdict": "met"},
        {"what": "sealing on one multiprocessor, aes128-gcm", "gb_s": 4.81, "at_least": 5.5, "verdict": "MISSED"},
    ]
    script(tmp_path / "perf/kernel-bench", f"echo '{json.dumps({'targets': verdicts}, indent=2)}'")
    pair = """echo '   64 1.0 0.00 1.0 9'
        [ "$NCCL_NET" = Socket ] && us=500.0 || us=501.0; echo "  134217728 $us 1 1 9" """
    script(tmp_path / "perf/nccl-pair", pair)
    script(tmp_path / "libnccl.so.2", "")
    steps = "kernel-speed|clear|pair-host-engine|target"
    options = ["--build", tmp_path, "--nccl", tmp_path, "--output", tmp_path, "--only", steps]
    output = run(CHECK, *options, PATH=f"{tmp_path}:{os.environ['PATH']}").stdout
    assert "target-each-way: passed (51.2 GB/s; the target is 50.0)" in output
    assert "target-one-multiprocessor: FAILED (4.8 GB/s; the target is 5.5)" in output
    assert "target-host-128-mib: FAILED (501.0 us against 500.0 us is 1.00x; the target is 1.0x)" in output


def test_an_unpacked_bundle_runs_dry_and_reports_no_figures(tmp_path):
    packing = [sys.executable, ROOT / "perf/gpu/bundle.py", "--build", BUILD, "--output", tmp_path / "bundle.txz"]
    assert run(*packing, "--arch").returncode == 0
    with tarfile.open(tmp_path / "bundle.txz") as archive:
        archive.extractall(tmp_path)
    check = tmp_path / "hushring-gpu-check/gpu-check"
    assert (
        run(
            check, "--dry-run", "--only", "device-buffers|helper-speed|pending", "--output", tmp_path / "out"
        ).returncode
        == 0
    )
    report = (tmp_path / "out/report.md").read_text()
    assert "3 passed, 0 failed" in report and "dry run on softgpu" in report
    assert "GB/s" not in report


def test_pruning_keeps_only_the_wanted_code_and_moves_no_fat_binary():
    def fatbin(*entries, size=0):
        body = b"".join(struct.pack("<H2xIQ12xI", kind, 32, 8, arch) + bytes([arch]) * 8 for kind, arch in entries)
        return FATBIN_HEADER.pack(FATBIN_MAGIC, 1, 16, len(body)) + body.ljust(size, b"\0")

    section = bytearray(fatbin((2, 80), (1, 90), (2, 90)) + fatbin((2, 100)))
    assert prune_section(memoryview(section), ["sm_90", "sm_75"]) == {"sm_90"}
    assert section == fatbin((2, 90), size=120) + fatbin((2, 100))
