"""What users of 0.1.0 stored, and its examples. stored/ has files as its commands and its manual made them.

ProfileOfARelease in unit/host has the profile's entries.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.environment import FULL, LOOPBACK, scrubbed
from harness.namespaces import require_namespaces
from harness.paths import BUILD, HUSHRING, ON_GPU, ROOT
from harness.processes import CAPTURED, free_address, free_port

RELEASE = "5ab9a42"
STORED = Path(__file__).with_name("stored") / "0.1.0"
# Each key as `hushring keygen` wrote it, with what `keygen` and `pubkey` printed of it. They protect nothing.
KEYS = json.loads((STORED / "keys.json").read_text())
CUDA = ROOT / ".deps/cuda"
LINK = [f"-L{BUILD}/lib", "-lhushring"]
long = pytest.mark.skipif(not FULL, reason="it compiles for long, so only `make test-install` runs it")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Puts that release's examples and headers into the working directory."""
    monkeypatch.chdir(tmp_path)
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "examples", "include"], capture_output=True)
    if archive.returncode != 0:
        pytest.skip(f"this copy lacks the project's history, and so commit {RELEASE}")
    subprocess.run(["tar", "x"], input=archive.stdout, check=True)


def write_key(path, contents, mode=0o600):
    path.write_bytes(contents)
    path.chmod(mode)
    return path


def finish(processes):
    outputs = [process.communicate(timeout=250)[0] for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return outputs


def test_a_key_opens_in_every_form_that_its_manual_names(tmp_path):
    line = KEYS[0]["file"]
    forms = [line.encode(), f"\n\n  {line.strip()} \n\n".encode(), line.replace("\n", "\r\n").encode()]
    forms += [line.encode("utf-8-sig"), *(f"\ufeff{line}".encode(form) for form in ("utf-16-le", "utf-16-be"))]
    paths = [write_key(tmp_path / str(number), form) for number, form in enumerate(forms)]
    (link := tmp_path / "link").symlink_to(paths[0])
    for path in [*paths, link, "/dev/stdin", write_key(tmp_path / "readable", forms[0], 0o644)]:
        result = subprocess.run([HUSHRING, "pubkey", path], input=line, capture_output=True, text=True)
        assert result.stdout.strip() == KEYS[0]["public_key"], path
    again = subprocess.run([HUSHRING, "keygen", "--stdin", tmp_path / "again"], input=line, **CAPTURED)
    assert KEYS[0]["fingerprint"] in again.stdout


def test_its_c_example_runs_with_its_header_key_and_profile(released, tmp_path, processes):
    subprocess.run(["cc", "-Iinclude", "examples/c-api/average.c", *LINK, "-o", "average"], check=True)
    variables = {"HUSHRING_KEY_FILE": write_key(tmp_path / "job.key", KEYS[0]["file"].encode()), "WORLD_SIZE": 3}
    variables |= {"HUSHRING_PROFILE": STORED / "profile.json", "HUSHRING_RENDEZVOUS": free_address()}
    for rank in range(3):
        own = {"RANK": rank, "HUSHRING_HOSTID": rank // 2, "LD_LIBRARY_PATH": BUILD / "lib"}
        processes.start(["./average"], scrubbed(LOOPBACK | variables | own), **CAPTURED)
    assert finish(processes) == [
        f"rank {rank} of 3 heard from {(rank + 2) % 3}, and the average is 1 10\n" for rank in range(3)
    ]


def start_parties(processes, folder, command):
    """The stored file has a fixed port, so they get a network of their own."""
    keys = [write_key(folder / f"{number}.key", key["file"].encode()) for number, key in enumerate(KEYS)]
    script = "ip link set lo up"
    for number, key in enumerate(keys):
        script += f"\n{' '.join(map(str, command(number, STORED / 'parties.json', key)))} & party{number}=$!"
    variables = scrubbed(LOOPBACK | {"LD_LIBRARY_PATH": BUILD / "lib", "HUSHRING_POOL_BYTES": "16M"})
    script += '\nwait "$party0" && wait "$party1" && wait "$party2"'
    processes.start(["unshare", "--map-root-user", "--net", "sh", "-ec", script], variables, **CAPTURED)
    return finish(processes)[0]


JOIN = """
import os, sys
from harness.c_api import Library
api = Library()
comm = api.create(int(sys.argv[2]), -1, party_file=sys.argv[1], key_file=sys.argv[3])
os.write(1, b"one of %d\\n" % api.functions.hushring_comm_size(comm))  # in one piece, as the parties share a pipe
api.call("comm_destroy", comm)
"""


def test_its_party_file_joins_three_parties(tmp_path, processes):
    require_namespaces()
    (script := tmp_path / "join.py").write_text(JOIN)
    output = start_parties(processes, tmp_path, lambda number, file, key: [sys.executable, script, file, number, key])
    assert output.count("one of 3") == 3


@long
def test_its_mpc_example_trains(released, tmp_path, processes):
    require_namespaces()
    compiler = [CUDA / "bin/nvcc", "-std=c++17", "-arch=compute_80", "-Xcompiler=-O0", f"-I{ROOT}/include"]
    subprocess.run([*compiler, "examples/mpc/train.cu", *LINK, "-o", "train"], check=True)
    on_gpus = [ON_GPU, "--gpus", 2, "--"]
    output = start_parties(
        processes, tmp_path, lambda number, file, key: [*on_gpus * (number < 2), "./train", file, number, key, 2, 2]
    )
    assert output.count("weights match") == 2


@long
def test_its_demo_finds_no_marker(released):
    for folder in ("build/tests/bin", "build/tests/lib"):
        Path(folder).mkdir(parents=True)
    Path("build/bin").symlink_to(BUILD / "bin")
    Path("build/tests/bin/on-gpu").write_text(f'#!/bin/sh\nexec "{ON_GPU}" "$@"\n')
    Path("build/tests/bin/on-gpu").chmod(0o755)
    nccl = Path(os.environ["LIBNCCL"])
    program = [f"-I{nccl.parents[1]}/include", "examples/demo/allreduce.cc", "-Xlinker", f"{nccl},-rpath,{nccl.parent}"]
    subprocess.run([CUDA / "bin/nvcc", "-std=c++20", *program, "-o", "build/tests/bin/demo_allreduce"], check=True)
    tap = ["-shared", "-fPIC", "examples/demo/tap.cc", "-o", "build/tests/lib/libdemo_tap.so"]
    subprocess.run(["c++", "-std=c++20", *tap], check=True)
    assert "absent with it" in subprocess.check_output([sys.executable, "examples/demo/demo.py", "build"], text=True)


@long
def test_its_ddp_example_trains_under_a_plain_torchrun(released, key, processes):
    torchrun = [ROOT / ".deps/torch/bin/python", "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    port = free_port()
    for node in range(2):
        variables = {"HUSHRING_KEY_FILE": key, "HUSHRING_HOSTID": node, "PYTHONPATH": BUILD / "python"}
        command = [*torchrun, f"--master-port={port}", f"--node-rank={node}", "examples/ddp/train.py"]
        processes.start(command, scrubbed(LOOPBACK | variables | {"GLOO_SOCKET_IFNAME": "lo"}), **CAPTURED)
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", finish(processes)[0])]
    assert len(losses) == 30 and losses[-1] < losses[0] / 2
