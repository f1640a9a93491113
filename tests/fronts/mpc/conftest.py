import json
import re
from collections import Counter
from pathlib import Path

import pytest

from harness.environment import LOOPBACK, scrubbed
from harness.keys import keygen, pubkey
from harness.paths import ON_GPU, TEST_BIN
from harness.processes import CAPTURED, free_address


class Parties:
    """Keys and a party file in the working directory, and the processes that use them."""

    def __init__(self, processes):
        self.started = processes

    def describe(self, count):
        """Writes parties.json, and returns what it holds."""
        entries = [{"name": f"party {n}", "public_key": pubkey(keygen(f"{n}.key"))} for n in range(count)]
        content = {"version": 1, "address": free_address(), "parties": entries}
        Path("parties.json").write_text(json.dumps(content, indent=2))
        return content

    def start(self, program, number, *arguments, gpus=0, file="parties.json", key=None, traced=False, **variables):
        command = [TEST_BIN / program, file, number, key or f"{number}.key", *arguments]
        if gpus:
            command = [ON_GPU, "--gpus", gpus, "--fatal-stall", "--", *command]
        own = {"HUSHRING_POOL_BYTES": "16M", "HUSHRING_STATS_FILE": f"{number}.stats"}
        if not traced:
            self.started.start(command, scrubbed(LOOPBACK | own | variables), **CAPTURED)
            return
        own |= {"ON_GPU": "softgpu", "SOFTGPU_TRACE": 1}
        with Path(f"{number}.trace").open("w") as trace:
            self.started.start(command, scrubbed(LOOPBACK | own | variables), **CAPTURED | {"stderr": trace})

    def finish(self):
        """Each one's status and output."""
        outputs = [process.communicate(timeout=200)[0] for process in self.started]
        print(*outputs, sep="\n")
        statuses = [process.returncode for process in self.started]
        self.started.clear()
        return statuses, outputs

    def counters(self, number):
        return json.loads(Path(f"{number}.stats").read_text())

    def calls(self, number):
        """For each marked part of a traced party, how often it called each CUDA function."""
        parts = re.findall(
            r"^begin (.*?)\n(.*?)^end \1\n", Path(f"{number}.trace").read_text(), re.DOTALL | re.MULTILINE
        )
        return {name: Counter(re.findall(r"thread \d+: (\w+)", part)) for name, part in parts}


@pytest.fixture
def parties(processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Parties(processes)
