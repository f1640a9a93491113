"""`cmake --install`, used from outside the checkout."""

import os
import subprocess

from harness.paths import BUILD


def test_an_installed_prefix_runs_nccl(tmp_path, runs_nccl):
    cmake = os.environ.get("CMAKE_COMMAND", "cmake")
    subprocess.run([cmake, "--install", BUILD, "--prefix", tmp_path / "first"], check=True, capture_output=True)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    runs_nccl(prefix / "bin/hushring", prefix)
