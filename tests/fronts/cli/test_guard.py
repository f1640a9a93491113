"""What `hushring run` and `hushring env` do for the guard, and the commands that `run` refuses."""

import shutil
from pathlib import Path

import pytest

from harness.paths import BUILD, ENV_PLUGIN, GUARD, HUSHRING, PLUGIN, TEST_LIB

CORE = BUILD / "lib/libhushring-guard-core.so"


@pytest.fixture(autouse=True)
def with_key(no_inherited_settings, key, monkeypatch):
    monkeypatch.setenv("HUSHRING_KEY_FILE", str(key))
    monkeypatch.setenv("NCCL_CONF_FILE", "nccl.conf")


@pytest.fixture
def launchers(tmp_path, monkeypatch):
    """Puts programs with the launchers' names on the path. Each only says that it has started."""
    for name in ("srun", "mpirun", "mpiexec.hydra", "sbatch", "ssh", "torchrun"):
        Path(name).write_text("#!/bin/sh\necho started\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def installed(prefix, *libraries):
    (prefix / "lib").mkdir(parents=True)
    (prefix / "bin").mkdir()
    for library in libraries:
        shutil.copy(library, prefix / "lib")
    return shutil.copy(HUSHRING, prefix / "bin")


def test_the_guard_leads_the_preloads_once(job_environment):
    tap = TEST_LIB / "libdemo_tap.so"
    for old, kept in [("", ""), (f"{tap} libm.so.6", f":{tap}:libm.so.6"), (f"{tap}:{GUARD}", f":{tap}")]:
        variables, notes = job_environment(LD_PRELOAD=old)
        assert (variables["LD_PRELOAD"], notes) == (f"{GUARD}{kept}", "")


def test_the_guard_is_preloaded_from_a_folder_with_a_space(hushring, tmp_path):
    program = installed(tmp_path / "a b", PLUGIN, ENV_PLUGIN, GUARD, CORE)
    result = hushring("run", "--", "cat", "/proc/self/maps", program=program)
    assert str(tmp_path / "a b/lib" / GUARD.name) in result.stdout and not result.stderr


@pytest.mark.parametrize("missing", [ENV_PLUGIN, GUARD, CORE], ids=lambda path: path.name)
def test_run_refuses_without_each_of_the_guards_files(hushring, tmp_path, missing):
    program = installed(tmp_path / "prefix", *{PLUGIN, ENV_PLUGIN, GUARD, CORE} - {missing})
    result = hushring("run", "--", "echo", "started", program=program)
    assert (result.returncode, result.stdout) == (1, "") and missing.name in result.stderr


def test_a_guard_that_is_off_is_not_preloaded_and_is_named(job_environment, hushring):
    variables, notes = job_environment(HUSHRING_GUARD=" Off ")
    assert "LD_PRELOAD" not in variables and "HUSHRING_GUARD is off" in notes
    refused = hushring("run", "--seal", "redis", "--", "true", HUSHRING_GUARD="off")
    assert refused.returncode == 1 and "--seal needs the guard" in refused.stderr


def test_the_sites_environment_plugin_is_handed_to_ours(job_environment, hushring):
    assert "HUSHRING_ENV_PLUGIN" not in job_environment()[0]
    Path("nccl.conf").write_text("NCCL_ENV_PLUGIN=filed\n")
    for given, site in [({}, "filed"), ({"NCCL_ENV_PLUGIN": "site"}, "site"), ({"NCCL_ENV_PLUGIN": "none"}, "none")]:
        twice = "run", "--", HUSHRING, "run", "--", "sh", "-c", "echo $NCCL_ENV_PLUGIN $HUSHRING_ENV_PLUGIN"
        assert hushring(*twice, **given).stdout == f"{ENV_PLUGIN} {site}\n"


@pytest.mark.parametrize("dashes", [["--"], []])
def test_the_options_add_to_the_lists_and_win_over_them(hushring, dashes):
    options = ["--seal", "a,b", "--collnet", "--seal=./c", "--no-seal", "zmq", "--seal", "a"]
    given = {"HUSHRING_SEAL": "old, zmq", "HUSHRING_NO_SEAL": "b"}
    job = "sh", "-c", 'echo "$HUSHRING_SEAL $HUSHRING_NO_SEAL $1"', "sh", "--seal"
    assert hushring("run", *options, *dashes, *job, **given).stdout == "old,a,b,./c zmq --seal\n"
    exports = hushring("env", *options, **given).stdout.splitlines()
    assert {"export HUSHRING_SEAL='old,a,b,./c'", "export HUSHRING_NO_SEAL='zmq'"} <= set(exports)


@pytest.mark.parametrize(
    ("options", "words"),
    [("--seal a --no-seal a", "both"), ("--seal train.py", "`_socket`"), ("--seal torchrun", "names a script")],
)
def test_an_option_that_would_seal_nothing_is_refused(hushring, launchers, options, words):
    result = hushring("run", *options.split(), "--", "echo", "started")
    assert (result.returncode, result.stdout) == (1, "") and words in result.stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["srun", "-N", "2", "./train"], "srun"),
        (["./mpirun", "-n", "2", "./train"], "mpirun"),
        (["mpiexec.hydra", "./train"], "mpiexec.hydra"),
        (["sbatch", "job.sh"], "sbatch"),
        (["ssh", "localhost", "./train"], "ssh"),
        (["env", "-u", "NAME", "A=1", "timeout", "10", "srun", "./train"], "srun"),
        (["bash", "-lc", "cd /tmp && A=1 mpirun ./train"], "mpirun"),
        (["bash", "-euo", "pipefail", "-c", "srun ./train"], "srun"),
        (["bash", "--rcfile", "rc", "+O", "extglob", "-oc", "errexit", "srun ./train"], "srun"),
    ],
)
def test_a_launcher_is_refused_with_the_right_form(hushring, launchers, command, name):
    result = hushring("run", "--", *command)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"inside it: {name} " in result.stderr and "hushring run --" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["srun", "/opt/bin/hushring", "run", "--", "./train"],
        ["ssh", "localhost", "hushring run -- ./train"],
        ["torchrun", "train.py", "--launcher", "srun"],
        ["env", "A=1", "torchrun", "mpirun"],
        ["sh", "-c", "torchrun srun # ; mpirun"],
    ],
)
def test_other_commands_are_not(hushring, launchers, command):
    result = hushring("run", "--", *command)
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n", "")


@pytest.mark.parametrize("command", [["./job.sh"], ["bash", "-e", "job.sh"], ["bash", "-o", "pipefail", "job.sh"]])
def test_a_launcher_in_a_script_gets_a_warning(hushring, launchers, command):
    Path("job.sh").write_text("#!/usr/bin/env bash\nssh localhost\nsrun \\\n  hushring run -- x\nmpirun ./train\n")
    Path("job.sh").chmod(0o755)
    result = hushring("run", "--", *command)
    (warning,) = result.stderr.splitlines()
    assert result.returncode == 0 and "job.sh, mpirun may start ranks without Hushring" in warning


def test_a_trusted_rack_keeps_its_nvlink_and_is_told(job_environment):
    variables, notes = job_environment(HUSHRING_NVLINK="Trusted")
    assert not [name for name in variables if "MNNVL" in name] and "carries plaintext" in notes
    assert "keeps NVLink between nodes off" in job_environment(HUSHRING_NVLINK="trusted", NCCL_MNNVL_ENABLE=0)[1]
    assert "HUSHRING_NVLINK=trusted allows that" in job_environment(NCCL_MNNVL_ENABLE=1)[1]
