import os
import subprocess

import pytest

from hushring._programs import BIN


@pytest.fixture(autouse=True)
def job_key(tmp_path, monkeypatch):
    """Each test has a folder, a key and settings of its own, and stays on loopback."""
    for name in [name for name in os.environ if name.startswith(("HUSHRING_", "NCCL_", "GLOO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    subprocess.run([BIN / "hushring", "keygen", "job.key"], check=True, capture_output=True)
    monkeypatch.setenv("HUSHRING_KEY_FILE", str(tmp_path / "job.key"))
    for name, value in {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    return tmp_path / "job.key"
