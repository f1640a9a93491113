"""The command line, `hushring run` and `hushring env`."""

import os
import random
import re
import shutil
import signal
from pathlib import Path

import pytest

from harness.paths import BUILD, ENV_PLUGIN, HUSHRING, TEST_LIB

EXPECTED = {
    "NCCL_NET": "hushring",
    "NCCL_NET_PLUGIN": "hushring",
    "NCCL_NET_PLUGIN_REF_COUNT": "1",
    "NCCL_ENV_PLUGIN": str(ENV_PLUGIN),
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_MNNVL": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_GIN_PLUGIN": "none",
    "NCCL_RMA_PLUGIN": "none",
    "NCCL_GIN_ENABLE": "0",
    "NCCL_RMA_DISABLE": "1",
    "NCCL_GDRCOPY_ENABLE": "0",
    "NCCL_ALLGATHERV_ENABLE": "0",
    "NCCL_PXN_DISABLE": "1",
    "NCCL_LL128_C2C": "0",
}
PLUGIN = "libnccl-net-hushring.so"


@pytest.fixture(autouse=True)
def with_key(no_inherited_settings, key, monkeypatch):
    monkeypatch.setenv("HUSHRING_KEY_FILE", str(key))


@pytest.fixture
def after_eval(hushring):
    """The status of `eval "$(hushring env)"`, the variables afterwards, and what the command said."""

    def call(**variables):
        script = 'eval "$("$0" env)"; status=$?; env -0; exit $status'
        result = hushring("-c", script, HUSHRING, program="sh", **variables)
        exported = dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry)
        return result.returncode, exported, result.stderr

    return call


def nccl_part(variables):
    return {name: value for name, value in variables.items() if name.startswith("NCCL_")}


def copy_of_command(prefix):
    (prefix / "bin").mkdir(parents=True)
    (prefix / "lib").mkdir()
    return shutil.copy(HUSHRING, prefix / "bin")


def test_version_and_help(hushring):
    assert re.fullmatch(r"hushring \d+\.\d+\.\d+\n", hushring("--version").stdout)
    for command in ("keygen", "run", "env"):
        assert f"\n  {command} " in hushring("--help").stdout
        result = hushring(command, "--help")
        assert result.returncode == 0 and f"Usage: hushring {command}" in result.stdout


@pytest.mark.parametrize(
    "line",
    [
        "",
        "frobnicate",
        "run",
        "run --",
        "run --fast -- true",
        "run --seal",
        "run --seal -- true",
        "run --seal x",
        "env --no-seal ,",
        "env x",
        "keygen a b",
    ],
)
def test_a_bad_command_line_has_status_2(hushring, line):
    result = hushring(*line.split())
    assert (result.returncode, result.stdout) == (2, "") and "--help" in result.stderr


@pytest.mark.parametrize("dashes", [["--"], []])
def test_arguments_reach_the_job_untouched(hushring, dashes):
    words = ["--help", "--version", "--", "", "a b", "[x,y]", "++", "env", "-h", "$HOME", "'", "\n"]
    assert hushring("run", *dashes, "printf", r"%s\0", *words).stdout.split("\0")[:-1] == words


def test_the_job_takes_the_place_of_the_command(hushring):
    assert hushring("run", "--", "sh", "-c", "echo $PPID").stdout == f"{os.getpid()}\n"
    assert hushring("run", "--", "cat", input="some input").stdout == "some input"
    assert hushring("run", "--", "sh", "-c", "exit 42").returncode == 42
    assert hushring("run", "--", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_a_job_that_cannot_start_has_the_status_of_a_shell(hushring, key):
    absent, not_executable = hushring("run", "--", "./absent"), hushring("run", "--", key)
    assert absent.returncode == 127 and "cannot run ./absent: No such file" in absent.stderr
    assert not_executable.returncode == 126 and "Permission denied" in not_executable.stderr


def test_run_sets_these_variables_and_no_others(job_environment):
    variables, notes = job_environment()
    assert (nccl_part(variables), notes) == (EXPECTED, "")


@pytest.mark.parametrize("dashes", [["--"], []])
def test_collnet_adds_two_variables(hushring, dashes):
    added = {"NCCL_COLLNET_ENABLE": "1", "NCCL_TUNER_PLUGIN": PLUGIN}
    result = hushring("run", "--collnet", *dashes, "env", "-0", NCCL_COLLNET_ENABLE=0)
    assert nccl_part(dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry)) == EXPECTED | added
    assert "overriding NCCL_COLLNET_ENABLE=0" in result.stderr
    extra = set(hushring("env", "--collnet").stdout.splitlines()) - set(hushring("env").stdout.splitlines())
    assert extra == {f"export {name}='{value}'" for name, value in added.items()}
    assert hushring("run", "--collnet", *dashes).returncode == 2
    assert hushring("run", *dashes, "echo", "--collnet").stdout == "--collnet\n"


