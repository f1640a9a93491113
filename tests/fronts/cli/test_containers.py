"""What docker/ would do in an image or under a scheduler, done on this machine."""

import os
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from harness.paths import BUILD, ROOT
from harness.processes import free_address

DOCKER = ROOT / "docker"


@pytest.fixture
def staged(tmp_path, monkeypatch):
    subprocess.run([DOCKER / "stage.sh", BUILD, tmp_path / "first"], check=True)
    prefix = (tmp_path / "first").rename(tmp_path / "copied")
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    return prefix


def test_the_staged_prefix_needs_only_the_c_and_cxx_runtimes(staged):
    files = [*staged.glob("bin/*"), *staged.glob("lib*/lib*.so")]
    lines = subprocess.check_output(["ldd", *files], text=True).splitlines()
    needed = {line.split()[0].partition(".")[0]: line.split()[2] for line in lines if "=>" in line}
    outside = {name for name, path in needed.items() if not path.startswith(str(staged))}
    assert "libgcrypt" in needed and outside <= {"libc", "libm", "libstdc++", "libgcc_s"}


def test_the_plugin_finds_its_libraries_by_the_path_that_nccl_takes(staged, key):
    # ldd is given the path as the loader would find it, since it does not search.
    script = 'ldd "${LD_LIBRARY_PATH%%:*}/libnccl-net-hushring.so"'
    environment = os.environ | {"HUSHRING_KEY_FILE": str(key)}
    found = subprocess.check_output(["hushring", "run", "--", "sh", "-c", script], env=environment, text=True)
    paths = {line.split()[0]: line.split()[2] for line in found.splitlines() if "=>" in line}
    carried = list(staged.glob("lib*/hushring-carried/*"))
    assert carried and all(Path(paths[file.name]).samefile(file) for file in carried)


def test_the_compose_files_nodes_complete_an_allreduce(staged, key):
    here = {"HUSHRING_KEY_FILE": str(key), "HUSHRING_RENDEZVOUS": free_address(), "NCCL_SOCKET_IFNAME": "lo"}
    nodes = []
    for node in yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"].values():
        assert here.keys() <= node["environment"].keys()
        environment = os.environ | node["environment"] | here | {"HUSHRING_STATS_FILE": "%p.json"}
        nodes.append(subprocess.Popen([*node["command"], "-n", "1"], env=environment))
    assert [node.wait(120) for node in nodes] == [0, 0]
    assert all(yaml.safe_load(Path(f"{node.pid}.json").read_text())["sealed_bytes_host"] > 0 for node in nodes)


def test_the_slurm_script_lends_the_job_a_key_and_removes_it(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    path = f"{tmp_path}:{BUILD}/bin:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path), "SLURM_JOB_ID": "7"}
    job = ["sh", "-c", 'echo "$NCCL_NET" && stat -c %a "$HUSHRING_KEY_FILE"']
    assert subprocess.check_output([DOCKER / "slurm.sh", *job], env=environment, text=True) == "hushring\n600\n"
    assert not list(tmp_path.glob(".hushring*"))


def test_the_kubernetes_job_is_valid_and_mounts_its_key():
    service, job = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    for resource in (service, job):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    [container] = job["spec"]["template"]["spec"]["containers"]
    [key] = (Path(entry["value"]) for entry in container["env"] if entry["name"] == "HUSHRING_KEY_FILE")
    assert {"name": "key", "mountPath": str(key.parent), "readOnly": True} in container["volumeMounts"]
