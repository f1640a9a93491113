"""Reading a job's summary line, and `hushring report`."""

import json
import re
import subprocess

from harness.paths import HUSHRING


def summaries(log):
    return re.findall(r"^hushring: sealing this job: (.*)", log, re.MULTILINE)


def report(*paths):
    result = subprocess.run([HUSHRING, "report", "--json", *paths], capture_output=True, text=True, timeout=120)
    found = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (int(not found["ok"]), "")
    return found
