"""The choice of a CUDA toolkit, beside a stand-in for each driver."""

import subprocess
import sys

import pytest

from harness.paths import ROOT


def choose(*arguments, **variables):
    command = [sys.executable, "-B", ROOT / "scripts/toolkit.py", *arguments]
    return subprocess.run(
        command, env={name: str(value) for name, value in variables.items()}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("driver", "chosen", "major"), [(12020, "", 12), (12090, "", 12), (13000, "", 13), (0, "", 13), (13000, " 12", 12)]
)
def test_the_toolkit_follows_the_driver(tmp_path, driver, chosen, major):
    source = f"int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}"
    subprocess.run(["cc", "-shared", "-xc", "-o", tmp_path / "libcuda.so.1", "-"], input=source, text=True, check=True)
    assert choose(LD_LIBRARY_PATH=tmp_path, CUDA_MAJOR=chosen).stdout == f"{major}\n"


def test_a_bad_choice_is_refused():
    result = choose(CUDA_MAJOR="12.4")
    assert result.returncode == 1 and "must be 12 or 13" in result.stderr


def test_an_older_driver_gets_the_machines_cuda_12_though_13_comes_first(tmp_path):
    for release in ("13.0", "11.8", "12.4"):
        (nvcc := tmp_path / release / "nvcc").parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        nvcc.chmod(0o755)
    path = ":".join(str(tmp_path / release) for release in ("13.0", "11.8", "12.4"))
    assert choose(tmp_path / "fetched", PATH=path).stdout == f"{nvcc}\n"
