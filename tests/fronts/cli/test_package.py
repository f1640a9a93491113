"""`cmake --install`, and a project that finds the package after the prefix has moved."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from harness.environment import environment
from harness.paths import BUILD, ROOT

CMAKE = os.environ.get("CMAKE_COMMAND", "cmake")

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(consumer C)
find_package(hushring 0.1 REQUIRED)
add_executable(average ${EXAMPLE})
target_link_libraries(average PRIVATE hushring::hushring)
add_custom_target(job ALL VERBATIM
  COMMAND hushring::cli keygen job.key
  COMMAND ${CMAKE_COMMAND} -E env HUSHRING_KEY_FILE=job.key NCCL_SOCKET_IFNAME=lo RANK=0 WORLD_SIZE=1
          $<TARGET_FILE:average>
  COMMAND ${CMAKE_COMMAND} -E env HUSHRING_KEY_FILE=job.key
          $<TARGET_FILE:hushring::cli> run -- ${PYTHON} ${CMAKE_SOURCE_DIR}/job.py $<TARGET_FILE:hushring::plugin>)
"""

# It opens the plugin by the one name that every NCCL release tries.
JOB = """
import ctypes, os, sys
plugin = ctypes.CDLL("libnccl-net-" + os.environ["NCCL_NET_PLUGIN"] + ".so")
assert os.path.realpath(sys.argv[1]) in open("/proc/self/maps").read()
folder = os.environ["LD_LIBRARY_PATH"].split(":")[0]
assert sorted(os.listdir(folder)) == ["libhushring-guard.so", "libnccl-env.so", "libnccl-net-hushring.so"]
assert ctypes.CDLL("libnccl-env.so").ncclEnvPlugin_v1 and ctypes.CDLL(None).hushring_guard_start
print("loaded", ctypes.c_char_p.in_dll(plugin, "ncclNetPlugin_v6").value.decode(), "from", sys.argv[1])
"""


def cmake(*arguments):
    result = subprocess.run([CMAKE, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_moved_installation_is_found_and_runs(tmp_path):
    cmake("--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved prefix")
    assert sorted(path.name for path in (prefix / "bin").iterdir()) == ["hushring", "hushring-perf"]
    assert not [path for path in prefix.rglob("*") if "softgpu" in path.name or path.suffix == ".a"]

    Path("CMakeLists.txt").write_text(PROJECT)
    Path("job.py").write_text(JOB)
    example = ROOT / "examples/c-api/average.c"
    variables = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DPYTHON={sys.executable}", f"-DEXAMPLE={example}"
    cmake("-S", ".", "-B", "consumer", *variables)
    output = cmake("--build", "consumer")
    assert f"loaded hushring from {prefix}/" in output
    assert "rank 0 of 1 heard from 0" in output
    assert (prefix / "include/hushring/hushring.hpp").exists()

    [lib] = {path.parent for path in prefix.rglob("libhushring.so")}
    doctor = subprocess.run([prefix / "bin/hushring", "doctor"], env=environment(), capture_output=True, text=True)
    assert f"copy helper is {lib}/hushring-copy-helper" in doctor.stdout
    assert subprocess.run([lib / "hushring-copy-helper"], capture_output=True).returncode == 2
    variables = os.environ | {"PKG_CONFIG_PATH": str(lib / "pkgconfig"), "LD_LIBRARY_PATH": str(lib)}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "hushring"], env=variables, text=True)
    subprocess.run(["cc", example, *shlex.split(flags), "-o", "average"], check=True)
    variables |= {"HUSHRING_KEY_FILE": "consumer/job.key", "NCCL_SOCKET_IFNAME": "lo", "RANK": "0", "WORLD_SIZE": "1"}
    assert "rank 0 of 1 heard from 0" in subprocess.check_output("./average", env=variables, text=True)
