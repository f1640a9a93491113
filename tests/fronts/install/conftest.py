from pathlib import Path

import pytest

from harness.evidence import report
from harness.nccl_job import run
from harness.paths import BUILD

STEPS = ["create", "allreduce:40004", "destroy"]


@pytest.fixture
def runs_nccl(tmp_path, key, monkeypatch):
    """Requires that an installation seals real NCCL, under its command and with its plugin's variables alone."""

    def call(command, prefix):
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("PYTHONPATH", raising=False)  # which leads to the checkout's package
        [folder] = {path.parent for path in prefix.rglob("libnccl-env.so") if not path.is_symlink()}
        by_hand = {"NCCL_NET_PLUGIN": "hushring", "LD_LIBRARY_PATH": folder}
        for way, launcher, variables in ("on", (command, "run", "--"), {}), ("nccl", (), by_hand):
            (job := tmp_path / f"guard-{way}").mkdir()
            node = {"HUSHRING_KEY_FILE": key, "LD_DEBUG": "files", "LD_DEBUG_OUTPUT": job / "loaded"} | variables
            ranks = run(job, [node, node], STEPS, launcher=launcher)
            # `auto` takes the device engine only once the copy helper has passed its proof.
            for stats in (rank.stats() for rank in ranks):
                assert (stats["engine"], stats["guard"], stats["covered"]) == ("device", way, ["libnccl.so.2"])
                assert stats["opened_bytes_device"] > 0
            assert report(*(rank.stats_file for rank in ranks))["ok"]
            loaded = "".join(path.read_text(errors="replace") for path in job.glob("loaded.*"))
            started = [
                Path(line.partition("calling init: ")[2]) for line in loaded.splitlines() if "calling init" in line
            ]
            ours = {path.name for path in started if path.resolve().is_relative_to(prefix)}
            assert {
                "libnccl-env.so",
                "libhushring-guard.so",
                "libhushring-guard-core.so",
                "libnccl-net-hushring.so",
            } <= ours
            assert f"{BUILD}/lib/" not in loaded and f"{prefix}/" in next(
                line for line in loaded.splitlines() if "initialize program" in line and "copy-helper" in line
            )

    return call
