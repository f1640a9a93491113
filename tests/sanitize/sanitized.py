"""A pytest plugin: the Python that a test starts has the sanitizers' runtime, and ends with a search for leaks."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")  # a plugin is loaded before conftest.py

from harness.paths import TEST_BIN  # noqa: E402
from harness.processes import state  # noqa: E402

PYTHON = str(TEST_BIN / "sanitized_python")
IN_PROCESS = ("test_tuner.py",)  # these load a library themselves
drivers = []


class Popen(subprocess.Popen):
    def __init__(self, args, *others, **options):
        words = [str(args)] if isinstance(args, str | Path) else list(map(str, args))
        if any(word.endswith("/on-gpu") for word in words):
            pytest.skip("the sanitizers' builds leave out softgpu")
        super().__init__(args, *others, **options)
        if PYTHON in words and self.stdin:
            drivers.append(self)


def pytest_configure(config):
    if any(word.endswith(IN_PROCESS) for word in config.args) and not Path("/proc/self/exe").samefile(PYTHON):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.execv(PYTHON, [PYTHON, *sys.orig_argv[1:]])
    sys.executable, subprocess.Popen = PYTHON, Popen


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """Fixtures kill their drivers. One whose input ends first exits by itself, unless its test left it in a call."""
    leaving = [driver for driver in drivers if driver.poll() is None and state(driver.pid) != "T"]
    drivers.clear()
    for driver in leaving:
        with suppress(BrokenPipeError):
            driver.stdin.close()
    for driver in leaving:
        with suppress(subprocess.TimeoutExpired):
            driver.wait(10)
