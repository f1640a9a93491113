"""What docker/ would do in an image or under a scheduler, done on this machine."""

import base64
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from harness.environment import LOOPBACK, scrubbed
from harness.namespaces import require_namespaces
from harness.paths import BUILD, ROOT
from harness.processes import free_address
from harness.waiting import wait_for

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


@pytest.fixture
def public_folder():
    """Unlike pytest's own, other users can enter it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


# Runs one task for each of two nodes. Each node has its own /dev/shm and MUNGE daemon.
SRUN = """#!/usr/bin/env bash
echo "$* $(env)" >>sent
while [[ $1 == --* ]]; do shift; done
for node in 0 1; do
  NODE=$NODES/$node SLURM_PROCID=$node SLURM_NTASKS=2 HUSHRING_HOSTID=$node \\
    unshare --mount sh -c 'mount --bind "$NODE/shm" /dev/shm && exec "$@"' - "$@" &
done
for task in $(jobs -p); do wait "$task" || exit; done
"""


def test_the_slurm_script_sends_each_node_a_key_that_nothing_in_between_shows(tmp_path, public_folder, processes):
    require_namespaces()
    (cluster_key := public_folder / "munge.key").write_bytes(os.urandom(128))
    cluster_key.chmod(0o600)
    for node in (public_folder / "0", public_folder / "1"):
        (node / "shm").mkdir(parents=True)
        files = [f"--{name}={node / name}" for name in ("socket", "pid-file", "seed-file")]
        processes.start(["/usr/sbin/munged", "--foreground", f"--key-file={cluster_key}", *files], os.environ)
        assert wait_for((node / "socket").exists)
    client = '#!/bin/sh\nexec /usr/bin/"${0##*/}" --socket="${NODE:-$NODES/0}/socket" "$@"\n'
    for name, script in {"srun": SRUN, "munge": client, "unmunge": client}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{BUILD}/bin:{os.environ['PATH']}", "NODES": public_folder, "SLURM_JOB_ID": 7}
    variables |= {"SLURM_JOB_NUM_NODES": 2, "HUSHRING_RENDEZVOUS": free_address()}
    job = 'cp -p "$HUSHRING_KEY_FILE" key$SLURM_PROCID && exec hushring-perf allreduce -b 1K -e 1K -n 1'
    output = subprocess.check_output(
        [DOCKER / "slurm.sh", "sh", "-c", job], env=scrubbed(LOOPBACK | variables), text=True
    )
    assert "2 of 2 ranks" in output and "was sealed" in output
    [key] = {Path(f"key{node}").read_text().strip() for node in range(2)}
    assert Path("key1").stat().st_mode & 0o777 == 0o600 and not list(public_folder.glob("*/shm/*"))
    [credential] = re.findall(r"MUNGE:([^:]+):", sent := Path("sent").read_text())
    assert key not in sent and key.encode() not in base64.b64decode(credential)


def test_the_kubernetes_job_is_valid_and_mounts_its_key():
    service, job = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    for resource in (service, job):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    [container] = job["spec"]["template"]["spec"]["containers"]
    [key] = (Path(entry["value"]) for entry in container["env"] if entry["name"] == "HUSHRING_KEY_FILE")
    assert {"name": "key", "mountPath": str(key.parent), "readOnly": True} in container["volumeMounts"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a key as Kubernetes does")
def test_the_kubernetes_pods_user_reads_its_key_without_a_warning(public_folder, key):
    _, job = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    user = pod["securityContext"]
    subprocess.run([DOCKER / "stage.sh", BUILD, public_folder / "opt"], check=True)
    mounted = Path(shutil.copy(key, public_folder))
    os.chown(mounted, 0, user["fsGroup"])
    mounted.chmod(pod["volumes"][0]["secret"]["defaultMode"] | 0o440)  # the kubelet adds these bits for fsGroup
    command = [public_folder / "opt/bin/hushring", "run", "--", public_folder / "opt/bin/hushring-perf", "allreduce"]
    options = {"user": user["runAsUser"], "group": user["runAsGroup"], "extra_groups": [user["fsGroup"]], "cwd": "/"}
    options |= {"env": {"HUSHRING_KEY_FILE": str(mounted)} | LOOPBACK, "capture_output": True, "text": True}
    result = subprocess.run([*command, "-b", "1K", "-e", "1K", "-n", "1"], **options)
    assert user["runAsUser"] != 0 and result.returncode == 0 and "warning" not in result.stderr, result.stderr
    mounted.chmod(0o444)
    assert "other users can read" in subprocess.run([*command[:3], "/bin/true"], **options).stderr