def test_hear_turns_collnet_on(hushring):
    assert hushring("env", HUSHRING_ALLREDUCE=" HEAR").stdout == hushring("env", "--collnet").stdout
    assert "NCCL_COLLNET_ENABLE=1" in hushring("run", "env", HUSHRING_ALLREDUCE="hear").stdout.splitlines()


def test_run_says_what_it_overrides(job_environment):
    variables, notes = job_environment(NCCL_NET="IB", NCCL_MNNVL_ENABLE=1, NCCL_IB_DISABLE=1, NCCL_DEBUG="INFO")
    assert nccl_part(variables) == EXPECTED | {"NCCL_DEBUG": "INFO"}
    assert re.findall(r"overriding (\S+) with (\S+): .*plaintext", notes) == [
        ("NCCL_NET=IB", "hushring"),
        ("NCCL_MNNVL_ENABLE=1", "0"),
    ]
    assert notes.count("\n") == 2


@pytest.mark.parametrize(
    ("given", "result", "note"),
    [
        ("Simple", "Simple", ""),
        ("^ll128", "^ll128", ""),
        ("^LL", "^LL,LL128", "overriding NCCL_PROTO"),
        ("LL,Simple;allreduce:^Simple", "LL,Simple;allreduce:^Simple,LL128", "overriding NCCL_PROTO"),
        ("LL128", "LL128", "warning: NCCL_PROTO forces LL128 on"),
        ("^LL128;allreduce:Simple,ll128", "^LL128;allreduce:Simple,ll128", "warning: NCCL_PROTO forces LL128 on"),
    ],
)
def test_ll128_is_on_only_by_name(job_environment, given, result, note):
    variables, notes = job_environment(NCCL_PROTO=given)
    assert variables["NCCL_PROTO"] == result
    assert note in notes and bool(note) == bool(notes)


def test_the_plugins_folder_leads_the_library_path(job_environment):
    lib = BUILD / "lib"
    for old, new in [("", f"{lib}"), ("/a:/b", f"{lib}:/a:/b"), (f"{lib}:/a",) * 2, (f"{lib}64", f"{lib}:{lib}64")]:
        assert job_environment(LD_LIBRARY_PATH=old)[0]["LD_LIBRARY_PATH"] == new


def test_the_command_works_through_a_link(job_environment):
    Path("alias").symlink_to(HUSHRING)
    assert job_environment(program="./alias", LD_LIBRARY_PATH="")[0]["LD_LIBRARY_PATH"] == str(BUILD / "lib")


def test_settings_are_checked_first(hushring):
    bad, unknown = hushring("run", "echo", HUSHRING_CIPHER="none"), hushring("run", "echo", HUSHRING_CYPHER="x")
    assert (bad.returncode, bad.stdout) == (1, "") and 'HUSHRING_CIPHER is "none", but must be aes128' in bad.stderr
    assert unknown.returncode == 0 and "warning: HUSHRING_CYPHER is not a setting" in unknown.stderr


def test_run_refuses_without_a_plugin_that_loads(hushring, tmp_path):
    program = copy_of_command(tmp_path / "prefix")
    plugin = tmp_path / "prefix/lib" / PLUGIN

    def refusal():
        result = hushring("run", "--", "echo", "started", program=program)
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    assert "cannot find the plugin" in refusal() and str(plugin.parent) in refusal()
    plugin.write_text("not a library")
    assert f"cannot load the plugin: {plugin}" in refusal()
    shutil.copy(TEST_LIB / "libdemo_tap.so", plugin)
    assert "undefined symbol: ncclNetPlugin_v6" in refusal()


def test_run_refuses_a_folder_that_the_library_path_would_split(hushring, tmp_path):
    program = copy_of_command(tmp_path / "a:b")
    shutil.copy(BUILD / "lib" / PLUGIN, tmp_path / "a:b/lib")
    result = hushring("run", "--", "echo", "started", program=program)
    assert (result.returncode, result.stdout) == (1, "") and "LD_LIBRARY_PATH cannot hold" in result.stderr


