import json

import pytest
from programs import run, run_together

from harness.keys import new_key
from harness.paths import HUSHRING, ON_GPU, PERF, TEST_LIB
from harness.processes import free_port

TUNE = [HUSHRING, "tune", "--quick"]
HOST = {"HUSHRING_ENGINE": "host"}
DEFAULT_DEVICE_SET_UP = 13


def test_alone_it_leaves_the_link_out_and_the_library_loads_the_profile(tmp_path):
    file = tmp_path / "profile.json"
    result = run(*TUNE, "-o", file, HUSHRING_THREADS="2", HUSHRING_PROFILE="/nonexistent", **HOST)
    assert result.returncode == 0
    assert "predicted us" in result.stdout and "(assumed)" not in result.stdout
    profile = json.loads(file.read_text())
    assert profile["version"] == 1 and "link" not in profile
    assert all(cost["setup_us"] > 0 and cost["first_gb_per_s"] != 12 for cost in profile["host"].values())
    assert profile["device"]["small"]["setup_us"] == DEFAULT_DEVICE_SET_UP

    user = run(PERF, "pingpong", "-e", "1M", HUSHRING_PROFILE=str(file))
    assert (user.returncode, user.stderr) == (0, "")


def pair(folder, keys, **variables):
    address = f"127.0.0.1:{free_port()}"
    roles = zip(("--listen", "--connect"), keys, strict=True)
    return run_together(
        *(
            ([*TUNE, role, address, "-o", folder / role[2:]], HOST | variables | {"HUSHRING_KEY": k})
            for role, k in roles
        )
    )


def test_two_peers_measure_one_link(tmp_path):
    for result in pair(tmp_path, [new_key()] * 2):
        assert result.returncode == 0
        assert len(result.stdout.partition("One message to the peer")[2].splitlines()) == 6
    first, second = (json.loads((tmp_path / name).read_text()) for name in ("listen", "connect"))
    assert first["link"]["gb_per_s"] == second["link"]["gb_per_s"] >= first["socket_gb_per_s"] > 0


def test_a_fabrics_link_is_not_taken_for_tcps(tmp_path):
    inner = f"plugin:{TEST_LIB}/libnccl-net-strict12.so"  # whose sends wait for their receives
    assert [result.returncode for result in pair(tmp_path, [new_key()] * 2, HUSHRING_TRANSPORT=inner)] == [0, 0]
    assert "link" not in json.loads((tmp_path / "listen").read_text())


def test_peers_with_different_keys_write_nothing(tmp_path):
    results = pair(tmp_path, [new_key(), new_key()])
    assert [result.returncode for result in results] == [1, 1]
    assert "fingerprint" in results[0].stderr + results[1].stderr
    assert not list(tmp_path.iterdir())


def test_the_device_engine_is_measured_where_there_is_a_gpu(tmp_path):
    result = run(ON_GPU, "--", *TUNE, "--gpu", 0, "-o", tmp_path / "profile.json")
    assert result.returncode == 0
    assert "Device engine: aes128-gcm on " in result.stdout
    assert json.loads((tmp_path / "profile.json").read_text())["device"]["small"]["setup_us"] != DEFAULT_DEVICE_SET_UP


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-o /nonexistent/profile.json", "cannot write"),
        ("-o /dev/null", "regular file"),
        ("--listen 127.0.0.1:1 --connect 127.0.0.1:1", "excludes"),
        ("--connect 127.0.0.1", "is not HOST:PORT"),
        ("--connect 127.0.0.1:{port}", "cannot reach 127.0.0.1"),
        ("--listen 127.0.0.1:{port}", "only 1 of 2"),
        ("--nodes 2", "requires --collectives"),
        ("--collectives -o /dev/null", "regular file"),
        ("--gpu 99", "no usable GPU"),
    ],
)
def test_bad_tuning_options_are_named(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(*TUNE, *words.format(port=free_port()).split(), HUSHRING_KEY=new_key(), HUSHRING_TIMEOUT="0.1")
    assert result.returncode in (1, 2)
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())
