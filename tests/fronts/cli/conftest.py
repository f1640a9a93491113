import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def build():
    return Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """An empty working directory, and none of the caller's settings."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("NCCL_", "HUSHRING_")):
            monkeypatch.delenv(name)


@pytest.fixture
def hushring(build):
    """Runs the command. Keywords in capitals are variables, and the rest go to subprocess.run."""

    def call(*arguments, program=build / "bin/hushring", **keywords):
        variables = {name: str(value) for name, value in keywords.items() if name.isupper()}
        options = {"stdout": subprocess.PIPE} | {name: value for name, value in keywords.items() if not name.isupper()}
        return subprocess.run(
            [program, *arguments], env=os.environ | variables, stderr=subprocess.PIPE, text=True, timeout=60, **options
        )

    return call


@pytest.fixture
def key(hushring, tmp_path):
    assert hushring("keygen", "job.key").returncode == 0
    return tmp_path / "job.key"


@pytest.fixture
def job_environment(hushring):
    """The variables that a job sees under `hushring run`, and what the command said."""

    def call(**keywords):
        result = hushring("run", "--", "env", "-0", **keywords)
        assert result.returncode == 0, result.stderr
        return dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry), result.stderr

    return call
