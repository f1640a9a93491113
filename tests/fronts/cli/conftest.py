import os
import subprocess

import pytest

from harness.paths import HUSHRING


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hushring():
    """Runs the command. Keywords in capitals are variables, and the rest go to subprocess.run."""

    def call(*arguments, program=HUSHRING, **keywords):
        variables = {name: str(value) for name, value in keywords.items() if name.isupper()}
        options = {"stdout": subprocess.PIPE} | {name: value for name, value in keywords.items() if not name.isupper()}
        return subprocess.run(
            [program, *arguments], env=os.environ | variables, stderr=subprocess.PIPE, text=True, timeout=60, **options
        )

    return call


@pytest.fixture
def job_environment(hushring):
    """The variables that a job sees under `hushring run`, and what the command said."""

    def call(**keywords):
        result = hushring("run", "--", "env", "-0", **keywords)
        assert result.returncode == 0, result.stderr
        return dict(entry.split("=", 1) for entry in result.stdout.split("\0") if entry), result.stderr

    return call