def test_env_gives_a_shell_what_run_gives_a_job(job_environment, after_eval):
    given = {"HUSHRING_KEY_FILE": "job.key", "NCCL_NET": "Socket", "NCCL_PROTO": "^LL", "LD_LIBRARY_PATH": "/a"}
    given["LD_PRELOAD"] = "libm.so.6"
    variables, notes = job_environment(**given)
    status, exported, env_notes = after_eval(**given)
    assert (status, env_notes) == (0, notes)
    assert all(exported[name] == variables[name] for name in EXPECTED | given)


def test_env_quotes_any_value(after_eval):
    pieces = ["'", '"', "\\", "$(touch ran)", "`touch ran`", "$HOME", "\n", " ", ";", "*", "!", "é", "#", "x"]
    generator = random.Random(2)
    for _ in range(25):
        value = "".join(generator.choices(pieces, k=12))
        status, exported, _ = after_eval(LD_LIBRARY_PATH=value)
        assert (status, exported["LD_LIBRARY_PATH"]) == (0, f"{BUILD}/lib:{value}")
    assert not Path("ran").exists()


def test_env_never_prints_the_key(hushring, key):
    secret = key.read_text().strip()
    for variables in ({}, {"HUSHRING_KEY": secret, "HUSHRING_KEY_FILE": ""}, {"HUSHRING_KEY_FILE": secret}):
        result = hushring("env", **variables)
        assert "export NCCL_NET='hushring'\n" in result.stdout and secret[:12] not in result.stdout + result.stderr


def test_env_needs_no_key_yet_and_leaves_a_pipe_unread(hushring):
    without = hushring("env", HUSHRING_KEY_FILE="")
    assert without.returncode == 0 and "warning: no key yet" in without.stderr
    os.mkfifo("fifo")  # with no writer, reading it would never end
    piped = hushring("env", HUSHRING_KEY_FILE="fifo")
    assert piped.returncode == 0 and "left unread" in piped.stderr


@pytest.mark.parametrize("fault", [{"HUSHRING_ENGINE": "fast"}, {"HUSHRING_KEY_FILE": "absent.key"}])
def test_a_failed_env_fails_the_eval_and_still_forbids_plaintext(after_eval, fault):
    status, exported, notes = after_eval(**fault)
    assert (status, nccl_part(exported)) == (1, EXPECTED) and "hushring: error: " in notes


def test_a_vendors_plugin_that_is_displaced_is_pointed_out(job_environment, after_eval, tmp_path):
    advice = "set HUSHRING_TRANSPORT=plugin:"
    assert advice + "ofi" in job_environment(NCCL_NET_PLUGIN="ofi")[1]
    assert advice + "ofi" in after_eval(NCCL_NET_PLUGIN="ofi")[2]
    assert advice not in job_environment()[1]
    vendor = shutil.copy(TEST_LIB / "libnccl-net-strict12.so", tmp_path / "libnccl-net.so")
    assert f"{advice}{vendor}" in job_environment(LD_LIBRARY_PATH=tmp_path)[1]
    for decided in ({"HUSHRING_TRANSPORT": "tcp"}, {"NCCL_NET_PLUGIN": "none"}, {"NCCL_NET_PLUGIN": "hushring"}):
        assert advice not in job_environment(LD_LIBRARY_PATH=tmp_path, **decided)[1]


def test_ucx_is_set_up_before_the_job_has_threads(job_environment, after_eval):
    def ucx_part(variables):
        return {name: value for name, value in variables.items() if name.startswith("UCX_")}

    own = {"UCX_TLS": "tcp", "UCX_MEM_EVENTS": "yes"}
    quiet = {"UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0", "UCX_HANDLE_ERRORS": "none", "UCX_VFS_ENABLE": "no"}
    expected = own | quiet | {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K", "UCX_TCP_KEEPCNT": "127"}
    assert ucx_part(job_environment(HUSHRING_TRANSPORT="ucx", **own)[0]) == expected
    assert ucx_part(after_eval(HUSHRING_TRANSPORT="ucx", **own)[1]) == expected
    for transport in ("auto", "tcp"):
        assert ucx_part(job_environment(HUSHRING_TRANSPORT=transport, **own)[0]) == own
