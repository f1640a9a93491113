"""The package without PyTorch: the wheel's layout, the command, and hushring.enable()."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from harness.environment import REAL_NCCL
from harness.paths import BUILD, ON_GPU, ROOT
from hushring import _library

# One communicator of real NCCL, as any framework would make it.
NCCL = f"""
import ctypes, os, hushring
NCCL_FILE = {str(ROOT / ".deps/nccl/lib/libnccl.so.2")!r}
def start_nccl():
    nccl, comm = ctypes.CDLL(NCCL_FILE), ctypes.c_void_p()
    return nccl.ncclCommInitAll(ctypes.byref(comm), 1, None)
"""
QUIET_NCCL = {"NCCL_DEBUG": "INFO", "HUSHRING_ENGINE": "host"} | REAL_NCCL


def python(*words, before=(), **variables):
    command = [*before, sys.executable, *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)


def with_nccl(script, **variables):
    return python("-c", NCCL + script, before=[ON_GPU, "--"], **QUIET_NCCL, **variables)


def test_the_wheels_files_run_by_themselves(tmp_path):
    site = tmp_path / "site packages"
    subprocess.run(["cmake", "--install", BUILD, "--component", "wheel", "--prefix", site], check=True)
    assert {path.name for path in site.glob("hushring/???/*")} == {
        *("hushring", "hushring-perf"),
        *("libhushring.so.0", "libnccl-net-hushring.so", "libnccl-env.so"),
        *("libhushring-guard.so", "libhushring-guard-core.so", "hushring-copy-helper"),
        *(path.name for path in BUILD.glob("lib/libhushring-openmpi-*.so")),
    }
    assert not [path for path in site.rglob("*") if path.is_symlink()]
    shutil.copytree(ROOT / "python/hushring", site / "hushring", dirs_exist_ok=True)

    job = "echo $NCCL_NET $LD_LIBRARY_PATH; grep SigIgn /proc/self/status; exit 7"
    done = python("-m", "hushring", "run", "--", "sh", "-c", job, PYTHONPATH=str(site))
    assert done.returncode == 7 and done.stdout.startswith(f"hushring {site}/hushring/lib")
    assert not int(done.stdout.split()[-1], 16) & 1 << signal.SIGPIPE - 1

    script = "import hushring, sys; print(hushring.version(), 'torch' in sys.modules)"
    assert re.fullmatch(r"\d+\.\d+\.\d+ False\n", python("-c", script, PYTHONPATH=str(site)).stdout)


def test_the_bindings_follow_the_header():
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include/hushring/hushring.h").read_text(), flags=re.DOTALL)
    numbers = {name: int(number) for name, number in re.findall(r"HUSHRING_(\w+)(?: =)? (\d+)\b", header)}
    for prefix, members in (("", _library.Type), ("", _library.Op), ("MASK_", _library.Masking)):
        assert all(numbers[prefix + member.name] == member for member in members)
    assert f"HUSHRING_ANY_PEER ({_library.ANY_PEER})" in header
    fields = re.search(r"struct hushring_config \{(.*?)\}", header, re.DOTALL)[1]
    assert re.findall(r"(\w+)[,;]", fields) == [name for name, _ in _library.Config._fields_]
    for name, arguments in _library._FUNCTIONS.items():
        assert len(re.search(rf"hushring_{name}\((.*?)\)", header, re.DOTALL)[1].split(",")) == len(arguments)


def test_enable_makes_nccl_use_the_plugin(job_key):
    done = with_nccl(
        f"hushring.enable({job_key.name!r}); assert not start_nccl(); hushring.enable()", HUSHRING_KEY_FILE=""
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Using network hushring" in done.stdout


def test_an_nccl_that_is_loaded_after_enable_is_guarded_or_refused(tmp_path):
    """softgpu takes the hook by which the guard learns of new libraries, as a build for gprof does."""
    script = """
hushring.enable()
ctypes.CDLL(NCCL_FILE, os.RTLD_GLOBAL)
own = ctypes.CDLL(None)
print("covered at first", own.hushring_guard_covers(own.ncclGetVersion))
assert not start_nccl()
"""
    done = with_nccl(script, HUSHRING_STATS_FILE=str(tmp_path / "stats.json"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "stats.json").read_text())["covered"] == ["libnccl.so.2"]
    hidden = "hides from the guard what is loaded later" in done.stderr
    assert hidden == ("softgpu" in done.stderr) and f"covered at first {int(not hidden)}" in done.stdout


def test_enable_refuses_once_nccl_has_started():
    done = with_nccl("assert not start_nccl(); hushring.enable()")
    assert "Using network Socket" in done.stdout
    assert "UsageError: hushring: NCCL has already started" in done.stderr


def test_the_plugin_and_the_library_share_a_stats_file():
    script = """
from hushring._library import Config, call
hushring.enable()
assert not start_nccl()
call("comm_create", Config(ctypes.sizeof(Config), 0, 1, -1, b"alone", -1), comm := ctypes.c_void_p())
call("ibarrier", comm, request := ctypes.c_void_p())
call("wait", request, None)
"""
    done = with_nccl(script, HUSHRING_STATS_FILE="stats")
    assert done.returncode == 0, done.stdout + done.stderr
    stats = json.loads(Path("stats").read_text())
    assert stats["collectives"] == 1, "only the library counts it"
    assert stats["key_fingerprint"], "only the plugin gives it"


def test_a_failed_enable_names_the_cause_and_leaves_nccl_no_other_network():
    script = (
        "import hushring, os\ntry: hushring.enable()\nexcept hushring.UsageError as e: print(os.environ['NCCL_NET'], e)"
    )
    for variable, value, cause in (
        ("HUSHRING_KEY_FILE", "", "no key"),
        ("HUSHRING_KEY_FILE", "absent.key", "absent.key"),
        ("HUSHRING_CIPHER", "rot13", "HUSHRING_CIPHER"),
    ):
        output = python("-c", script, **{variable: value}).stdout
        assert output.startswith("hushring ") and cause in output
