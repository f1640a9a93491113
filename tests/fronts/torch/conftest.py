import pytest


@pytest.fixture(autouse=True)
def job_key(no_inherited_settings, key, tmp_path, monkeypatch):
    """Each test has a folder, a key and settings of its own, and stays on loopback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HUSHRING_KEY_FILE", str(key))
    for name, value in {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    return key
