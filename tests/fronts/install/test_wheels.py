"""The wheels that `make wheel` has left in dist/, and pip on a git URL, each in an empty environment."""

import hashlib
import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from harness.environment import LOOPBACK, scrubbed
from harness.paths import HUSHRING, ROOT

# What every RHEL 8 has, with the newest symbol versions there.
SYSTEM = {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "ld-linux-x86-64", "ld-linux-aarch64"}
NEWEST = {"GLIBC": (2, 28), "GCC": (7, 0, 0)}


@pytest.fixture(params=[12, 13])
def wheel(request):
    version = subprocess.check_output([HUSHRING, "--version"], text=True).split()[1]
    [found] = ROOT.glob(f"dist/hushring-{version}+cu{request.param}-py3-none-manylinux_2_28_*.whl")
    return found


def install(folder, *arguments, **variables):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", *arguments], env=scrubbed(variables), cwd=folder, check=True)
    return folder


def check_the_package(prefix, key):
    variables = scrubbed(LOOPBACK | {"HUSHRING_KEY_FILE": key, "PYTHONPATH": None})
    enable = "import ctypes, hushring; hushring.enable(); ctypes.CDLL('libhushring-guard.so').hushring_guard_covers"
    for command in (["python", "-c", enable], ["hushring-perf", "allreduce", "-b", "1M", "-e", "1M"]):
        subprocess.run([prefix / "bin" / command[0], *command[1:]], env=variables, cwd=prefix, check=True)


def test_a_wheel_needs_only_what_rhel_8_has(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x7fELF")]
    assert len(files) >= 10
    for file in files:
        headers = subprocess.check_output(["objdump", "-p", file], text=True)
        needed = set(re.findall(r"NEEDED +(\S+)", headers)) - {each.name for each in files}
        assert {name.partition(".")[0] for name in needed} <= SYSTEM, file
        for family, version in re.findall(r" (GLIBC|GCC)_([\d.]+)$", headers, re.MULTILINE):
            assert tuple(map(int, version.split("."))) <= NEWEST[family], file


def test_the_sbom_is_valid_and_names_all_that_is_bundled(wheel):
    archive = zipfile.ZipFile(wheel)
    [name] = (name for name in archive.namelist() if ".dist-info/sboms/" in name)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(archive.read(name).decode()) is None
    components = json.loads(archive.read(name))["components"]
    bundled = [name for name in archive.namelist() if re.fullmatch(r"hushring\.libs/.+", name)]
    hashes = {each["content"] for component in components for each in component.get("hashes", [])}
    assert bundled and hashes == {hashlib.sha256(archive.read(name)).hexdigest() for name in bundled}
    [runtime] = (component for component in components if re.search("cudart|cuda-runtime", component["name"]))
    assert f"+cu{runtime['version'].split('.')[0]}-" in wheel.name
    for component in components:
        assert any(f"/licenses/{component['name']}/" in name for name in archive.namelist()), component


def test_a_wheel_runs_nccl(wheel, tmp_path, key, runs_nccl):
    prefix = install(tmp_path / "venv", "--no-index", wheel)
    check_the_package(prefix, key)
    runs_nccl(prefix / "bin/hushring", prefix)


def test_a_git_url_runs_nccl(tmp_path, key, runs_nccl):
    """pip builds what is committed."""
    url = f"git+{ROOT.as_uri()}"
    prefix = install(tmp_path / "venv", url, CUDAARCHS=os.environ.get("CUDAARCHS", "80-virtual"))
    check_the_package(prefix, key)
    runs_nccl(prefix / "bin/hushring", prefix)
