"""What `hushring run` and `hushring env` do with the files, libraries and interfaces that settings name."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.paths import TEST_LIB


@pytest.fixture(autouse=True)
def with_key(no_inherited_settings, key, monkeypatch):
    monkeypatch.setenv("HUSHRING_KEY_FILE", str(key))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("HUSHRING_PROFILE", "absent.json", "absent.json: No such file"),
        ("HUSHRING_PROFILE", "job.key", "is not JSON"),
        ("HUSHRING_STATS_FILE", "absent/%p.json", "No such file"),
        ("HUSHRING_STATS_FILE", "job.key/stats.json", "Not a directory"),
        ("HUSHRING_STATS_FILE", ".", "Is a directory"),
        ("HUSHRING_AGGREGATOR_KEY_FILE", "absent.key", "absent.key: No such file"),
        ("HUSHRING_TRANSPORT", "plugin:./absent.so", "absent.so: cannot open"),
        ("HUSHRING_TRANSPORT", "plugin:absent", "libnccl-net-absent.so: cannot open"),
        ("HUSHRING_TRANSPORT", "ucx:./job.key", "job.key: file too short"),
        ("HUSHRING_INNER_COLLNET", "absent.so", "absent.so: cannot open"),
        ("NCCL_SOCKET_IFNAME", "absent0", "absent0"),
    ],
)
def test_run_does_not_start_a_job_that_would_meet_a_bad_name(hushring, name, value, cause):
    result = hushring("run", "--", "echo", "started", **{name: value})
    assert (result.returncode, result.stdout) == (1, "")
    [error] = (line for line in result.stderr.splitlines() if line.startswith("hushring: error: "))
    assert (name in error or value in error) and cause in error


def test_env_only_warns_of_a_folder_that_may_come_later(hushring):
    result = hushring("env", HUSHRING_STATS_FILE="later/stats.json")
    assert result.returncode == 0 and "warning: HUSHRING_STATS_FILE: cannot write later/stats.json" in result.stderr


def test_a_library_may_need_one_that_only_the_job_loads(hushring):
    library = shutil.copy(TEST_LIB / "libnccl-net-strict12.so", "vendor.so")
    subprocess.run(["patchelf", "--add-needed", "libcudart.so.99", library], check=True)
    result = hushring("run", "--", "echo", "started", HUSHRING_TRANSPORT="plugin:./vendor.so")
    assert result.stdout == "started\n" and "libcudart.so.99" in result.stderr


def test_every_path_holds_after_the_job_changes_its_folder(hushring, job_environment, monkeypatch):
    Path("100%home").mkdir()
    monkeypatch.chdir("100%home")
    here = Path.cwd()
    Path("profile.json").write_text('{"version": 1}')
    hushring("keygen", "door.key")
    shutil.copy(TEST_LIB / "libnccl-net-strict12.so", "vendor.so")
    given = {
        "HUSHRING_PROFILE": "profile.json",
        "HUSHRING_STATS_FILE": "%h.json",
        "HUSHRING_AGGREGATOR_KEY_FILE": "door.key",
        "HUSHRING_TRANSPORT": "plugin:./vendor.so",
        "HUSHRING_INNER_COLLNET": "./vendor.so",
        "HUSHRING_ALLREDUCE": "hear",
    }
    expected = {
        "HUSHRING_PROFILE": f"{here}/profile.json",
        "HUSHRING_STATS_FILE": f"{here.parent}/100%%home/%h.json",
        "HUSHRING_AGGREGATOR_KEY_FILE": f"{here}/door.key",
        "HUSHRING_TRANSPORT": f"plugin:{here}/./vendor.so",
        "HUSHRING_INNER_COLLNET": f"{here}/./vendor.so",
    }
    variables, notes = job_environment(**given)
    assert ({name: variables[name] for name in expected}, notes) == (expected, "")
    assert {f"export {name}='{value}'" for name, value in expected.items()} <= set(
        hushring("env", **given).stdout.splitlines()
    )
    searched = {"HUSHRING_TRANSPORT": "plugin:strict12", "LD_LIBRARY_PATH": TEST_LIB}
    assert job_environment(**searched)[0]["HUSHRING_TRANSPORT"] == "plugin:strict12"


def test_every_rank_can_read_an_aggregators_key_that_came_from_a_pipe(hushring):
    door = hushring("keygen").stdout
    twice = 'cat "$HUSHRING_AGGREGATOR_KEY_FILE" "$HUSHRING_AGGREGATOR_KEY_FILE"'
    assert hushring("run", "sh", "-c", twice, HUSHRING_AGGREGATOR_KEY_FILE="/dev/stdin", input=door).stdout == door * 2


def test_a_profile_in_a_pipe_is_left_for_the_job(hushring):
    os.mkfifo("fifo")  # with no writer, reading it would never end
    assert hushring("run", "true", HUSHRING_PROFILE="fifo").returncode == 0


@pytest.mark.parametrize("line", ["--colnet -- true", "--collnet --fast true", "-x true"])
def test_an_unknown_option_is_named(hushring, line):
    result = hushring("run", *line.split())
    unknown = next(word for word in line.split() if word != "--collnet")
    assert result.returncode == 2 and f"hushring: The following argument was not expected: {unknown}\n" in result.stderr
