import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()


class Parties:
    """Keys and a party file in the working directory, and the processes that use them."""

    def __init__(self):
        self.started = []

    def describe(self, count):
        """Writes parties.json, and returns what it holds."""
        entries = []
        for number in range(count):
            subprocess.run([BUILD / "bin/hushring", "keygen", f"{number}.key"], check=True, capture_output=True)
            key = subprocess.check_output([BUILD / "bin/hushring", "pubkey", f"{number}.key"], text=True)
            entries.append({"name": f"party {number}", "public_key": key.strip()})
        with socket.create_server(("127.0.0.1", 0)) as probe:
            content = {"version": 1, "address": f"127.0.0.1:{probe.getsockname()[1]}", "parties": entries}
        Path("parties.json").write_text(json.dumps(content, indent=2))
        return content

    def start(self, program, number, *arguments, gpus=0, file="parties.json", key=None, **variables):
        command = [BUILD / "tests/bin" / program, file, number, key or f"{number}.key", *arguments]
        if gpus:
            command = [BUILD / "tests/bin/on-gpu", "--gpus", gpus, "--fatal-stall", "--", *command]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HUSHRING_", "NCCL_"))}
        environment |= {"NCCL_SOCKET_IFNAME": "lo", "HUSHRING_POOL_BYTES": "16M"}
        environment |= {"HUSHRING_STATS_FILE": f"{number}.stats"} | variables
        self.started.append(
            subprocess.Popen(
                list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
        )

    def finish(self):
        """Each one's status and output."""
        outputs = [process.communicate(timeout=200)[0] for process in self.started]
        print(*outputs, sep="\n")
        statuses = [process.returncode for process in self.started]
        self.started = []
        return statuses, outputs

    def counters(self, number):
        return json.loads(Path(f"{number}.stats").read_text())


@pytest.fixture
def parties(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Parties()
    yield made
    for process in made.started:
        process.kill()
        process.wait()
